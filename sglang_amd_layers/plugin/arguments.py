"""Fills in and checks SGLang's arguments, once, in the launcher. Every rank inherits what is decided here."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from ..checks import before_serving, plan
from ..errors import UserError
from ..hardware.environment import (
    GET_NINJA,
    NO_DEVICE,
    find_ninja,
    needs_simple_protocol,
    triton_refusal,
    untested_sglang,
)
from ..hardware.libraries import how_to_get
from ..hardware.machine import GPU_IN_USE, Machine
from ..layers.drafting import has_our_lengths
from ..models.config_file import read_config
from ..models.model import Model
from ..ops.gates import goes_to_aiter, only_aiter_refusal
from ..ops.quantization.linear import MLA_READS_WEIGHTS
from ..preflight.ask import describe
from ..preflight.description import Description, Request, refused
from ..preflight.memory import LOGPROB_ROWS, as_flags
from ..routing.op import Findings, adopt
from ..server import defaults
from ..settings import HOOKS, SPECULATE, STOCK, settings, switch
from ..stand_ins import cpu
from . import comparing, early, gguf, gpus, speculate, warm_up
from .stopping import stop_on_failure

logger = logging.getLogger(__name__)

# Stock would fill most of the host's memory with the KV pool.
_CPU_POOL_TOKENS = 32768


def _keeps_sglangs_fp8(model: Model) -> bool:
    return any(site.stock == MLA_READS_WEIGHTS for site in model.sites)


def refusals(args: Any, machine: Machine, model: Model | None = None) -> Iterator[str]:
    """What is wrong with the flags and variables on this machine."""
    if machine.device_name and torch.version.hip and not machine.hardware.is_gpu and args.device != "cpu":
        yield f"{NO_DEVICE} To serve on the CPU all the same, pass --device cpu."
    if args.device == "cpu" and machine.hardware.is_gpu:
        yield "To serve on the CPU, hide the GPUs from SGLang too: set CUDA_VISIBLE_DEVICES to an empty string."
    if why := triton_refusal(machine):
        yield why
    if args.use_ray:
        yield "SGLang's Ray workers load no plugins. Leave --use-ray out."
    if args.encoder_only or args.weight_cache_mode != "off":
        flag = "--encoder-only" if args.encoder_only else "--weight-cache-mode"
        yield f"With {flag}, SGLang builds the model in a process that gets none of our layers. Leave the flag out."
    if machine.target.is_amd and args.sampling_backend == "flashinfer":
        yield "--sampling-backend flashinfer needs an NVIDIA GPU. Leave the flag out."
    if machine.needs_stand_ins and args.enable_hierarchical_cache:
        fix = how_to_get("sgl_kernel", machine.target)
        yield f"--enable-hierarchical-cache needs sgl_kernel, which is missing here. {fix}"
    if args.speculative_algorithm and not (machine.hardware.is_gpu or machine.interpreted):
        yield "On a CPU, speculation runs only under Triton's interpreter. Set TRITON_INTERPRET=1, or leave it out."
    has_sglangs_ngrams = (args.speculative_algorithm or "").upper() == "NGRAM" and not has_our_lengths(args)
    if machine.device_name and has_sglangs_ngrams and not find_ninja():
        yield f"SGLang builds its n-gram matcher with ninja, which is missing here. {GET_NINJA}"
    if machine.device_name and torch.cuda.is_available() and (why := gpus.refusal(args)):
        yield why
    if model and _keeps_sglangs_fp8(model) and (why := only_aiter_refusal("FP8 layers", "fp8_linear", machine)):
        yield why
    try:
        if machine.is_rocm:
            defaults.use_aiter(machine)
        for asked in defaults.asked_backends(args).values():
            defaults.attention_backend(machine, model, asked)
    except UserError as error:
        yield str(error)


@cache
def _is_gemma3_with_images(model: str, revision: str | None) -> bool:
    """SGLang loads its tower, but unless told otherwise drops a request's image and answers all the same."""
    try:
        if "Gemma3ForConditionalGeneration" not in (read_config(model, revision).get("architectures") or ()):
            return False
        from transformers import ImageProcessingMixin

        return bool(ImageProcessingMixin.get_image_processor_dict(model, revision=revision))
    except (UserError, OSError):
        return False


def choose_defaults(server_args: Any, machine: Machine, model: Model | None, budget: dict[str, Any]) -> None:
    args, chosen = resolving_view(server_args), dict(budget)
    if args.attention_backend is None:
        chosen["attention_backend"] = defaults.attention_backend(machine, model).backend
    if model and model.is_encoder:
        # A token's keys depend on the rest of its prompt, so none can be reused or made in parts.
        chosen |= {"disable_radix_cache": True, "chunked_prefill_size": -1}
        chosen["max_prefill_tokens"] = server_args.max_prefill_tokens or defaults.ENCODER_BATCH_TOKENS
    is_all_aiters = all(goes_to_aiter(op, machine) for op in ("experts", "choose_experts"))
    if machine.is_rocm and not is_all_aiters and "experts" in settings().hooks:
        # SGLang would put the shared experts among the routed ones, though many checkpoints quantize only those.
        chosen["disable_shared_experts_fusion"] = not args.enforce_shared_experts_fusion
    is_text_only = args.disable_multimodal or budget.get("disable_multimodal")
    if args.enable_multimodal is None and not (args.skip_tokenizer_init or is_text_only):
        chosen["enable_multimodal"] = _is_gemma3_with_images(args.model_path, args.revision)
    if not machine.hardware.is_gpu:
        if args.attention_backend is None and model and not machine.interpreted and cpu.needs_sglangs_attention(model):
            chosen["attention_backend"] = "torch_native"
        # An idle scheduler otherwise spins on one of the cores that the model needs.
        chosen |= {
            "device": "cpu",
            "sleep_on_idle": True,
            "max_total_tokens": args.max_total_tokens or _CPU_POOL_TOKENS,
        }
    declare_resolution(server_args, __package__, **{name: value for name, value in chosen.items() if value})


def let_lfm2_have_triton(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """SGLang refuses it the one backend that a Radeon has, for a fault that the backend no longer has."""
    is_lfm2 = model_config_of(server_args).hf_config.model_type in ("lfm2", "lfm2_moe")
    if not is_lfm2 or resolving_view(server_args).attention_backend != "triton":
        return adjust(server_args)
    declare_resolution(server_args, __package__, attention_backend="torch_native")
    adjust(server_args)
    declare_resolution(server_args, __package__, attention_backend="triton")


def follow(found: Findings, args: Any) -> Findings:
    # A timing picks the route by the number of rows, so a prompt's result would depend on its batch.
    found = Findings(found.passed, found.disabled) if args.enable_deterministic_inference else found
    adopt(found)
    return found


def _describe_or_refuse(server_args: Any, machine: Machine) -> Description:
    args = resolving_view(server_args)
    if why := next(refusals(args, machine), None):
        raise UserError(why)
    if why := untested_sglang():
        logger.warning("%s", why)
    logger.info("Reading the model's layers, before its weights.")
    try:
        description = describe(Request(server_args._raw_input["model_path"], machine, fields=server_args._raw_input))
    except UserError as error:
        description = refused(str(error), certain=False)
    verdict = description.verdict
    if description.certain and not verdict.serves:
        raise UserError(" ".join(verdict.why))
    if not description.certain:
        logger.warning(
            "%s Going on: our kernels are checked at generic shapes, and again once the model is built.",
            " ".join(verdict.why),
        )
    elif verdict.kv_tokens:
        logger.info(
            "Expecting %.1f GiB of weights and a KV cache of %d tokens. %s",
            verdict.weights_gib, verdict.kv_tokens, " ".join(verdict.why),
        )  # fmt: skip
    if description.budget:
        logger.info("To suit this model and GPU, setting %s. A flag of your own wins.", as_flags(description.budget))
    return description


@contextmanager
def _on_the_first_gpu(args: Any) -> Iterator[None]:
    """`sglang.Engine` and a config file name the GPU only now. The caller's own current device is left as it was."""
    gpus.in_use[:] = gpus.of_ranks(args) if torch.cuda.is_available() else []
    if not gpus.in_use:
        yield
        return
    os.environ[GPU_IN_USE] = str(gpus.in_use[0])
    with torch.cuda.device(gpus.in_use[0]):
        if torch.version.hip:
            early.decide_on_aiter()
        yield


def _keep_rccl_from_hanging(args: Any, machine: Machine) -> None:
    if needs_simple_protocol(machine, args.tp_size * args.pp_size) and not os.environ.get("NCCL_PROTO"):
        os.environ["NCCL_PROTO"] = "Simple"
        logger.info("Setting NCCL_PROTO=Simple: RCCL is reported to hang between %s cards.", machine.target.name)


def _checked_findings(args: Any, machine: Machine, model: Model | None) -> Findings:
    os.environ.pop(before_serving.UNDESCRIBED, None)
    if not (machine.target.is_gpu and settings().hooks):
        return Findings()
    if model is None:
        os.environ[before_serving.UNDESCRIBED] = "1"
        return before_serving.findings_without_a_model(machine, args.base_gpu_id)
    return before_serving.findings_for_serving(machine, model, args.base_gpu_id, defaults.asked_backends(args))


def resolve(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Runs before the first step of SGLang's that may download weights."""
    args = resolving_view(server_args)
    with stop_on_failure(), _on_the_first_gpu(args):
        machine = Machine.detect()
        if chosen := gguf.as_arguments(args):
            declare_resolution(server_args, __package__, **chosen)
        if switch(SPECULATE):
            declare_resolution(server_args, __package__, **speculate.as_arguments(args, machine))
            logger.info("%s", speculate.in_words(server_args, args))
        description = _describe_or_refuse(server_args, machine)
        model = description.model
        plan.hand_down(follow(_checked_findings(args, machine, model), args))
        # The checks may have disabled what the flags ask for.
        if why := next(refusals(args, machine, model), None):
            raise UserError(why)
        gguf.download(args)
        _keep_rccl_from_hanging(args, machine)
        if model and _keeps_sglangs_fp8(model):
            os.environ[STOCK] = ",".join({*HOOKS} - settings().hooks | {"fp8"})
        choose_defaults(server_args, machine, model, description.budget)
        if description.budget:
            os.environ.setdefault("SGLANG_LOGPROB_CHUNK_SIZE", str(LOGPROB_ROWS))
        generates = model is not None and any(site.op == "draw_tokens" for site in model.sites)
        if warmups := warm_up.as_argument(args, machine, generates):
            declare_resolution(server_args, __package__, warmups=warmups)
        comparing.begin(description, machine)
    previous(server_args)

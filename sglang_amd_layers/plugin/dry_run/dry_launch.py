"""Goes through a launch as far as it can without weights: SGLang's parser, its defaults, the model and the KV pool."""

import contextlib
import copy
import gc
import io
import json
import re
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_execution import ModelRole, model_role_scope
from sglang.srt.server_args import ServerArgs, prepare_server_args

from ...agreement.result import NOT_COMPARED, Agreement
from ...checks import plan
from ...errors import UserError, one_line
from ...fixes.architectures import lengths
from ...gguf_file.source import is_gguf
from ...hardware.machine import Machine
from ...layers.attention.backend import is_encoder
from ...layers.base import BuiltModel
from ...layers.registry import sites_of
from ...models.config_file import read_config
from ...models.model import FALLBACK_SHAPES, Model, ModelShapes
from ...models.sites import Site
from ...preflight import memory
from ...preflight.comparison import with_agreement, with_what_is_known
from ...preflight.description import BAD_FLAGS, Description, FlagError, Request, Verdict, refused
from ...server.defaults import asked_backends
from ...settings import SPECULATE, SPECULATE_FLAG, switch
from ...stand_ins import interpreting
from ...utils.layout import dtype_name
from .. import arguments, gguf, hooks, speculate
from . import absent_gpu, sizing
from .meta import build, build_draft, lacks_its_tower
from .needs import has_huge_pool, needs_of


def _as_folder(model: str, scratch: Path) -> str:
    """SGLang takes no path to a config file."""
    path = Path(model).expanduser()
    if is_gguf(model):
        return model
    if not path.is_file():
        return str(path) if path.exists() else model
    if path.name == "config.json":
        return str(path.parent)
    (scratch / "config.json").symlink_to(path.resolve())
    return str(scratch)


def _parse(request: Request, scratch: Path) -> Any:
    if request.fields is not None:
        return ServerArgs(**request.fields)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            return prepare_server_args(["--model-path", _as_folder(request.model, scratch), *request.flags])
    except SystemExit as error:
        last_line = (complaint.getvalue().strip() or str(error)).splitlines()[-1]
        raise FlagError(f"{BAD_FLAGS}: {last_line.rpartition(': error: ')[2]}") from None
    except (ValueError, OSError) as error:
        raise FlagError(f"{BAD_FLAGS}: {one_line(error)}") from error


def _is_absent(machine: Machine) -> bool:
    return machine.hardware.is_gpu and not torch.cuda.is_available()


def _resolved(given: Any, machine: Machine, model: Model | None, budget: dict[str, Any], config: Any = None) -> Any:
    """SGLang's arguments as the launcher would leave them. With `config`, the Hub is not asked for it again."""
    server_args = copy.deepcopy(given)
    arguments.choose_defaults(server_args, machine, model, budget)
    if _is_absent(machine):
        declare_resolution(server_args, __package__, device="cuda")
    server_args._model_config = config
    server_args.resolve_once()
    return server_args


def _shapes(name: str, server_args: Any) -> ModelShapes:
    """From SGLang's reading of the config, in which every default is filled in."""
    config, args = model_config_of(server_args), resolving_view(server_args)
    sizes = config.hf_text_config.to_dict() | {
        "hidden_size": config.hidden_size, "head_dim": config.head_dim or None, "vocab_size": config.vocab_size,
        # A model with no attention has no heads to split.
        "num_attention_heads": config.num_attention_heads or args.tp_size,
        "num_key_value_heads": config.get_total_num_kv_heads() or None,
        "quantization_config": config.hf_config.to_dict().get("quantization_config"),
    }  # fmt: skip
    if not isinstance(sizes.get("intermediate_size"), int) or sizes["intermediate_size"] < 1:
        sizes["intermediate_size"] = None
    kv_dtype = args.kv_cache_dtype if args.kv_cache_dtype in ("fp8_e4m3", "fp8_e5m2") else "auto"
    ranks = args.tp_size // args.attn_dp_size // args.attn_cp_size
    return ModelShapes.of(sizes, name, ranks, dtype_name(config.dtype), kv_dtype, server_args.quantization)


def _bare_shapes(name: str, given: Any) -> ModelShapes:
    flags = given.tp_size, given.dtype, given.kv_cache_dtype, given.quantization, given.revision
    try:
        return ModelShapes.load(name, *flags, json.loads(given.json_model_override_args))
    except UserError:
        return FALLBACK_SHAPES


def _prepare(request: Request) -> None:
    machine = request.machine
    if _is_absent(machine):
        absent_gpu.answer_for(machine)
    if not torch.cuda.is_available():
        # Without it, SGLang would drop Mamba and its kin from its list of architectures.
        interpreting.before_the_models()
    absent_gpu.build_mxfp4_anywhere()
    if request.memory_gib and (_is_absent(machine) or not request.measures_memory):
        mib = request.memory_gib * 1024
        memory_hook.get_device_memory_capacity = lambda device: mib
    hooks.apply(list(hooks.model_hooks(machine)))
    # SGLang collects garbage each time that it sizes a pool.
    gc.freeze()


def _failed(doing: str, error: Exception) -> Description:
    traceback.print_exc()
    asked_the_device = any("/torch/cuda/" in frame.filename for frame in traceback.extract_tb(error.__traceback__))
    if asked_the_device or re.search(r"\bmeta\b|'_\w*Group'", str(error)):
        # The fault is in building it without weights or a GPU, so nothing is known of a real start.
        raise UserError(f"This model cannot be described from its config ({one_line(error)}). Try starting it.")
    return refused(f"SGLang {doing}: {one_line(error)}.", certain=False)


def _cache_notice(given: Any, built: BuiltModel) -> list[str]:
    if given.kv_cache_dtype != "auto":
        return []
    if built.kv_dtype.itemsize == 1:
        return [f"The KV cache is in {dtype_name(built.kv_dtype)}, as the checkpoint asks."]
    if (getattr(built.config.hf_config, "quantization_config", None) or {}).get("kv_cache_scheme"):
        return [f"The KV cache is in {dtype_name(built.kv_dtype)}, since the checkpoint's own scheme cannot be used."]
    return []


def _judge(request: Request, given: Any, built: BuiltModel, draft: BuiltModel | None, model: Model) -> Description:
    machine = request.machine
    needs = needs_of(built, draft, model, given)
    weights_gib = memory.gib(needs.weight_bytes)
    if cause := next(arguments.refusals(given, machine, model), None):
        return refused(cause, weights_gib=weights_gib)
    fit = sizing.fit(request, given, built, needs, partial(_resolved, given, machine, model, config=built.config))
    model = replace(model, huge_pool=machine.hardware.is_amd and has_huge_pool(model, fit.kv_tokens or 0))
    refusals = list(dict.fromkeys(site.refusal for site in model.sites if site.refusal))
    # Of a model that cannot start, only the shortfall is told. Advice on making it fit would mislead.
    shortfall = fit.why[:1] if fit.fits is False else []
    why = refusals + shortfall if refusals else fit.why + _cache_notice(given, built) + lengths.notice(built.config)
    if draft and not refusals:
        why.append(f"Of the weights, {needs.draft_bytes / memory.GIB:.2f} GiB are the draft's.")
    verdict = Verdict(not refusals, fit.fits, weights_gib, fit.kv_tokens, why)
    budget = fit.budget | (
        {"disable_multimodal": True} if not given.enable_multimodal and lacks_its_tower(built) else {}
    )
    return Description(verdict, model, request.memory_gib, budget, asked_backends(given))


def _overridden(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """As SGLang does it: a part's config, or the RoPE's, keeps the keys that are not named."""
    changed = dict(config)
    for key, value in changes.items():
        name = "rope_parameters" if key == "rope_scaling" and "rope_parameters" in config else key
        is_merged = isinstance(value, dict) and isinstance(config.get(name), dict)
        changed[name] = config[name] | value if is_merged else value
    return changed


def _with_agreement(description: Description, given: Any, built: BuiltModel) -> Description:
    if not built.config.is_generation:
        return with_agreement(description, Agreement(NOT_COMPARED, "only models that generate text are compared"))
    try:
        config = read_config(given.model_path, given.revision)
    except UserError:
        return with_agreement(description, Agreement(NOT_COMPARED, "it has no config.json"))
    config = _overridden(config, json.loads(given.json_model_override_args))
    return with_what_is_known(description, config, built.machine)


def _speculating(given: Any, machine: Machine) -> Any:
    return msgspec.structs.replace(given, **speculate.as_arguments(given, machine))


def _draft_sites(draft: BuiltModel | None) -> list[Site]:
    """A draft samples nothing."""
    sites = (site for site in sites_of(draft) if site.layer not in ("penalties", "sampler")) if draft else ()
    return [replace(site, layer=f"draft {site.layer}", optional=True) for site in sites]


def _describe(request: Request, given: Any) -> Description:
    machine = request.machine
    try:
        resolved = _resolved(given, machine, None, {})
    except Exception as error:  # SGLang checks arguments and configs with assertions as well as errors.
        return _failed("refuses this model or these flags", error)
    model = Model(_shapes(request.model, resolved), [], bare_shapes=_bare_shapes(request.model, given))
    if machine.device_name:
        # Before the layers are built, since an FP8 layer takes its route then.
        arguments.follow(plan.load(machine, model).findings, given)
    try:
        built = build(resolved, machine)
        draft = build_draft(built)
    except UserError as error:
        return refused(str(error))
    except Exception as error:
        return _failed("cannot build this model", error)

    with model_role_scope(ModelRole.DRAFT):
        draft_sites = _draft_sites(draft)
    with model_role_scope(ModelRole.TARGET):
        model = replace(model, sites=sites_of(built) + draft_sites, is_encoder=is_encoder(built))
        description = _judge(request, given, built, draft, model)
        return _with_agreement(description, given, built) if description.verdict.starts else description


def _what_mtp_would_give(request: Request, given: Any, plain: Verdict) -> list[str]:
    try:
        if given.speculative_algorithm or not (plain.fits and speculate.has_mtp(given)):
            return []
        verdict = _describe(request, _speculating(given, request.machine)).verdict
    except UserError:
        return []
    if not (verdict.starts and verdict.fits):
        return []
    return [
        f"With {SPECULATE_FLAG}, its MTP layer would draft. Published runs then emit about 2.5 tokens for each read "
        f"of the weights. That takes {verdict.weights_gib - plain.weights_gib:.1f} GiB more, and leaves a KV cache of "
        f"{verdict.kv_tokens:,} tokens."
    ]


def describe(request: Request, scratch: Path) -> Description:
    machine, typed = request.machine, _parse(request, scratch)
    try:
        typed = msgspec.structs.replace(typed, **gguf.as_arguments(typed))
    except UserError as error:
        return refused(str(error))
    given = _speculating(typed, machine) if switch(SPECULATE) else typed
    if why := next(arguments.refusals(given, machine), None):
        return refused(why)
    _prepare(request)
    description = _describe(request, given)
    # The launcher says so itself.
    if given is not typed and description.verdict.serves and request.fields is None:
        description.verdict.why.append(speculate.in_words(typed, given))
    description.verdict.why.extend(_what_mtp_would_give(request, given, description.verdict))
    return description

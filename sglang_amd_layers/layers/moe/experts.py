"""SGLang's `FusedMoE` layers: which method each one gets, and their sites."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe import get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.runtime_context import get_parallel

from ...errors import UserError
from ...hardware.machine import Machine
from ...kernels.quantization.format import FP8_BLOCK
from ...models.sites import Site
from ...ops.gates import goes_to_aiter, no_aiter, only_aiter_refusal
from ...ops.moe.experts import EXPERTS
from ...routing.op import NOT_CHECKED
from ...settings import settings
from ..base import AFTER, AROUND, LAYERS, REPLACE, BuiltModel, Hook, NamedModule, Override, scheme_of
from ..checkpoint.choice import expert_layers
from ..linear import is_unquantized
from ..quantization.fp8 import fp8_method, has_channel_scales
from ..quantization.int_weights import int_scheme
from ..quantization.stored_config import stored_problem
from ..schemes import INSTEAD_FOR_EXPERTS, is_left_unloaded, scheme_refusal
from .formats import ActOrderExperts, Fp8Experts, IntExperts, Mxfp4Experts
from .loading import QuantizedExperts
from .methods import ON_AITER, RoutedExperts, UnquantizedFusedMoEMethod, unsupported
from .scaling import is_scaled_elsewhere

_NAME, _UNREAD = "MoE experts", "no kernel reads them"
_STORED_AS_LINEAR_LAYERS = ("awq", "gptq", "auto-round", "compressed_tensors", "quark", "w8a8_int8", "fp8")
# With one of these, a config treats its experts unlike its linear layers.
_EXPERTS_APART = ("is_fp4_experts", "use_mxfp8", "linear_fp8_config")


def _as_linears(options: Mapping[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    """An expert as linear layers, which are given its format as any others are."""
    hidden, width = options["hidden_size"], options["intermediate_size"]
    if options["use_presharded_weights"]:  # Each rank has a file with only its part, as Grok's do.
        width //= get_parallel().moe_tp_size
    shared = {"bias": False, "params_dtype": options["params_dtype"], "quant_config": options["quant_config"]}
    sizes = {"w1": (hidden, width), "w3": (hidden, width), "w2": (width, hidden)}
    with torch.device("meta"):
        return {shard: ReplicatedLinear(*sizes[shard], prefix=paths[shard], **shared) for shard in paths}


def _integer_method(linears: dict[str, Any], prefix: str) -> IntExperts:
    schemes = [scheme for linear in linears.values() if (scheme := int_scheme(linear))]
    packings = [replace(scheme.packing, splits_k=get_parallel().moe_tp_size > 1) for scheme in schemes]
    kinds = {(type(scheme), scheme.bits, scheme.has_zeros, scheme.act_order) for scheme in schemes}
    why = next(filter(None, (packing.problem for packing in packings)), None)
    if len(schemes) < len(linears) or len(kinds) > 1 or packings[0] != packings[-2]:
        why = "its gate, up and down projections differ in format. Use a checkpoint whose experts are all in one."
    if why:
        raise UserError(f"An expert of {prefix}, in {schemes[0].format_name}, cannot run here: {why}")
    return ActOrderExperts(linears) if any(packing.act_order for packing in packings) else IntExperts(linears)


def _method_for(options: Mapping[str, Any]) -> Any:
    """None leaves the choice to the checkpoint's config."""
    config = options["quant_config"]
    if config is None:
        return None
    if why := unsupported(options):
        if config.get_name() == "gptq":
            raise UserError(
                f"GPTQ experts cannot run here: SGLang has no kernel for them, and {why}. {INSTEAD_FOR_EXPERTS}"
            )
        return None
    if config.get_name() == "mxfp4":
        return Mxfp4Experts() if config.is_static_cfg() and options["with_bias"] else None
    is_apart = options["with_bias"] or any(getattr(config, name, None) for name in _EXPERTS_APART)
    if is_apart or config.get_name() not in _STORED_AS_LINEAR_LAYERS:
        return None
    routed = options["num_experts"] - options["num_fused_shared_experts"]
    paths = expert_layers(config, options["prefix"], routed, options["is_gated"])
    try:
        linears = _as_linears(options, paths)
    except (NotImplementedError, ValueError):  # A scheme that SGLang has for experts alone, or not at all.
        return None
    if any(map(int_scheme, linears.values())):
        return _integer_method(linears, options["prefix"])
    if all(map(is_unquantized, linears.values())):
        return UnquantizedFusedMoEMethod()
    methods = [fp8_method(linear) for linear in linears.values()]
    block = getattr(methods[0], "weight_block_size", None)
    if all(methods) and list(block or (FP8_BLOCK, FP8_BLOCK)) == [FP8_BLOCK, FP8_BLOCK]:
        return Fp8Experts(linears, in_blocks=block is not None)
    return None


def _suits_aiter(method: Any, config: Any, machine: Machine) -> bool:
    """Whether SGLang gives AITER the quantized experts that this method of ours would take."""
    # SGLang does not know that a GPU which is only described has AITER, and picks Triton for gpt-oss itself.
    is_declined = get_moe_runner_backend().is_triton() and (machine.device_name or not isinstance(method, Mxfp4Experts))
    if no_aiter(machine) or is_declined:
        return False
    if isinstance(method, Fp8Experts):
        return method.is_gated and (config.get_name() == "fp8" or has_channel_scales(fp8_method(method.linears["w2"])))
    return isinstance(method, Mxfp4Experts) and machine.target.family == "CDNA4"


def _build(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call, machine = inspect.signature(stock).bind(*args, **kwargs), Machine.detect()
    call.apply_defaults()
    options = call.arguments
    method = options["quant_method"] or _method_for(options)
    suits_aiter = _suits_aiter(method, options["quant_config"], machine)
    options["quant_method"] = None if suits_aiter and goes_to_aiter(EXPERTS.name, machine) else method
    stock(*call.args, **call.kwargs)
    options["self"].in_aiters_place = method if suits_aiter else None


def _fuse_mixtral(result: tuple[Any, str], config: Any) -> tuple[Any, str]:
    """For AWQ and GPTQ, SGLang has another class of Mixtral, which runs every expert on every token."""
    if result[1] != "QuantMixtralForCausalLM" or config.quantization not in ("awq", "gptq", "auto-round"):
        return result
    from sglang.srt.models.mixtral import MixtralForCausalLM

    return MixtralForCausalLM, MixtralForCausalLM.__name__


def _facts(layer: Any, method: RoutedExperts) -> dict[str, Any]:
    gate_up, down, gating = method.weight(layer, "w13"), method.weight(layer, "w2"), method.gating
    facts = {
        "experts": len(down.codes), "top_k": 1 if isinstance(method, ActOrderExperts) else layer.top_k,
        "hidden": layer.hidden_size, "width": down.k, "ranks": layer.moe_ep_size,
        "bias": method.bias(layer, "w2") is not None, "activation": gating.kind, "interleaved": gating.interleaved,
        "alpha": gating.alpha, "limit": gating.limit,
    }  # fmt: skip
    formats = {"format": gate_up.format.name, "down_format": down.format.name}
    return facts | formats if gate_up.format.scale or down.format.scale else facts


def _aiters_facts(layer: Any, ours: QuantizedExperts) -> dict[str, Any]:
    """Those that our method would have in its place. In blocks, SGLang pads each rank's part to whole ones."""
    outline, width = copy.copy(layer), layer.intermediate_size_per_partition
    outline._parameters = {}
    if ours.in_blocks:
        width = math.ceil(width / FP8_BLOCK) * FP8_BLOCK
    with torch.device("meta"):
        ours.create_weights(outline, layer.num_local_experts, layer.hidden_size, intermediate_size_per_partition=width)
    ours.create_moe_runner(outline, layer.moe_runner_config)
    return _facts(outline, ours)


def _calls_aiter(layer: Any, ours: QuantizedExperts | None, width: int) -> bool:
    if isinstance(layer.quant_method, UnquantizedFusedMoEMethod):
        return layer.quant_method.suits_aiter(layer)
    # Once ours serves, the width is no longer padded, and AITER has no such call.
    return ours is not None and not (ours.in_blocks and width % FP8_BLOCK)


def _stock_refusal(named: NamedModule, built: BuiltModel) -> str | None:
    """Why SGLang's own method cannot run a layer rightly."""
    layer, machine, config = named.module, built.machine, named.module.moe_runner_config
    cause = unsupported(vars(config))
    instead = f"They are not ours to run either: {cause}. " * bool(cause) + INSTEAD_FOR_EXPERTS
    if is_left_unloaded(layer, built):
        return f"AWQ experts cannot run here: SGLang would leave them unloaded, and answer wrongly. {instead}"
    if why := scheme_refusal(layer, built):
        return f"Experts in {why} {instead}"
    is_on_aiter = layer.runner_backend and layer.runner_backend.is_aiter()
    # No check would make this layer's call, so only a fault that was seen counts against it.
    if is_on_aiter and (why := only_aiter_refusal("experts", EXPERTS.name, machine)) and NOT_CHECKED not in why:
        return why
    must_scale = config.routed_scaling_factor not in (None, 1) and not is_scaled_elsewhere(named.parent)
    if not machine.runs_sglangs_kernels and (cause or must_scale or layer.moe_ep_size > 1):
        return "SGLang's own experts for a CPU lack this model's options. Serve it on a GPU."
    return None


def _site(named: NamedModule, built: BuiltModel, misread: str | None) -> Site:
    layer, method = named.module, named.module.quant_method
    ours = getattr(layer, "in_aiters_place", None)
    why = getattr(method, "stock_reason", ON_AITER if ours else f"{type(scheme_of(layer)).__name__} is SGLang's to run")
    if hasattr(getattr(named.parent, named.name), "base_layer"):
        why = "LoRA adapts them with SGLang's kernels"
    is_checked = why in (None, ON_AITER) and not unsupported(vars(layer.moe_runner_config))
    if not is_checked or is_left_unloaded(layer, built) or not (layer.top_k and layer.num_local_experts):
        return Site(_NAME, EXPERTS.name, stock=why or _UNREAD, refusal=_stock_refusal(named, built))
    if misread:
        return Site(_NAME, EXPERTS.name, stock=_UNREAD, refusal=f"Experts cannot run here: {misread}")
    facts = {"dtype": built.dtype, **(_aiters_facts(layer, ours) if ours and why else _facts(layer, method))}
    conditions = {"batch_invariant": is_batch_invariant_mode_enabled(), "has_stock": (ours or method).has_stock}
    return Site(
        _NAME, EXPERTS.name, facts, stock=why, conditions=conditions, optional=named.in_tower,
        calls_aiter=_calls_aiter(layer, ours, facts["width"]),
    )  # fmt: skip


def sites(built: BuiltModel) -> Iterator[Site]:
    misread = stored_problem(built)
    return (_site(named, built, misread) for named in built.modules(FusedMoE))


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.target.family != "NVIDIA":
        yield Hook(f"{LAYERS}.quantization.unquant.UnquantizedFusedMoEMethod", REPLACE, UnquantizedFusedMoEMethod)
        yield Hook(f"{LAYERS}.moe.fused_moe_triton.layer.FusedMoE.__init__", AROUND, _build)
        if "int" in settings().hooks:
            yield Hook("sglang.srt.model_loader.utils.get_model_architecture", AFTER, _fuse_mixtral)


OVERRIDE = Override("experts", sites, hooks)

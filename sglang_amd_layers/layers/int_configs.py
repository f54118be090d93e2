"""Lets SGLang's quantization configs accept what our integer layers read and its own kernels do not."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.awq import AWQLinearMethod
from sglang.srt.layers.quantization.awq.awq import is_layer_skipped_awq
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from ..machine import Machine
from .int_formats import AWQLinearScheme, GPTQTritonLinearScheme
from .override import AFTER, AROUND, LAYERS, REPLACE, Hook

_AWQ = f"{LAYERS}.quantization.awq.AWQConfig"
_GPTQ = f"{LAYERS}.quantization.gptq.GPTQConfig"
_AUTO_ROUND = f"{LAYERS}.quantization.auto_round.AutoRoundConfig"
_COMPRESSED = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors.CompressedTensorsConfig"
_QUARK = f"{LAYERS}.quantization.quark.quark.QuarkConfig"
_W8A8 = f"{LAYERS}.quantization.w8a8_int8.W8A8Int8Config"
# GPTQ's layout, with zero points stored as they are.
_PLAIN_PACKINGS = ("auto_round", "auto_round:gptqmodel")
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def _read_awq(config: Any, cls: Any, stored: dict[str, Any]) -> None:
    config.lm_head_quantized = bool(stored.get("lm_head"))


def _awq_method(stock: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    if not (isinstance(layer, ParallelLMHead) and getattr(config, "lm_head_quantized", False)):
        return stock(config, layer, prefix)
    if is_layer_skipped_awq(prefix, modules_to_not_convert=config.modules_to_not_convert, quant_config=config):
        return None
    layer.scheme = AWQLinearScheme(config)
    return AWQLinearMethod(config)


def _read_gptq(config: Any, cls: Any, stored: dict[str, Any]) -> None:
    config.checkpoint_format = str(config.checkpoint_format or stored.get("format") or "").lower()


def _name_fused_parts(config: Any, *args: Any) -> Any:
    """Llama and Qwen3 do not name them, so a checkpoint's settings for q_proj or gate_proj would be missed."""
    named = config.packed_modules_mapping
    named.update({fused: parts for fused, parts in _FUSED.items() if not any(key.endswith(fused) for key in named)})
    return config


def _read_auto_round(stock: Callable[..., Any], cls: Any, stored: dict[str, Any]) -> Any:
    if stored.get("packing_format") in _PLAIN_PACKINGS:
        stored = stored | {"packing_format": "auto_round:auto_gptq", "checkpoint_format": "gptq_v2"}
    return _name_fused_parts(stock(cls, stored))


def _auto_round_method(stock: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, FusedMoE) and config.checkpoint_format == "gptq_v2":
        bits, _, is_symmetric = config.get_layer_config(layer, prefix)
        if bits < 16 and not is_symmetric:
            raise NotImplementedError("SGLang would read their zero points one too high")
    return stock(config, layer, prefix)


def _compressed_scheme(
    stock: Callable[..., Any], config: Any, weight_quant: Any, input_quant: Any, format: str | None = None
) -> Any:
    if weight_quant.type == "int" and (format or config.quant_format) == "pack-quantized":
        if weight_quant.num_bits not in (4, 8):
            raise NotImplementedError(f"they have {weight_quant.num_bits} bits, and our kernels take 4 or 8")
        if input_quant is not None and input_quant.dynamic is not True:
            raise NotImplementedError("packed weights with stored activation scales cannot be loaded")
        # Scales that are taken from each input leave nothing in the checkpoint, so activations can stay in 16 bits.
        input_quant = None
    return stock(config, weight_quant, input_quant, format)


def _compressed_target(
    stock: Callable[..., str], layer_name: str | None, module: Any, targets: Collection[str], **fusion: Any
) -> str:
    """A target that names a projection's parts wins over one that names its class, as in compressed-tensors itself."""
    try:
        return stock(layer_name, None, targets, **fusion)
    except ValueError:
        return stock(layer_name, module, targets, **fusion)


def _is_quark_int4(config: Any, weight: dict[str, Any] | None, inputs: dict[str, Any] | None) -> bool:
    """As SGLang asks it, but on any platform and for any group size."""
    needed = {"dtype": "int4", "qscheme": "per_group", "symmetric": True}
    return weight is not None and inputs is None and weight.items() >= needed.items() and not weight.get("is_dynamic")


def hooks(machine: Machine) -> list[Hook]:
    dtypes = [torch.float16, torch.bfloat16, *([] if machine.hardware.is_gpu else [torch.float32])]
    configs = (_AWQ, _GPTQ, _AUTO_ROUND, _COMPRESSED, _QUARK, _W8A8)
    return [
        *(Hook(f"{config}.get_supported_act_dtypes", REPLACE, lambda config: dtypes) for config in configs),
        Hook(f"{_AWQ}.from_config", AFTER, _read_awq),
        Hook(f"{_AWQ}.get_quant_method", AROUND, _awq_method),
        Hook(f"{_AWQ}.get_linear_scheme", REPLACE, lambda config, layer: AWQLinearScheme(config)),
        Hook(f"{_GPTQ}.from_config", AFTER, _read_gptq),
        Hook(f"{_GPTQ}.get_linear_scheme", REPLACE, lambda config, layer: GPTQTritonLinearScheme(config)),
        Hook(f"{_AUTO_ROUND}.from_config", AROUND, _read_auto_round),
        Hook(f"{_AUTO_ROUND}.get_quant_method", AROUND, _auto_round_method),
        Hook(f"{_COMPRESSED}._get_scheme_from_parts", AROUND, _compressed_scheme),
        Hook(f"{_COMPRESSED}.from_config", AFTER, _name_fused_parts),
        Hook(f"{LAYERS}.quantization.compressed_tensors.utils.find_matched_target", AROUND, _compressed_target),
        Hook(f"{_QUARK}.from_config", AFTER, _name_fused_parts),
        Hook(f"{_QUARK}._is_int4_w4a16", REPLACE, _is_quark_int4),
    ]

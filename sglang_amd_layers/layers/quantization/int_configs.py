"""Lets SGLang's quantization configs accept what our integer layers read and its own kernels do not."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

from ...hardware.machine import Machine
from ..base import AFTER, AROUND, LAYERS, REPLACE, Hook

_AWQ = f"{LAYERS}.quantization.awq.AWQConfig"
_GPTQ = f"{LAYERS}.quantization.gptq.GPTQConfig"
_AUTO_ROUND = f"{LAYERS}.quantization.auto_round.AutoRoundConfig"
_COMPRESSED = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors.CompressedTensorsConfig"
_QUARK = f"{LAYERS}.quantization.quark.quark.QuarkConfig"
_W8A8 = f"{LAYERS}.quantization.w8a8_int8.W8A8Int8Config"
# GPTQ's layout, with zero points stored as they are.
_PLAIN_PACKINGS = ("auto_round", "auto_round:gptqmodel")


def _read_awq(config: Any, cls: Any, stored: dict[str, Any]) -> None:
    config.lm_head_quantized = bool(stored.get("lm_head"))


def _read_gptq(config: Any, cls: Any, stored: dict[str, Any]) -> None:
    config.checkpoint_format = str(config.checkpoint_format or stored.get("format") or "").lower()


def _read_auto_round(stock: Callable[..., Any], cls: Any, stored: dict[str, Any]) -> Any:
    if stored.get("packing_format") in _PLAIN_PACKINGS:
        stored = stored | {"packing_format": "auto_round:auto_gptq", "checkpoint_format": "gptq_v2"}
    return stock(cls, stored)


def _refuse_plain_zeros(stock: Callable[..., Any], config: Any, layer: Any, prefix: str, *args: Any) -> Any:
    if isinstance(layer, FusedMoE) and config.checkpoint_format == "gptq_v2":
        bits, _, is_symmetric = config.get_layer_config(layer, prefix)
        if bits < 16 and not is_symmetric:
            raise NotImplementedError("SGLang would read their zero points one too high")
    return stock(config, layer, prefix, *args)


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
        Hook(f"{_GPTQ}.from_config", AFTER, _read_gptq),
        Hook(f"{_AUTO_ROUND}.from_config", AROUND, _read_auto_round),
        Hook(f"{_AUTO_ROUND}.apply_gptq_quant_layer", AROUND, _refuse_plain_zeros),
        Hook(f"{_COMPRESSED}._get_scheme_from_parts", AROUND, _compressed_scheme),
        Hook(f"{_QUARK}._is_int4_w4a16", REPLACE, _is_quark_int4),
    ]

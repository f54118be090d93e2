"""Holds the quantized layers and the experts that SGLang's own kernels run to the size limit of a GEMM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

from ..hardware.machine import Machine
from ..ops.gemm import chunking
from .base import formats_of
from .linear import is_unquantized, rows_per_call, within_the_limit
from .quantization.fp8 import fp8_method


def is_stock_quantized(layer: Any) -> bool:
    """A linear layer for which we have no method."""
    return isinstance(layer, LinearBase) and not (is_unquantized(layer) or fp8_method(layer) or formats_of(layer))


def size_refusal(layer: Any, machine: Machine) -> str | None:
    """Rows can be split for any kernel, but a weight in a layout of SGLang's own cannot."""
    nbytes = max((param.nbytes for param in layer.parameters(recurse=False)), default=0)
    if machine.target.is_amd and nbytes >= chunking.LIMIT_BYTES:
        return f"A quantized weight has {nbytes:,} bytes, and one GEMM must stay under 2^31. Use a larger --tp-size."
    return None


def _linear(stock: Callable[..., Tensor], layer: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    outputs = getattr(layer, "output_size_per_partition", layer.output_size)
    return within_the_limit(lambda part: stock(layer, part, *args, **kwargs), x, outputs, layer.params_dtype)


def _experts(stock: Callable[..., Any], layer: Any, dispatch_output: Any) -> Any:
    is_standard = isinstance(dispatch_output, StandardDispatchOutput)
    if not is_standard or not isinstance(chosen := dispatch_output.topk_output, StandardTopKOutput):
        return stock(layer, dispatch_output)
    # A token has a row for each of its experts.
    columns = chosen.topk_ids.shape[-1] * max(layer.hidden_size, 2 * layer.intermediate_size_per_partition)
    rows = rows_per_call(dispatch_output.hidden_states, columns, layer.params_dtype)
    if rows is None:
        return stock(layer, dispatch_output)

    def part_of(record: Any, start: int) -> Any:
        tensors = {name: one for name, one in record._asdict().items() if isinstance(one, Tensor)}
        return record._replace(**{name: one[start : start + rows] for name, one in tensors.items()})

    starts = range(0, len(dispatch_output.hidden_states), rows)
    parts = (part_of(dispatch_output, start)._replace(topk_output=part_of(chosen, start)) for start in starts)
    return StandardCombineInput(torch.cat([stock(layer, part).hidden_states for part in parts]))


def split_at_the_limit(model: Any, machine: Machine) -> None:
    for layer in model.modules() if machine.target.is_amd else ():
        is_stock_experts = isinstance(layer, FusedMoE) and getattr(layer.quant_method, "stock_reason", True)
        if is_stock_experts or is_stock_quantized(layer):
            layer.quant_method.apply = partial(_experts if is_stock_experts else _linear, layer.quant_method.apply)

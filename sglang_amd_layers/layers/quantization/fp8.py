"""SGLang's FP8 linear layers. A layer's route is fixed at load, because stock may shuffle its weight for AITER.

On our route the weight stays as the checkpoint has it, in e4m3fn, on every target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors import schemes
from torch import Tensor

from ...hardware.machine import Machine
from ...models.sites import Site
from ...ops.gates import no_aiter
from ...ops.quantization.fp8_linear import (
    BLOCK,
    FP8_LINEAR,
    LEFT_TO_AITER,
    MLA_READS_WEIGHTS,
    routed_fp8_linear,
    stock_fp8_reason,
)
from ..attention.mla import reads_fp8_back
from ..base import LAYERS, REPLACE, Built, Hook, Override
from ..linear import adds_bias, rows_per_call
from .stored_config import stored_problem

CHECKPOINT_FORMAT = torch.float8_e4m3fn
Input = Tensor | tuple[Tensor, ...]


def _stock_reason(block: Any) -> str | None:
    if block is not None and list(block) != [BLOCK, BLOCK]:
        return f"our kernel takes {BLOCK} x {BLOCK} blocks only"
    return stock_fp8_reason(Machine.detect())


def quantized_by_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in FP8, and its scales [N, 1]."""
    scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(CHECKPOINT_FORMAT).max
    return (weight / scale).to(CHECKPOINT_FORMAT), scale


def _keep_scale(layer: Any, scale: Tensor) -> None:
    if scale.dim() == 1:
        # A fused layer has one scale per projection. Stock rounds the weight again to share one; this loses nothing.
        # A checkpoint that stores the projections already fused fills only the first entry.
        filled = torch.where(scale > torch.finfo(torch.float32).min, scale, scale[0])
        scale = torch.cat([one.expand(width) for one, width in zip(filled, layer.logical_widths, strict=True)])[:, None]
    # In place after a weight update, since captured graphs hold the address.
    layer.fp8_scale = layer.fp8_scale.copy_(scale) if hasattr(layer, "fp8_scale") else scale


def _apply(
    stock_reason: str | None, stock: Callable[[Any, Tensor | None], Tensor], layer: Any, x: Input, bias: Tensor | None
) -> Tensor:
    if isinstance(x, Tensor) and not stock_reason:
        return routed_fp8_linear(x, layer.weight.data, layer.fp8_scale, bias, is_batch_invariant_mode_enabled(), None)
    FP8_LINEAR.count_stock(stock_reason or "the input is already quantized")
    rows = rows_per_call(x if isinstance(x, Tensor) else x[0], sum(layer.logical_widths), layer.orig_dtype)
    if rows is None:
        return stock(x, bias)
    if not isinstance(x, Tensor):
        raise RuntimeError(f"This FP8 GEMM would reach 2^31 bytes. Set --chunked-prefill-size to {rows} or less.")
    return torch.cat([stock(part, bias) for part in x.flatten(0, -2).split(rows)]).unflatten(0, x.shape[:-1])


class Fp8LinearMethod(fp8.Fp8LinearMethod):
    def __init__(self, quant_config: Any) -> None:
        super().__init__(quant_config)
        self.stock_reason = (
            "MXFP8 has another kind of scale" if self.use_mxfp8 else _stock_reason(self.weight_block_size)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.stock_reason:
            super().process_weights_after_loading(layer)
        elif self.is_checkpoint_fp8_serialized:
            _keep_scale(layer, (layer.weight_scale_inv if self.block_quant else layer.weight_scale).data)
        elif layer.weight.dtype != CHECKPOINT_FORMAT:
            weight, scale = quantized_by_rows(layer.weight.data)
            _keep_scale(layer, scale)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)

    def apply(self, layer: Any, x: Input, bias: Tensor | None = None) -> Tensor:
        return _apply(self.stock_reason, partial(super().apply, layer), layer, x, bias)


class CompressedTensorsW8A8Fp8(schemes.CompressedTensorsW8A8Fp8):
    """Checkpoints with a scale per channel come in this format, which does not pass through `Fp8LinearMethod`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stock_reason = _stock_reason(self.weight_block_size)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.stock_reason:
            super().process_weights_after_loading(layer)
        else:
            _keep_scale(layer, layer.weight_scale.data)

    def _apply_weights(self, layer: Any, x: Input, bias: Tensor | None = None, output: Tensor | None = None) -> Tensor:
        result = _apply(self.stock_reason, partial(super()._apply_weights, layer), layer, x, bias)
        return result if output is None else output.copy_(result)


class CompressedTensorsW8A16Fp8(schemes.CompressedTensorsW8A16Fp8):
    """With no activation scheme. AITER has no kernel for it, so it is ours on every AMD target."""

    stock_reason = weight_block_size = None

    def process_weights_after_loading(self, layer: Any) -> None:
        _keep_scale(layer, layer.weight_scale.data)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return routed_fp8_linear(x, layer.weight.data, layer.fp8_scale, bias, is_batch_invariant_mode_enabled(), None)


def fp8_method(layer: Any) -> Any:
    """The layer's FP8 method or scheme, ours or SGLang's; None if it has another."""
    classes = (*Fp8LinearMethod.__bases__, *CompressedTensorsW8A8Fp8.__bases__, CompressedTensorsW8A16Fp8)
    methods = (layer.quant_method, getattr(layer, "scheme", None))
    return next((method for method in methods if isinstance(method, classes)), None)


def is_our_fp8(layer: Any) -> bool:
    return getattr(fp8_method(layer), "stock_reason", True) is None


def has_channel_scales(method: Any) -> bool:
    return getattr(method, "strategy", None) == "channel"


def _calls_aiter(method: Any, why_stock: str | None, machine: Machine) -> bool:
    is_w8a8 = not isinstance(method, CompressedTensorsW8A16Fp8)
    return is_w8a8 and not no_aiter(machine) and why_stock in (None, LEFT_TO_AITER, MLA_READS_WEIGHTS)


def _refusal(method: Any, is_stock: bool, machine: Machine, misread: str | None) -> str | None:
    if is_stock and isinstance(method, CompressedTensorsW8A16Fp8):
        return f"FP8 with no activation scheme cannot run here: {MLA_READS_WEIGHTS}. Use a W8A8 FP8 checkpoint."
    if misread:
        return f"This FP8 checkpoint cannot run here: {misread}"
    if is_stock and method.weight_block_size and machine.target.family == "CPU" and not machine.interpreted:
        return "SGLang's own layer for FP8 in blocks needs a GPU, and ours is not used here. Use a 16-bit checkpoint."
    return None


def sites(built: Built) -> Iterator[Site]:
    misread = stored_problem(built) if built.config.quantization == "compressed-tensors" else None
    is_read_back = reads_fp8_back(built)
    for placed in built.modules(LinearBase):
        if (method := fp8_method(placed.module)) is None:
            continue
        why = getattr(method, "stock_reason", f"{type(method).__name__} is a class of its own")
        why = MLA_READS_WEIGHTS if is_read_back else why
        refusal = _refusal(method, bool(why), built.machine, misread)
        n, k = placed.module.weight.shape
        calls_aiter = _calls_aiter(method, why, built.machine)
        for bias in sorted(adds_bias(placed.module)):
            facts = {"dtype": built.dtype, "n": n, "k": k, "bias": bias, "blocks": method.weight_block_size is not None}
            if calls_aiter and not facts["blocks"]:
                facts |= {"per_tensor": not has_channel_scales(method), "for_aiter": True}
            yield Site(
                placed.label, FP8_LINEAR.name, facts, stock=why, refusal=refusal, calls_aiter=calls_aiter,
                conditions={"batch_invariant": is_batch_invariant_mode_enabled()}, optional=placed.in_tower,
            )  # fmt: skip


def hooks(machine: Machine) -> Iterator[Hook]:
    compressed = f"{LAYERS}.quantization.compressed_tensors.schemes"
    yield Hook(f"{LAYERS}.quantization.fp8.Fp8LinearMethod", REPLACE, Fp8LinearMethod)
    yield Hook(f"{compressed}.CompressedTensorsW8A8Fp8", REPLACE, CompressedTensorsW8A8Fp8)
    if machine.target.family != "NVIDIA":
        yield Hook(f"{compressed}.CompressedTensorsW8A16Fp8", REPLACE, CompressedTensorsW8A16Fp8)


OVERRIDE = Override("fp8", sites, hooks)

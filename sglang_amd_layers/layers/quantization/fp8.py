"""SGLang's FP8 linear layers. A layer's route is fixed at load, because stock may shuffle its weight for AITER.

On our route the weight stays as the checkpoint has it, in e4m3fn, on every target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors import schemes
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.quantization.format import FP8_BLOCK, FP8_BLOCKS, FP8_CHANNELS, FP8_TENSOR, WeightFormat
from ...kernels.quantization.weight import Weight
from ...models.sites import Site
from ...ops.gates import no_aiter
from ...ops.quantization.linear import FP8_LINEAR, LEFT_TO_AITER, MLA_READS_WEIGHTS, stock_fp8_reason
from ..attention.mla import reads_fp8_back
from ..base import LAYERS, REPLACE, BuiltModel, Hook, Override, scheme_of
from ..linear import adds_bias, within_the_limit
from .method import multiply, shard_site
from .stored_config import stored_problem

CHECKPOINT_FORMAT = torch.float8_e4m3fn
Input = Tensor | tuple[Tensor, ...]


def _stock_reason(block: Any) -> str | None:
    if block is not None and list(block) != [FP8_BLOCK, FP8_BLOCK]:
        return f"our kernel takes {FP8_BLOCK} x {FP8_BLOCK} blocks only"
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


def fp8_format(method: Any) -> WeightFormat:
    """As our layers keep it, where a scale for a tensor is repeated for each of its channels."""
    return FP8_CHANNELS if method.weight_block_size is None else FP8_BLOCKS


class _Fp8Reader:
    """Goes before one of SGLang's methods or schemes."""

    stock_reason: str | None = None

    @property
    def weight_formats(self) -> list[WeightFormat]:
        return [] if self.stock_reason else [fp8_format(self)]

    def _multiply(self, stock: Callable[..., Tensor], layer: Any, x: Input, bias: Tensor | None) -> Tensor:
        if isinstance(x, Tensor) and not self.stock_reason:
            return multiply(x, [Weight(fp8_format(self), layer.weight.data, layer.fp8_scale.T)], bias)
        FP8_LINEAR.count_stock(self.stock_reason or "the input is already quantized")
        return within_the_limit(partial(stock, layer, bias=bias), x, sum(layer.logical_widths), layer.orig_dtype)


class Fp8LinearMethod(_Fp8Reader, fp8.Fp8LinearMethod):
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
        return self._multiply(super().apply, layer, x, bias)


class CompressedTensorsW8A8Fp8(_Fp8Reader, schemes.CompressedTensorsW8A8Fp8):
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
        result = self._multiply(super()._apply_weights, layer, x, bias)
        return result if output is None else output.copy_(result)


class CompressedTensorsW8A16Fp8(_Fp8Reader, schemes.CompressedTensorsW8A16Fp8):
    """With no activation scheme. AITER has no kernel for it, so it is ours on every AMD target."""

    weight_block_size = None

    def process_weights_after_loading(self, layer: Any) -> None:
        _keep_scale(layer, layer.weight_scale.data)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._multiply(super().apply_weights, layer, x, bias)


def fp8_method(layer: Any) -> Any:
    """The layer's FP8 method or scheme, ours or SGLang's; None if it has another."""
    classes = (Fp8LinearMethod.__bases__[1], CompressedTensorsW8A8Fp8.__bases__[1], CompressedTensorsW8A16Fp8)
    method = scheme_of(layer)
    return method if isinstance(method, classes) else None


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


def sites(built: BuiltModel) -> Iterator[Site]:
    misread = stored_problem(built) if built.config.quantization == "compressed-tensors" else None
    is_read_back = reads_fp8_back(built)
    for named in built.modules(LinearBase):
        if (method := fp8_method(named.module)) is None:
            continue
        why = getattr(method, "stock_reason", f"{type(method).__name__} is a class of its own")
        why = MLA_READS_WEIGHTS if is_read_back else why
        refusal = _refusal(method, bool(why), built.machine, misread)
        n, k = named.module.weight.shape
        calls_aiter = _calls_aiter(method, why, built.machine)
        format, for_aiter = fp8_format(method), {}
        if calls_aiter and format != FP8_BLOCKS:
            format, for_aiter = format if has_channel_scales(method) else FP8_TENSOR, {"for_aiter": True}
        for bias in sorted(adds_bias(named.module)):
            facts = {"dtype": built.dtype, "n": n, "k": k, "bias": bias, **for_aiter}
            yield shard_site(
                named.label, format, facts, stock=why, refusal=refusal, calls_aiter=calls_aiter, optional=named.in_tower
            )


def hooks(machine: Machine) -> Iterator[Hook]:
    compressed = f"{LAYERS}.quantization.compressed_tensors.schemes"
    yield Hook(f"{LAYERS}.quantization.fp8.Fp8LinearMethod", REPLACE, Fp8LinearMethod)
    yield Hook(f"{compressed}.CompressedTensorsW8A8Fp8", REPLACE, CompressedTensorsW8A8Fp8)
    if machine.target.family != "NVIDIA":
        yield Hook(f"{compressed}.CompressedTensorsW8A16Fp8", REPLACE, CompressedTensorsW8A16Fp8)


OVERRIDE = Override("fp8", sites, hooks)

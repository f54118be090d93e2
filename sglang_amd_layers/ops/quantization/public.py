"""The public functions for quantized weights. Their callers pass bare tensors, so only here is a format inferred."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...kernels.quantization import mxfp4, packing
from ...kernels.quantization.format import CODES, FP8_BLOCK, FP8_BLOCKS, FP8_CHANNELS, FP8_TENSOR, WeightFormat
from ...kernels.quantization.packing import K_MULTIPLE
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments
from ...utils.layout import FP8_DTYPES, Layout, dtype_name, layout_key, shown
from ..compiling import custom_op
from ..gemm.call import fake_gemm
from .linear import FP8_LINEAR, INT_LINEAR, quantized_linear

_INT = CODES["int"]


def _check_codes(codes: Tensor, bits: int) -> None:
    if bits not in _INT.bits:
        raise ValueError(f"bits must be 4 or 8, not {bits}.")
    if codes.dim() != 2 or codes.is_floating_point() or codes.shape[1] % K_MULTIPLE:
        raise ValueError(
            f"codes must be integers of shape [N, K], with K a multiple of {K_MULTIPLE}, not {shown(codes)}."
        )
    if codes.numel() and not codes.is_meta and not (int(codes.min()) >= 0 and int(codes.max()) < 2**bits):
        raise ValueError(f"{bits}-bit codes run from 0 to {2**bits - 1}. Add {2 ** (bits - 1)} to signed ones.")


def pack_int_weight(codes: Tensor, bits: int) -> Tensor:
    """Codes [N, K], from 0 to 2^bits - 1, as `int_linear` takes them: int32 [N, K * bits / 32]."""
    _check_codes(codes, bits)
    return packing.pack(codes, bits)


def pack_mxfp4_weight(codes: Tensor) -> Tensor:
    """E2M1 codes [N, K], from 0 to 15, as `experts` takes them: int32 [N, K / 8]."""
    _check_codes(codes, 4)
    return mxfp4.pack(codes)


@lru_cache(maxsize=4096)
def _format(k: int, prefix: str, *keys: Any) -> WeightFormat:
    codes, scale, zero = (key and Layout(*key) for key in keys)
    *experts, n, width = codes.shape
    code, bits = ("fp", 8) if codes.dtype.is_floating_point else ("int", 32 * width // k)
    scale_dtype = scale and dtype_name(scale.dtype)
    if experts and (bits, scale_dtype) == (4, "uint8"):
        code, scale_dtype = "mxfp", "e8m0"
    shapes = [(*experts, n), *[(*experts, n / FP8_BLOCK)] * (code == "fp")]
    if scale_dtype not in CODES[code].scales or len(scale.shape) < 2 or (*scale.shape[:-2], scale.width) not in shapes:
        shape = ", ".join(map(str, (*experts, "groups", n)))
        raise ValueError(f"{prefix}scale must be {' or '.join(CODES[code].scales)} [{shape}], not {shown(scale)}.")
    groups, scale_rows = scale.shape[-2], 1 if scale.width == n else FP8_BLOCK
    format = WeightFormat(code, bits, k // groups if groups > 1 else 0, scale_rows, scale_dtype, zero and "zero_point")
    if groups != 1 and (groups * format.group != k or format.refusal(k)):
        raise ValueError(f"{groups} groups do not suit K = {k}. A group is a whole row, or a power of two from 32 up.")
    if zero and (code, zero.shape, zero.dtype) != ("int", scale.shape, torch.uint8):
        raise ValueError(
            f"{prefix}zero is for integers only, and zero must be uint8 {tuple(scale.shape)}, not {shown(zero)}."
        )
    return format


def inferred(k: int, codes: Tensor, scale: Tensor | None, zero: Tensor | None, prefix: str = "") -> Weight:
    """Of FP8 or packed `codes` [..., N, ...], with tables [..., groups, N]. Errors put `prefix` before their names."""
    return Weight(_format(k, prefix, *map(layout_key, (codes, scale, zero))), codes, scale, zero)


def _int_arguments(x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, **rest: Any) -> Arguments:
    k = x.shape[-1] if x.dim() else 0
    if not k or k % K_MULTIPLE:
        raise ValueError(f"x {tuple(x.shape)} must be [..., K], with K a positive multiple of {K_MULTIPLE}.")
    if weight.dtype != torch.int32 or weight.shape[1:] not in [(k * bits // 32,) for bits in _INT.bits]:
        raise ValueError(
            f"weight {shown(weight)} does not suit x {tuple(x.shape)}. Make it from [N, K] codes with pack_int_weight."
        )
    return {"x": x, "weight": inferred(k, weight, scale, zero), **rest}


def _fp8_arguments(x: Tensor, weight: Tensor, scale: Tensor, **rest: Any) -> Arguments:
    if weight.dim() != 2 or weight.dtype not in FP8_DTYPES or scale.dtype != torch.float32:
        raise ValueError(f"weight must be FP8 [N, K] and scale float32, not {shown(weight)} and {shown(scale)}.")
    n, k = weight.shape
    blocks = math.ceil(n / FP8_BLOCK), math.ceil(k / FP8_BLOCK)
    formats: dict[tuple[int, ...], WeightFormat] = {blocks: FP8_BLOCKS, (n, 1): FP8_CHANNELS, (1, 1): FP8_TENSOR}
    if scale.shape not in formats:
        raise ValueError(
            f"scale {tuple(scale.shape)} does not suit weight {(n, k)}. Give one scale per {FP8_BLOCK} x {FP8_BLOCK} "
            "block, one per output channel as [N, 1], or one for the tensor as [1, 1]."
        )
    return {"x": x, "weight": Weight(formats[scale.shape], weight, scale.T), **rest}


@INT_LINEAR.adapted(_int_arguments)
@custom_op("int_linear", fake=fake_gemm)
def int_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None, *,
    route: str | None = None,
) -> Tensor:  # fmt: skip
    """x @ ((codes - zero) * scale).T + bias, where `weight` is `pack_int_weight(codes, bits)`.

    `scale` and the uint8 `zero` are [groups, N]. Without `zero` the middle code, 2^(bits - 1), stands for 0.
    """
    return quantized_linear(**_int_arguments(x, weight, scale, zero, bias=bias, route=route))


@FP8_LINEAR.adapted(_fp8_arguments)
@custom_op("fp8_linear", fake=fake_gemm)
def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, route: str | None = None
) -> Tensor:
    """x @ (weight * scale).T + bias. `scale` is one per 128 x 128 block, per output channel [N, 1], or [1, 1]."""
    return quantized_linear(**_fp8_arguments(x, weight, scale, bias=bias, route=route))

"""Reads FP8 in registers, on GPUs with or without instructions for it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_GAINS = {torch.float8_e4m3fn: 256, torch.float8_e4m3fnuz: 128, torch.float8_e5m2: 1}


class Widening(NamedTuple):
    """A kernel's FP8 constant."""

    fp8_gain: int = 0
    """The factor for a value whose bits lie in a float16: 2 ** (15 - exponent bias). 0 leaves it to Triton."""
    fp8_fused: bool = False
    """Whether a word's float16 values are scaled by a float32 multiply-add too."""


def _rows_are_words(tensor: torch.Tensor) -> bool:
    sizes = tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1]
    return tensor.stride(-1) == 1 and all(size % 4 == 0 for size in sizes)


def as_loadable(
    tensor: torch.Tensor, native_format: str | None, words: bool = False, fused: bool = False
) -> tuple[torch.Tensor, Widening]:
    """The tensor as a kernel should load it, and how to `widen` it. `words` asks for four values at once."""
    if tensor.dtype not in _GAINS or str(tensor.dtype) == f"torch.float8_{native_format}":
        return tensor, Widening()
    loadable = tensor.view(torch.int32 if words and _rows_are_words(tensor) else torch.int8)
    return loadable, Widening(_GAINS[tensor.dtype], fused)


@triton.jit
def exactly(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For values that `dtype` holds exactly. Dropping a float32's low half is cheaper than a rounding conversion."""
    if dtype == tl.bfloat16:
        high = values.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        return high.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def _widen_bytes(values: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    if FP8.fp8_gain == 1:
        values = (values.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif FP8.fp8_gain:
        # The sign extends into bits 15 and 14; the mask clears bit 14, the top of float16's exponent.
        bits = (values.to(tl.int16) << 7) & -0x4080
        values = bits.to(tl.float16, bitcast=True) * FP8.fp8_gain
    else:
        values = values.to(tl.float16)
    return exactly(values, dtype)


@triton.jit
def _widen_odd_bytes(words: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """[...] -> [..., 2]. Bytes 1 and 3 already have their signs where two float16s do."""
    if FP8.fp8_gain == 1:
        pairs = words & ~0x00FF00FF
    else:
        pairs = (words & ~0x7FFF7FFF) | ((words >> 1) & 0x3F803F80)
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    if dtype == tl.float16 and not FP8.fp8_fused:
        return values * FP8.fp8_gain
    else:
        return exactly(tl.fma(values.to(tl.float32), float(FP8.fp8_gain), 0.0), dtype)


@triton.jit
def widen(values: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """Exact for every finite FP8 value. A word becomes four values, and 16-bit ones are only cast."""
    if values.dtype == tl.int32:
        even, odd = _widen_odd_bytes(values << 8, dtype, FP8), _widen_odd_bytes(values, dtype, FP8)
        # Triton has no `*` in a list.
        return tl.join(even, odd).reshape(values.shape[:-1] + [4 * values.shape[-1]])  # noqa: RUF005
    elif values.dtype.primitive_bitwidth == 8:
        return _widen_bytes(values, dtype, FP8)
    else:
        return values.to(dtype)


@triton.jit
def load_rows(
    starts: tl.tensor, first: tl.tensor, LENGTH: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr,
    FP8: tl.constexpr = None,
) -> tl.tensor:
    """[..., 1] -> [..., WIDTH]: the values from `first` on, in rows of LENGTH, with zeros past a row's end.

    Callers repeat a real row where they have too few. A row mask would cost AMD a branch and a second set of registers,
    and unlike a slot that was never written, a real row holds no NaN for a zero weight to spread.
    """
    PACKED: tl.constexpr = 4 if starts.dtype.element_ty == tl.int32 else 1
    at = first // PACKED + tl.arange(0, WIDTH // PACKED)[None, :]
    if tl.constexpr(LENGTH) % (at.numel * PACKED) == 0:
        return widen(tl.load(starts + at), dtype, FP8)
    else:
        return widen(tl.load(starts + at, mask=at < LENGTH // PACKED, other=0.0), dtype, FP8)

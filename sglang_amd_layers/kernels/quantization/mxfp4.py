"""MXFP4: 4-bit floats, and scales that are one byte, a float32's exponent.

The codes lie as `packing` says, but the two in a byte trade bits. From the top, a byte holds the high code's
sign, the low code's magnitude, the high code's magnitude and the low code's sign. The high code then lies as in a
float16's upper byte. An MI300X needs a tenth fewer instructions for that.
"""

import torch
import triton
import triton.language as tl

from . import packing
from .fp8 import exactly
from .loads import slice_starts, table_at
from .packing import by_runs, dot_slices, halves_of, load_words, plane_inputs, span_starts, spread, start_sums

VECTOR_GAIN = 2.0**14
_GAIN = tl.constexpr(VECTOR_GAIN)


def pack(codes: torch.Tensor, bits: int = 4) -> torch.Tensor:
    words = packing.pack(codes, bits)
    return words & ~0x7F7F7F7F | (words & 0x07070707) << 4 | words >> 3 & 0x0F0F0F0F


def unpack(words: torch.Tensor) -> torch.Tensor:
    return packing.unpack(words & ~0x7F7F7F7F | words >> 4 & 0x07070707 | (words & 0x0F0F0F0F) << 3, 4)


def dequantize(
    codes: torch.Tensor, scale: torch.Tensor, offset: None, bits: int, block: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    codes = unpack(codes).unflatten(1, (len(scale), -1))
    tiny = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16)
    return (tiny.float() * VECTOR_GAIN * (scale.T[..., None].float() - 127).exp2()).flatten(1).to(dtype)


@triton.jit
def _tiny_pairs(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """The bits of two float16s in each word: one code of each half, _GAIN too small.

    A magnitude lies where the exponent meets the mantissa, so the subnormal code, 0.5, needs no case of its own.
    """
    octets = words if PLANE % 2 else (words << 7) & ~0x7F7F7F7F | (words >> 3) & 0x7F7F7F7F
    return octets << 8 * (1 - PLANE // 2) & ~0x71FF71FF


@triton.jit
def _values(words: tl.tensor) -> tl.tensor:
    """[BLOCK_N, words] -> float16 [BLOCK_N, codes]"""
    even = tl.join(_tiny_pairs(words, 0), _tiny_pairs(words, 2))
    odd = tl.join(_tiny_pairs(words, 1), _tiny_pairs(words, 3))
    bits = halves_of(by_runs(tl.join(even, odd), 4)).reshape(words.shape[0], words.shape[1] * 8)
    return bits.to(tl.float16, bitcast=True) * _GAIN


@triton.jit
def _load_factors(scales: tl.tensor) -> tl.tensor:
    return (tl.load(scales).to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def dot_vector(
    x: tl.tensor, k: tl.tensor, runs: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    words, sums = start_sums(runs, k)
    for plane in tl.static_range(4):
        even, odd = plane_inputs(x, k, plane, runs.shape[1], W, BLOCK_K)
        low, high = halves_of(_tiny_pairs(words, plane)).to(tl.float16, bitcast=True).to(tl.float32).split()
        sums = tl.fma(high, odd, tl.fma(low, even, sums))
    return tl.sum(sums, axis=3) * _load_factors(scales)


@triton.jit
def load_tile(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor, start: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:
    factors = _load_factors(table_at(scale, n, span_starts(start, W, BLOCK_K), W, BLOCK_K))
    return (_values(load_words(codes, n, start, W, BLOCK_K)).to(tl.float32) * spread(factors, BLOCK_K)).to(dtype)


@triton.jit
def dot_tile(
    x: tl.tensor, is_real: tl.tensor, codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor,
    start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> tl.tensor:
    values = exactly(_values(load_words(codes, n, start, W, BLOCK_K)), x.dtype.element_ty)
    factors = _load_factors(table_at(scale, n, slice_starts(start, BLOCK_K, SLICES), W, BLOCK_K))
    sums, _ = dot_slices(x, is_real, values, start, W, SLICES)
    return sums * factors

"""Unsigned integers of 4 or 8 bits, laid out as `packing` says. A weight is (code - zero point) * scale."""

import torch
import triton
import triton.language as tl

from . import packing
from .dot2 import dot2, each_word, ones, plane_pairs
from .fp8 import exactly
from .loads import slice_starts, table_at
from .packing import by_runs, dot_slices, halves_of, load_words, plane_inputs, span_starts, spread, start_sums

# No float32 could make up for all of 2^-149. With this, inputs from 2^-40 to 2^52 keep their precision.
VECTOR_GAIN = 2.0**74
SHRINK = tl.constexpr(1 / VECTOR_GAIN)

pack = packing.pack


def dequantize(
    codes: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor | None, bits: int, block: tuple[int, int],
    dtype: torch.dtype,
) -> torch.Tensor:
    values = packing.unpack(codes, bits).unflatten(1, (len(scale), -1))
    values -= 2 ** (bits - 1) if offset is None else offset.T[..., None]
    return values.to(torch.promote_types(dtype, torch.float32)).mul_(scale.T[..., None]).flatten(1).to(dtype)


@triton.jit
def add_products(
    sums: tl.tensor, words: tl.tensor, inputs: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """sums + inputs * SHRINK * the code at BIT of each word.

    The low 24 bits of a float32 count in steps of 2^-149, so a mask is the whole conversion. That takes subnormal
    arithmetic, which every supported GPU has at full speed.
    """
    SHIFT: tl.constexpr = 8 if BIT >= 24 else 0
    tiny = ((words >> SHIFT) & ((2**BITS - 1) << (BIT - SHIFT))).to(tl.float32, bitcast=True)
    return tl.fma(tiny, inputs * (SHRINK * 2.0 ** (149 - BIT + SHIFT)), sums)


@triton.jit
def dot_vector(
    x: tl.tensor, k: tl.tensor, runs: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A mask and a multiply-add for each weight, and no LDS. A run's zero point is taken out through the sum of x."""
    factors = tl.load(scales)
    zeros = 2 ** (W.bits - 1) if offsets is None else tl.load(offsets)
    words, sums = start_sums(runs, k)
    input_sums = tl.zeros((sums.shape[0], 1, runs.shape[1], 4), tl.float32)
    for plane in tl.static_range(16 // W.bits):
        even, odd = plane_inputs(x, k, plane, runs.shape[1], W, BLOCK_K)
        sums = add_products(sums, words, even, plane * W.bits, W.bits)
        sums = add_products(sums, words, odd, 16 + plane * W.bits, W.bits)
        input_sums += even + odd
    return (tl.sum(sums, axis=3) - tl.sum(input_sums, axis=3) * SHRINK * zeros) * factors.to(tl.float32)


@triton.jit
def moved(words: tl.tensor, BIT: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    return words >> (BIT - TO) if BIT >= TO else words << (TO - BIT)


@triton.jit
def raised_pairs(words: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The bits of two floats in each word: 2^BITS + the code at BIT of each half."""
    TOP: tl.constexpr = dtype.fp_mantissa_width - BITS
    EXPONENT: tl.constexpr = (dtype.exponent_bias + BITS) << dtype.fp_mantissa_width
    return moved(words, BIT, TOP) & ((2**BITS - 1) << TOP) * 0x10001 | EXPONENT * 0x10001


@triton.jit
def dot_pairs(
    x: tl.tensor, k: tl.tensor, runs: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A `dot_vector` with one instruction for two weights and a row. A code must fit the mantissa of x."""
    dtype: tl.constexpr = x.dtype.element_ty
    factors = tl.load(scales).to(tl.float32) * SHRINK
    if W.k % BLOCK_K:
        factors = tl.where(tl.min(k.reshape(k.shape[0] // runs.shape[1], runs.shape[1]), axis=0) < W.k, factors, 0.0)
    zeros = 2 ** (W.bits - 1) if offsets is None else tl.load(offsets).to(tl.float32)
    words = each_word(runs[None, :, :, :])
    sums = tl.zeros((k.shape[0] // runs.shape[1], runs.shape[0], runs.shape[1]), tl.float32)
    input_sums = tl.zeros((sums.shape[0], 1, runs.shape[1]), tl.float32)
    for plane in tl.static_range(16 // W.bits):
        inputs = each_word(plane_pairs(x, k, plane, runs.shape[1], W, BLOCK_K))
        for word in tl.static_range(4):
            sums = dot2(raised_pairs(words[word], plane * W.bits, W.bits, dtype), inputs[word], sums, dtype)
            input_sums = dot2(ones(input_sums, dtype), inputs[word], input_sums, dtype)
    return (sums - input_sums * (zeros + 2**W.bits)) * factors


@triton.jit
def as_raised(
    planes: tl.tensor, STORED: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr, BY_HALVES: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, words, joined planes] -> [BLOCK_N, codes]: 2^BITS + code. Each is already at the top of a mantissa.

    STORED is the bits that a code had in those words.
    """
    MASK: tl.constexpr = (2**BITS - 1) << (dtype.fp_mantissa_width - BITS)
    EXPONENT: tl.constexpr = (dtype.exponent_bias + BITS) << dtype.fp_mantissa_width
    if BY_HALVES:
        # If arithmetic follows, NVIDIA's compiler would take masked words apart and put them together again.
        bits = halves_of(by_runs(planes, STORED)) & MASK | EXPONENT
    else:
        bits = halves_of(by_runs(planes, STORED) & MASK * 0x10001 | EXPONENT * 0x10001)
    return bits.reshape(planes.shape[0], planes.shape[1] * 32 // STORED).to(dtype, bitcast=True)


@triton.jit
def _raised_codes(words: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr, BY_HALVES: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, words] -> [BLOCK_N, codes]: 2^BITS + code.

    The shifts are written out, and not an `arange`, or Triton would widen the codes before they pass through LDS.
    """
    TOP: tl.constexpr = dtype.fp_mantissa_width - BITS
    planes = tl.join(moved(words, 0, TOP), moved(words, 8, TOP))
    if BITS == 4:
        planes = tl.join(planes, tl.join(moved(words, 4, TOP), moved(words, 12, TOP)))
    return as_raised(planes, BITS, BITS, dtype, BY_HALVES)


@triton.jit
def _shifted_codes(words: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[BLOCK_N, words] -> [BLOCK_N, codes]: code + shift, exactly and in the fewest instructions; and that shift."""
    if dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4):
        return _raised_codes(words, BITS, dtype, False), 2**BITS
    else:
        return exactly(_raised_codes(words, BITS, tl.float16, False) - 2**BITS, dtype), 0


@triton.jit
def load_tile(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor, start: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:
    k = span_starts(start, W, BLOCK_K)
    factors = tl.load(table_at(scale, n, k, W, BLOCK_K))
    values = _raised_codes(load_words(codes, n, start, W, BLOCK_K), W.bits, tl.float16, True)
    if offset is None:
        values -= 2**W.bits + 2 ** (W.bits - 1)
    else:
        zeros = tl.load(table_at(offset, n, k, W, BLOCK_K))
        values -= spread((zeros.to(tl.float32) + 2**W.bits).to(tl.float16), BLOCK_K)
    # Never in bfloat16, whose product Triton 3.8 truncates on RDNA3 and RDNA4, and cannot compile for RDNA2.
    if factors.dtype == tl.float16 and dtype == tl.float16:
        return values * spread(factors, BLOCK_K)
    else:
        return (values.to(tl.float32) * spread(factors.to(tl.float32), BLOCK_K)).to(dtype)


@triton.jit
def dot_tile(
    x: tl.tensor, is_real: tl.tensor, codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor,
    start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> tl.tensor:
    values, shift = _shifted_codes(load_words(codes, n, start, W, BLOCK_K), W.bits, x.dtype.element_ty)
    k = slice_starts(start, BLOCK_K, SLICES)
    factors = tl.load(table_at(scale, n, k, W, BLOCK_K)).to(tl.float32)
    zeros = 2 ** (W.bits - 1) if offset is None else tl.load(table_at(offset, n, k, W, BLOCK_K)).to(tl.float32)
    sums, inputs = dot_slices(x, is_real, values, start, W, SLICES)
    return (sums - (zeros + shift) * tl.sum(inputs.to(tl.float32), axis=1, keep_dims=True)) * factors

"""The one layout of 4- and 8-bit integer weights, and how kernels read it. A weight is (code - zero) * scale.

A row of codes is cut into runs of 16 bytes, which are eight 16-bit halves. Half h holds the run's codes h, h + 8 and so
on, from its lowest bits up. So one shift and one mask of a word leave two neighbouring codes where two 16-bit floats
lie, and a run's four words give eight neighbours to the four lanes that a matrix unit wants them in.
"""

import torch
import triton
import triton.language as tl

from .fp8 import exactly
from .mxfp4 import MXFP4_GAIN, as_factors, tiny_pairs

K_MULTIPLE = 32
# No float32 could make up for all of 2^-149. With this, inputs from 2^-40 to 2^52 keep their precision.
SHRINK = tl.constexpr(2.0**-74)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """[..., K] -> int32 [..., K * bits / 32]"""
    planes = codes.to(torch.int16).unflatten(-1, (-1, 16 // bits, 8))
    halves = planes[..., 0, :].clone(memory_format=torch.contiguous_format)
    for plane in range(1, 16 // bits):
        halves |= planes[..., plane, :] << plane * bits
    return halves.flatten(-2).view(torch.int32)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack`, in int16."""
    halves = words.contiguous().view(torch.int16).unflatten(-1, (-1, 1, 8))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    return (halves >> shifts).bitwise_and_(2**bits - 1).flatten(-3)


def format_of(weight: torch.Tensor, scale: torch.Tensor, k: int) -> dict[str, int]:
    """The constants that describe a weight to a kernel. A whole row counts as a group of the next power of two."""
    group = triton.next_power_of_2(k // len(scale))
    return {"N": len(weight), "K": k, "BITS": 32 * weight.shape[1] // k, "GROUP": group}


@triton.jit
def load_words(
    weight: tl.tensor, n: tl.tensor, first: tl.tensor, K: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[columns, 1] -> [columns, words]: those that hold DEPTH codes from `first` on."""
    WORDS: tl.constexpr = K * BITS // 32
    at = first // (32 // BITS) + tl.arange(0, DEPTH * BITS // 32)[None, :]
    words = weight + n.to(tl.int64) * WORDS + at
    return tl.load(words) if K % DEPTH == 0 else tl.load(words, mask=at < WORDS, other=0)


@triton.jit
def load_groups(
    table: tl.tensor, stride: tl.tensor, n: tl.tensor, k: tl.tensor,
    K: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:
    """The scales or zero points of the codes at (n, k). The last tile of DEPTH codes may reach past K."""
    return tl.load(table + (k if K % DEPTH == 0 else tl.minimum(k, K - 1)) // GROUP * stride + n)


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
def _moved(words: tl.tensor, BIT: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    return words >> (BIT - TO) if BIT >= TO else words << (TO - BIT)


@triton.jit
def halves_of(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _by_runs(planes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[columns, words, joined planes] -> [columns, runs, planes, 4], which is the order of the codes."""
    return planes.reshape(planes.shape[0], planes.shape[1] // 4, 4, 16 // BITS).permute(0, 1, 3, 2)


@triton.jit
def _raised_codes(words: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr, BY_HALVES: tl.constexpr) -> tl.tensor:
    """[columns, words] -> [columns, codes]: 2^BITS + code, made by putting the code at the top of a mantissa.

    The shifts are written out, and not an `arange`, or Triton would widen the codes before they pass through LDS.
    """
    TOP: tl.constexpr = dtype.fp_mantissa_width - BITS
    MASK: tl.constexpr = (2**BITS - 1) << TOP
    EXPONENT: tl.constexpr = (dtype.exponent_bias + BITS) << dtype.fp_mantissa_width
    planes = tl.join(_moved(words, 0, TOP), _moved(words, 8, TOP))
    if BITS == 4:
        planes = tl.join(planes, tl.join(_moved(words, 4, TOP), _moved(words, 12, TOP)))
    planes = _by_runs(planes, BITS)
    if BY_HALVES:
        # If arithmetic follows, NVIDIA's compiler would take masked words apart and put them together again.
        bits = halves_of(planes) & MASK | EXPONENT
    else:
        bits = halves_of(planes & MASK * 0x10001 | EXPONENT * 0x10001)
    return bits.reshape(words.shape[0], words.shape[1] * 32 // BITS).to(dtype, bitcast=True)


@triton.jit
def offset_codes(words: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[columns, words] -> [columns, codes]: code + offset, exactly and in the fewest instructions; and that offset."""
    if dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4):
        return _raised_codes(words, BITS, dtype, False), 2**BITS
    else:
        return exactly(_raised_codes(words, BITS, tl.float16, False) - 2**BITS, dtype), 0


@triton.jit
def mxfp4_codes(words: tl.tensor) -> tl.tensor:
    """[columns, words] -> float16 [columns, codes]"""
    even, odd = tl.join(tiny_pairs(words, 0), tiny_pairs(words, 2)), tl.join(tiny_pairs(words, 1), tiny_pairs(words, 3))
    bits = halves_of(_by_runs(tl.join(even, odd), 4)).reshape(words.shape[0], words.shape[1] * 8)
    return bits.to(tl.float16, bitcast=True) * MXFP4_GAIN


@triton.jit
def _spread(values: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """[columns, spans] -> [columns, DEPTH]"""
    COLUMNS: tl.constexpr = values.shape[0]
    SPANS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(COLUMNS, SPANS, DEPTH // SPANS).reshape(COLUMNS, DEPTH)


@triton.jit
def load_weights(
    weight: tl.tensor, scale: tl.tensor, zero: tl.tensor, group_stride: tl.tensor, n: tl.tensor, first: tl.tensor,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[columns, 1] -> [columns, DEPTH]: (code - zero) * scale, rounded once."""
    spans = first + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
    factors = load_groups(scale, group_stride, n, spans, K, GROUP, DEPTH)
    words = load_words(weight, n, first, K, BITS, DEPTH)
    if factors.dtype == tl.uint8:
        values = mxfp4_codes(words)
    elif zero is None:
        values = _raised_codes(words, BITS, tl.float16, True) - (2**BITS + 2 ** (BITS - 1))
    else:
        values = _raised_codes(words, BITS, tl.float16, True)
        zeros = load_groups(zero, group_stride, n, spans, K, GROUP, DEPTH)
        values -= _spread((zeros.to(tl.float32) + 2**BITS).to(tl.float16), DEPTH)
    # Never in bfloat16, whose product Triton 3.8 truncates on RDNA3 and RDNA4, and cannot compile for RDNA2.
    if factors.dtype == tl.float16 and dtype == tl.float16:
        return values * _spread(factors, DEPTH)
    else:
        return (values.to(tl.float32) * _spread(as_factors(factors), DEPTH)).to(dtype)

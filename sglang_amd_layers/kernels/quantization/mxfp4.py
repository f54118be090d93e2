"""MXFP4: 4-bit floats, and scales that are one byte, a float32's exponent.

The codes lie as those of `integers` do, but the two in a byte trade bits. From the top, a byte holds the high code's
sign, the low code's magnitude, the high code's magnitude and the low code's sign. The high code then lies as in a
float16's upper byte. An MI300X needs a tenth fewer instructions for that.
"""

import torch
import triton
import triton.language as tl

MXFP4_GAIN = tl.constexpr(2.0**14)


def trade_bits(words: torch.Tensor) -> torch.Tensor:
    return words & ~0x7F7F7F7F | (words & 0x07070707) << 4 | words >> 3 & 0x0F0F0F0F


def trade_back(words: torch.Tensor) -> torch.Tensor:
    return words & ~0x7F7F7F7F | words >> 4 & 0x07070707 | (words & 0x0F0F0F0F) << 3


@triton.jit
def tiny_pairs(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """The bits of two float16s in each word: one code of each half, MXFP4_GAIN too small.

    A magnitude lies where the exponent meets the mantissa, so the subnormal code, 0.5, needs no case of its own.
    """
    octets = words if PLANE % 2 else (words << 7) & ~0x7F7F7F7F | (words >> 3) & 0x7F7F7F7F
    return octets << 8 * (1 - PLANE // 2) & ~0x71FF71FF


@triton.jit
def as_factors(scales: tl.tensor) -> tl.tensor:
    """The scales of any format, in float32."""
    if scales.dtype == tl.uint8:
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)

"""Reads FP8 in registers, on GPUs with or without instructions for it."""

import torch
import triton
import triton.language as tl

# What a value must be multiplied by once its bits lie in a float16: 2 ** (15 - exponent bias).
_GAINS = {torch.float8_e4m3fn: 256, torch.float8_e4m3fnuz: 128, torch.float8_e5m2: 1}


def as_loadable(tensor: torch.Tensor, native_format: str | None) -> tuple[torch.Tensor, int]:
    """The tensor as a kernel should load it, and the GAIN to `widen` it with."""
    if tensor.dtype not in _GAINS or str(tensor.dtype) == f"torch.float8_{native_format}":
        return tensor, 0
    return tensor.view(torch.int8), _GAINS[tensor.dtype]


@triton.jit
def widen(values: tl.tensor, dtype: tl.constexpr, GAIN: tl.constexpr) -> tl.tensor:
    """Exact for every finite FP8 value. 16-bit values pass through."""
    if values.dtype.primitive_bitwidth == 8:
        if GAIN == 1:
            values = (values.to(tl.int16) << 8).to(tl.float16, bitcast=True)
        elif GAIN:
            # The sign extends into bits 15 and 14; the mask clears bit 14, the top of float16's exponent.
            bits = (values.to(tl.int16) << 7) & -0x4080
            values = bits.to(tl.float16, bitcast=True) * GAIN
        else:
            values = values.to(tl.float16)
        if dtype == tl.bfloat16:
            # Three mantissa bits fit, so dropping the low half is exact, and cheaper than a rounding conversion.
            high = values.to(tl.float32).to(tl.int32, bitcast=True) >> 16
            values = high.to(tl.int16).to(tl.bfloat16, bitcast=True)
        else:
            values = values.to(dtype)
    return values

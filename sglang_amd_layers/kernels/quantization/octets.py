"""Uses of the instruction that picks bytes out of two words. One looks four 4-bit codes up at once in a table."""

import struct
from typing import Any

import triton
import triton.language as tl

from .block_layout import LEVELS

ZERO = 128
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_FIRST, _SECOND, _THIRD, _FOURTH = map(tl.constexpr, struct.unpack("<4i", bytes(level + ZERO for level in LEVELS)))


@tl.core.extern
def _intrinsic(name: tl.constexpr, first: Any, second: Any, third: Any, _semantic: Any = None) -> tl.tensor:
    """One of LLVM's, on three words. Unlike inline assembly, the compiler knows its hazards."""
    signature = {(tl.int32,) * 3: (getattr(name, "value", name), tl.int32)}
    return tl.core.extern_elementwise("", "", [first, second, third], signature, is_pure=True, _semantic=_semantic)


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Each byte of `places`, from 0 to 7, names one of the bytes of `low` and `high`."""
    if _INTERPRETED:
        picked = tl.zeros_like(places)
        for shift in tl.static_range(0, 32, 8):
            place = places >> shift & 7
            picked |= (tl.where(place < 4, low, high) >> place % 4 * 8 & 255) << shift
        return picked
    elif tl.target_info.is_hip():
        return _intrinsic("llvm.amdgcn.perm", high, low, places)
    else:
        # NVIDIA wants the four places in 16 bits.
        pairs = places | places >> 4
        return _intrinsic("llvm.nvvm.prmt", low, high, _intrinsic("llvm.nvvm.prmt", pairs, pairs, 0x20))


@triton.jit
def look_up(words: tl.tensor) -> tl.tensor:
    """The low 4 bits of each byte -> that level + ZERO."""
    places = words & 0x07070707
    lower, upper = _pick_bytes(_FIRST, _SECOND, places), _pick_bytes(_THIRD, _FOURTH, places)
    return _pick_bytes(lower, upper, words >> 1 & 0x04040404 | 0x03020100)


@triton.jit
def raised_byte(words: tl.tensor, BYTE: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    """One byte of each word, of at most BITS bits, as a float32 plus a constant; and that constant.

    It takes one instruction. AMD has a conversion for it, and NVIDIA's is slow, so there the byte goes into a mantissa.
    """
    if _INTERPRETED or tl.target_info.is_hip():
        return (words >> 8 * BYTE & 255).to(tl.float32), 0.0
    elif BITS < 8:
        return _intrinsic("llvm.nvvm.prmt", 0x43000000, words, 0x3400 + (BYTE << 8)).to(tl.float32, bitcast=True), 128.0
    else:
        return _intrinsic("llvm.nvvm.prmt", 0x4B000000, words, 0x3004 + BYTE).to(tl.float32, bitcast=True) - 2**23, 0.0

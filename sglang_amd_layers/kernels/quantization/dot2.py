"""RDNA's packed dot product, which multiplies two pairs of 16-bit floats and adds both products to a float32.

Its assembly is hidden from the compiler's handling of hazards, and CDNA needs waits after it. So only RDNA's launch
configs use it. Elsewhere it has a portable form, on which everything around the one instruction is tested.
"""

import triton
import triton.language as tl

from .packing import halves_of

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_FLOAT16 = tl.constexpr("v_dot2_f32_f16 $0, $1, $2, $3")
_BFLOAT16 = tl.constexpr("v_dot2_f32_bf16 $0, $1, $2, $3")


@triton.jit
def dot2(left: tl.tensor, right: tl.tensor, sums: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`left` and `right` are int32 words of two floats each."""
    if tl.target_info.is_hip() and not _INTERPRETED:
        ASSEMBLY: tl.constexpr = _FLOAT16 if dtype == tl.float16 else _BFLOAT16
        return tl.inline_asm_elementwise(ASSEMBLY, "=v,v,v,v", [left, right, sums], tl.float32, is_pure=True, pack=1)
    else:
        left_low, left_high = halves_of(left).to(dtype, bitcast=True).to(tl.float32).split()
        right_low, right_high = halves_of(right).to(dtype, bitcast=True).to(tl.float32).split()
        return sums + left_low * right_low + left_high * right_high


@triton.jit
def ones(like: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """With these, `dot2` adds up its other operand."""
    return tl.full(like.shape, (dtype.exponent_bias << dtype.fp_mantissa_width) * 0x10001, tl.int32)


@triton.jit
def each_word(words: tl.tensor) -> tl.tuple:
    """[a, b, c, 4] -> four of [a, b, c]"""
    even, odd = words.reshape(words.shape[0], words.shape[1], words.shape[2], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def plane_pairs(
    x: tl.tensor, k: tl.tensor, PLANE: tl.constexpr, RUNS: tl.constexpr, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[rows, 1, RUNS, 4]: for each word of a run, the two inputs for one code of each half."""
    RUN: tl.constexpr = BLOCK_K // RUNS
    # Past the end of K it reads the last run again. A mask would cost a sixth more instructions.
    start = k if W.k % BLOCK_K == 0 else tl.minimum(k // RUN, W.k // RUN - 1) * RUN
    pairs = tl.load((x + start + 8 * PLANE).to(tl.pointer_type(tl.int32)) + tl.arange(0, 4))
    return pairs.reshape(k.shape[0] // RUNS, 1, RUNS, 4)

"""The block types of GGUF, laid out as `block_layout` says.

A run's numbers lie in several planes, so the functions for the GEMV load for themselves. `run` says which runs of a row
to take. `rows` has the weight's codes and table, its rows as [BLOCK_N, 1], and each run's expert, or else 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import block_layout, integers, octets
from .block_layout import RUN, Block
from .dot2 import dot2, each_word, ones, plane_pairs
from .fp8 import exactly
from .integers import SHRINK, add_products, as_raised, moved, raised_pairs
from .loads import load_runs
from .octets import look_up, raised_byte
from .packing import dot_slices, plane_inputs, spread

VECTOR_GAIN = integers.VECTOR_GAIN
_RUN = tl.constexpr(RUN)


class Planes(NamedTuple):
    """A kernel's `W.planes`."""

    low_bits: int
    high_bits: int
    sub_low_bits: int
    sub_high_bits: int
    sub_high_start: int
    scale_start: int
    minimum_start: int
    entries: int
    """These four are of the table."""
    sub_bits: int
    sub_zero: int
    parts: int
    """Of a run, each with a scale of its own: 1 or 2."""
    has_minimum: bool
    has_levels: bool
    width: int
    zero: float
    """These two are of a code once it has been put together or looked up."""


def planes_of(block: Block, k: int, group: int) -> Planes:
    planes = Planes._make((
        *block.code_planes, *block.sub_planes, *block_layout.table_starts(block, k, group)[1:], block.sub_bits,
        block.sub_zero, RUN // (block.sub_group or RUN), block.has_minimum, block.has_levels,
        *((8, octets.ZERO) if block.has_levels else (block.bits, block.zero)),
    ))
    return Planes(*map(tl.constexpr, planes))


def dequantize(block: Block, words: torch.Tensor, table: torch.Tensor, group: int, dtype: torch.dtype) -> torch.Tensor:
    return block_layout.values_of(block, block_layout.unpack(block, words, table, group)).to(dtype)


@triton.jit
def runs_from(start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Those of a block of K. Past the end of the row they repeat its last, whose inputs then count as 0."""
    run = start // _RUN + tl.arange(0, BLOCK_K // _RUN)
    return run if W.k % BLOCK_K == 0 else tl.minimum(run, W.k // _RUN - 1)


@triton.jit
def _load_runs(rows: tl.tuple, run: tl.tensor, BEFORE: tl.constexpr, BITS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, runs, 4] of the plane that follows BEFORE bits of each code.

    Each field is at the bottom of a nibble, under bits that mean nothing.
    """
    codes, _, n, expert = rows
    first = tl.cast(expert, tl.int64) * (W.n * W.row_stride) + (run * BITS >> 2) * 4 + W.k // _RUN * BEFORE
    words = load_runs(codes + n.to(tl.int64) * W.row_stride, first, 4)
    return words if BITS == 4 else words >> (run * BITS & 3)[:, None]


@triton.jit
def _load_stretch(
    rows: tl.tuple, start: tl.tensor, BEFORE: tl.constexpr, BITS: tl.constexpr, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The same for a tile. The shifts are written out, or Triton would widen the codes before they pass through LDS."""
    codes, _, n, _ = rows
    WORDS: tl.constexpr = BLOCK_K // _RUN * BITS
    if WORDS < 4:
        return _load_runs(rows, runs_from(start, W, BLOCK_K), BEFORE, BITS, W)
    else:
        at = start // BLOCK_K * WORDS + tl.arange(0, WORDS)[None, :]
        stored = codes + n.to(tl.int64) * W.row_stride + (at + W.k // _RUN * BEFORE)
        END: tl.constexpr = (W.k // _RUN * BITS + 3) // 4 * 4
        words = tl.load(stored) if W.k % BLOCK_K == 0 else tl.load(stored, mask=at < END, other=0)
        if BITS == 2:
            words = tl.join(words, words >> 2)
        elif BITS == 1:
            words = tl.join(tl.join(words, words >> 2), tl.join(words >> 1, words >> 3))
        by_run = words.reshape(n.shape[0], WORDS // 4, 4, 4 // BITS).permute(0, 1, 3, 2)
        return by_run.reshape(n.shape[0], BLOCK_K // _RUN, 4)


@triton.jit
def _put_together(low: tl.tensor, high: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Two of [BLOCK_N, runs, 4], for the even and the odd planes of `packing`. `_bit` says where in a half each is."""
    if W.planes.has_levels:
        return look_up(low), look_up(low >> 4)
    elif W.planes.high_bits == 0:
        return low, low
    elif W.planes.low_bits == 2:
        both = low & 0x33333333 | high << 2 & ~0x33333333
        return both, both
    else:
        return low & 0x0F0F0F0F | high << 4 & ~0x0F0F0F0F, low >> 4 & 0x0F0F0F0F | high & ~0x0F0F0F0F


@triton.jit
def _load_codes(rows: tl.tuple, run: tl.tensor, W: tl.constexpr) -> tl.tuple:
    P: tl.constexpr = W.planes
    low = _load_runs(rows, run, 0, P.low_bits, W)
    return _put_together(low, _load_runs(rows, run, P.low_bits, P.high_bits, W) if P.high_bits else low, W)


@triton.constexpr_function
def _bit(plane: int, width: int) -> int:
    return 4 * plane if width <= 4 else 8 * (plane // 2)


@triton.jit
def _load_entries(rows: tl.tuple, entry: tl.tensor, W: tl.constexpr) -> tl.tensor:
    _, table, n, expert = rows
    return tl.load(table + (entry + expert * W.planes.entries) * W.group_stride + n)


@triton.jit
def _load_scales(rows: tl.tuple, run: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Three of [BLOCK_N, runs]: each run's scale, its minimum and its small integers."""
    P: tl.constexpr = W.planes
    group = run // (W.group // _RUN)
    scale = _load_entries(rows, group + P.scale_start, W)
    minimum = _load_entries(rows, group + P.minimum_start, W) if P.has_minimum else scale
    subs = 0
    if P.sub_low_bits:
        subs = _load_entries(rows, run * P.sub_low_bits >> 4, W).to(tl.int32) >> (run * P.sub_low_bits & 15)
    if P.sub_high_bits:
        high = _load_entries(rows, (run * P.sub_high_bits >> 4) + P.sub_high_start, W).to(tl.int32)
        subs = subs & 255 | high >> (run * P.sub_high_bits & 15) << 8
    return scale.to(tl.float16, bitcast=True).to(tl.float32), minimum.to(tl.float16, bitcast=True).to(tl.float32), subs


@triton.jit
def _factors(scales: tl.tuple, PART: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The scale and the minimum of a part of each run. Both are exact."""
    P: tl.constexpr = W.planes
    scale, minimum, subs = scales
    if P.sub_bits:
        MASK: tl.constexpr = 2**P.sub_bits - 1
        scale *= ((subs >> PART * P.sub_bits & MASK) - P.sub_zero).to(tl.float32)
        minimum *= (subs >> (P.parts + PART) * P.sub_bits & MASK).to(tl.float32)
    return scale, minimum


@triton.jit
def _add_part(
    total: tl.tensor, sums: tl.tensor, input_sums: tl.tensor, scales: tl.tuple,
    PART: tl.constexpr, ZERO: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:
    """`sums` are of bare codes. Their zero and the minimum are taken out through the sums of the inputs."""
    scale, minimum = _factors(scales, PART, W)
    part = (sums - input_sums * ZERO if ZERO != 0 else sums) * scale
    if W.planes.has_minimum:
        part -= input_sums * minimum
    return part if PART == 0 else total + part


@triton.jit
def dot_vector(
    x: tl.tensor, k: tl.tensor, rows: tl.tuple, run: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    P: tl.constexpr = W.planes
    RUNS: tl.constexpr = run.shape[0]
    words = _load_codes(rows, run, W)
    scales = _load_scales(rows, run, W)
    total = tl.zeros((k.shape[0] // RUNS, scales[0].shape[0], RUNS), tl.float32)
    for part in tl.static_range(P.parts):
        sums = tl.zeros((total.shape[0], scales[0].shape[0], RUNS, 4), tl.float32)
        input_sums = tl.zeros((total.shape[0], 1, RUNS, 4), tl.float32)
        for plane in tl.static_range(4 // P.parts * part, 4 // P.parts * (part + 1)):
            even, odd = plane_inputs(x, k, plane, RUNS, W, BLOCK_K)
            sums = add_products(sums, words[plane % 2][None, :, :, :], even, _bit(plane, P.width), P.width)
            sums = add_products(sums, words[plane % 2][None, :, :, :], odd, 16 + _bit(plane, P.width), P.width)
            input_sums += even + odd
        shrunk = tl.sum(input_sums, axis=3) * SHRINK
        total = _add_part(total, tl.sum(sums, axis=3), shrunk, scales, part, P.zero, W)
    return total


@triton.jit
def dot_pairs(
    x: tl.tensor, k: tl.tensor, rows: tl.tuple, run: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """As the integers' `dot_pairs`."""
    P: tl.constexpr = W.planes
    RUNS: tl.constexpr = run.shape[0]
    dtype: tl.constexpr = x.dtype.element_ty
    codes = _load_codes(rows, run, W)
    scales = _load_scales(rows, run, W)
    total = tl.zeros((k.shape[0] // RUNS, scales[0].shape[0], RUNS), tl.float32)
    for part in tl.static_range(P.parts):
        sums, input_sums = tl.zeros_like(total), tl.zeros((total.shape[0], 1, RUNS), tl.float32)
        for plane in tl.static_range(4 // P.parts * part, 4 // P.parts * (part + 1)):
            words = each_word(codes[plane % 2][None, :, :, :])
            inputs = each_word(plane_pairs(x, k, plane, RUNS, W, BLOCK_K))
            for word in tl.static_range(4):
                sums = dot2(raised_pairs(words[word], _bit(plane, P.width), P.width, dtype), inputs[word], sums, dtype)
                input_sums = dot2(ones(input_sums, dtype), inputs[word], input_sums, dtype)
        total = _add_part(total, sums, input_sums, scales, part, P.zero + 2**P.width, W)
    if W.k % BLOCK_K:
        total = tl.where(tl.min(k.reshape(k.shape[0] // RUNS, RUNS), axis=0) < W.k, total, 0.0)
    return total * SHRINK


@triton.jit
def _load_block(
    codes: tl.tensor, table: tl.tensor, n: tl.tensor, start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """For a tile: its codes as two of [BLOCK_N, words], and its scales and minimums as [BLOCK_N, parts of runs]."""
    P: tl.constexpr = W.planes
    rows = codes, table, n, 0
    low = _load_stretch(rows, start, 0, P.low_bits, W, BLOCK_K)
    high = _load_stretch(rows, start, P.low_bits, P.high_bits, W, BLOCK_K) if P.high_bits else low
    even, odd = _put_together(low, high, W)
    stored = _load_scales(rows, runs_from(start, W, BLOCK_K), W)
    scales, minimums = _factors(stored, 0, W)
    if P.parts == 2:
        second_scales, second_minimums = _factors(stored, 1, W)
        scales, minimums = tl.interleave(scales, second_scales), tl.interleave(minimums, second_minimums)
    return even.reshape(n.shape[0], BLOCK_K // 8), odd.reshape(n.shape[0], BLOCK_K // 8), scales, minimums


@triton.jit
def _as_floats(octets: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """[BLOCK_N, words] -> [BLOCK_N, words, half, byte of the half], each plus a constant; and that constant."""
    first, raised = raised_byte(octets, 0, BITS)
    lower = tl.join(first, raised_byte(octets, 2, BITS)[0])
    return tl.join(lower, tl.join(raised_byte(octets, 1, BITS)[0], raised_byte(octets, 3, BITS)[0])), raised


@triton.jit
def load_tile(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor, start: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:
    P: tl.constexpr = W.planes
    MASK: tl.constexpr = (2**P.width - 1) * 0x01010101
    even, odd, scales, minimums = _load_block(codes, scale, n, start, W, BLOCK_K)
    if P.width < 8:
        even, odd = even & MASK, (odd if P.width > 4 else odd >> 4) & MASK
    even_values, raised = _as_floats(even, P.width)
    values = tl.join(even_values, _as_floats(odd, P.width)[0]).reshape(n.shape[0], BLOCK_K // _RUN, 8, 4)
    values = values.permute(0, 1, 3, 2).reshape(n.shape[0], BLOCK_K)
    if dtype == tl.float32:
        values = (values - (raised + P.zero)) * spread(scales, BLOCK_K)
        return values - spread(minimums, BLOCK_K) if P.has_minimum else values
    else:
        # One multiply-add for each weight. Adding the minimum here may round, by 2^-17 of a code's step.
        shifts = scales * (raised + P.zero) + minimums if P.has_minimum else scales * (raised + P.zero)
        return tl.fma(values, spread(scales, BLOCK_K), spread(-shifts, BLOCK_K)).to(dtype)


@triton.jit
def dot_tile(
    x: tl.tensor, is_real: tl.tensor, codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor,
    start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> tl.tensor:
    """Each slice is one part of a run."""
    P: tl.constexpr = W.planes
    dtype: tl.constexpr = x.dtype.element_ty
    HELD: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 and P.width < 8 else tl.float16
    TOP: tl.constexpr = HELD.fp_mantissa_width - P.width
    even, odd, scales, minimums = _load_block(codes, scale, n, start, W, BLOCK_K)
    even = tl.join(moved(even, _bit(0, P.width), TOP), moved(even, _bit(2, P.width), TOP))
    odd = tl.join(moved(odd, _bit(1, P.width), TOP), moved(odd, _bit(3, P.width), TOP))
    values, shift = as_raised(tl.join(even, odd), 4, P.width, HELD, False), 2**P.width
    if dtype != HELD:
        values, shift = exactly(values - shift, dtype), 0
    sums, inputs = dot_slices(x, is_real, values, start, W, SLICES)
    input_sums = tl.sum(inputs.to(tl.float32), axis=1, keep_dims=True)
    sums = (sums - input_sums * (P.zero + shift)) * scales.T[:, :, None]
    return sums - input_sums * minimums.T[:, :, None] if P.has_minimum else sums

"""A layer's routed experts, in any format of weight: two launches for a few tokens, and four for more.

Each kernel serves both GEMMs. With a gating it is the first, and makes one output of each gate row and its up row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..activation import gated
from ..configs import ExpertTiles, IntGemmTiles
from ..gemm.gemm import load_inputs, packed_products, span_of
from ..gemm.gemv import load_runs
from ..quantization.fp8 import as_loadable, load_rows, widen
from ..quantization.integers import SHRINK, add_products, halves_of, load_groups
from ..quantization.mxfp4 import MXFP4_GAIN, as_factors, tiny_pairs
from .pairs import is_local, launch_add_pairs, launch_sort


class Matrices(NamedTuple):
    """One projection of every expert."""

    weight: torch.Tensor
    """[E, N, K], or int32 words in the layout of `integers`."""
    scale: torch.Tensor | None
    """[E, groups, N], or N / 128 for FP8 in blocks."""
    zero: torch.Tensor | None
    bias: torch.Tensor | None


class Gating(NamedTuple):
    kind: str | None = None
    alpha: float = 0
    limit: float = 0
    interleaved: bool = False


# The one activation with no gate: the first GEMM then has a row for each output, and not two.
RELU2 = tl.constexpr("relu2")


def width_of(rows: int, kind: str | None) -> int:
    """Of an expert whose first GEMM has these rows."""
    return rows if kind == RELU2.value else rows // 2


@triton.jit
def _weight_rows(N: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """[COLUMNS]: this program's rows of an expert's weight. Past the end they repeat real ones."""
    if KIND is None or KIND == RELU2 or INTERLEAVED:
        n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        return n if N % COLUMNS == 0 else n % N
    else:
        HALF: tl.constexpr = COLUMNS // 2
        n = tl.program_id(0) * HALF + tl.arange(0, COLUMNS) % HALF
        return (n if N % COLUMNS == 0 else n % (N // 2)) + tl.arange(0, COLUMNS) // HALF * (N // 2)


@triton.jit
def _store(
    result: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    is_real: tl.tensor,
    N: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """`result` is [columns, rows], for `_weight_rows` and the rows `m` of `out`."""
    WIDTH: tl.constexpr = N if KIND is None or KIND == RELU2 else N // 2
    if KIND == RELU2:
        result = tl.where(result < 0, 0.0, result * result)
    elif KIND is not None:
        HALF: tl.constexpr = result.shape[0] // 2
        if INTERLEAVED:
            gate, up = result.reshape(HALF, 2, result.shape[1]).permute(0, 2, 1).split()
        else:
            gate, up = result.reshape(2, HALF, result.shape[1]).permute(1, 2, 0).split()
        result = gated(gate, up, KIND, ALPHA, LIMIT)
    n = (tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    tl.store(out + m.to(tl.int64) * WIDTH + n, result, mask=is_real & (n < WIDTH))


@triton.jit
def _load_weight_runs(rows: tl.tensor, runs: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[columns, 1] and [runs] -> [columns, runs, SIZE]. Given three axes, Triton 3.6 spreads lanes over the columns."""
    at = (runs[:, None] * SIZE + tl.arange(0, SIZE)).reshape(runs.shape[0] * SIZE)
    return tl.load(rows + tl.max_contiguous(tl.multiple_of(at, SIZE), SIZE)).reshape(rows.shape[0], runs.shape[0], SIZE)


@triton.jit
def _packed_run_sums(
    words: tl.tensor, inputs: tl.tensor, zeros: tl.tensor, BITS: tl.constexpr, IS_MXFP4: tl.constexpr
) -> tl.tensor:
    """[columns, runs, 4] and where each run's inputs start -> [columns, runs], before the scale and the gain."""
    RUNS: tl.constexpr = words.shape[1]
    sums = tl.zeros(words.shape, tl.float32)
    input_sums = tl.zeros((1, RUNS, 4), tl.float32)
    for plane in tl.static_range(16 // BITS):
        even, odd = tl.load(inputs[:, None] + 8 * plane + tl.arange(0, 8)).to(tl.float32).reshape(1, RUNS, 4, 2).split()
        if IS_MXFP4:
            low, high = halves_of(tiny_pairs(words, plane)).to(tl.float16, bitcast=True).to(tl.float32).split()
            sums = tl.fma(high, odd, tl.fma(low, even, sums))
        else:
            sums = add_products(sums, words, even, plane * BITS, BITS)
            sums = add_products(sums, words, odd, 16 + plane * BITS, BITS)
            input_sums += even + odd
    return tl.sum(sums, axis=2) - tl.sum(input_sums, axis=2) * SHRINK * zeros


@triton.jit
def _one_row_experts(
    x: tl.tensor,  # [rows / REPEATS, SLOTS * K]
    ids: tl.tensor,
    shares: tl.tensor,  # [rows, SLOTS]
    weight: tl.tensor,  # [EXPERTS, N, STRIDE]
    scale: tl.tensor,
    zero: tl.tensor,  # [EXPERTS, K / GROUP, N / SCALE_N]
    bias: tl.tensor,  # [EXPERTS, N]
    out: tl.tensor,  # [rows, N], or N / 2 with a gating
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_N: tl.constexpr,
    FP8: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    REPEATS: tl.constexpr,
    SLOTS: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Plain multiply-adds, a run of 16 bytes in each lane. In the first GEMM a row is a token with one expert.

    In the second it is a token, whose experts' weights count as one long row, so their sum needs no launch.
    """
    row = tl.program_id(1)
    if SLOTS == 1:
        expert = tl.load(ids + row)
        if KIND is not None and not is_local(expert, EXPERTS):
            return
    n = _weight_rows(N, COLUMNS, KIND, INTERLEAVED)[:, None]
    inputs = x + row // REPEATS * (SLOTS * K)
    total = tl.zeros((COLUMNS, DEPTH // RUN), tl.float32)
    for start in range(0, SLOTS * K, DEPTH):
        wanted = start + tl.arange(0, DEPTH // RUN) * RUN
        at = wanted if SLOTS * K % DEPTH == 0 else tl.minimum(wanted // RUN, SLOTS * K // RUN - 1) * RUN
        pair = row if SLOTS == 1 else row * SLOTS + at // K
        run = at // RUN % (K // RUN)
        chosen = expert if SLOTS == 1 else tl.load(ids + pair)
        source = tl.where(is_local(chosen, EXPERTS), chosen, 0)
        stored = _load_weight_runs(weight + n * STRIDE, source.to(tl.int64) * (N * K // RUN) + run, STRIDE * RUN // K)
        groups = (source * ((K + GROUP - 1) // GROUP) + run // (GROUP // RUN)) * (N // SCALE_N) + n // SCALE_N
        if BITS:
            zeros = 2 ** (BITS - 1) if zero is None else tl.load(zero + groups)
            sums = _packed_run_sums(stored, inputs + at, zeros, BITS, scale.dtype.element_ty == tl.uint8)
        else:
            sums = tl.sum(widen(stored, tl.float32, FP8) * load_runs(inputs, at, SLOTS * K, RUN), axis=2)
        if scale is not None:
            sums *= as_factors(tl.load(scale + groups))
        if shares is not None:
            sums *= tl.load(shares + pair)
        # The input for another rank's expert was never written.
        total += tl.where(is_local(chosen, EXPERTS) & (at == wanted), sums, 0.0)
    result = tl.sum(total, axis=1, keep_dims=True)
    if BITS:
        result *= MXFP4_GAIN if scale.dtype.element_ty == tl.uint8 else 1 / SHRINK
    if bias is not None:
        for slot in tl.static_range(SLOTS):
            owner = tl.load(ids + row * SLOTS + slot)
            added = tl.load(bias + owner * N + n, mask=is_local(owner, EXPERTS), other=0.0)
            result += added if shares is None else added * tl.load(shares + row * SLOTS + slot)
    _store(result, out, row, True, N, KIND, ALPHA, LIMIT, INTERLEAVED)


@triton.jit
def _float_products(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_N: tl.constexpr,
    FP8: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """As `packed_products`, for 16 bits and FP8. A group covers the whole DEPTH."""
    total = tl.zeros((n.shape[0], m.shape[1]), tl.float32)
    for start in tl.range(0, K, DEPTH, num_stages=STAGES):
        tile = load_rows(weight + n * STRIDE, start, K, DEPTH, x.dtype.element_ty, FP8)
        inputs = load_inputs(x, m, start + tl.arange(0, DEPTH)[:, None], K, DEPTH)
        if GROUP < K:
            total += tl.dot(tile, inputs) * load_groups(scale, N // SCALE_N, n // SCALE_N, start, K, GROUP, DEPTH)
        else:
            total = tl.dot(tile, inputs, total)
    if scale is not None and GROUP >= K:
        total *= tl.load(scale + n // SCALE_N)
    return total


@triton.jit
def _sorted_experts(
    x: tl.tensor,  # [pairs / REPEATS, K]
    order: tl.tensor,
    blocks: tl.tensor,  # as `pairs.Sorted`
    weight: tl.tensor,  # [EXPERTS, N, STRIDE]
    scale: tl.tensor,
    zero: tl.tensor,  # [EXPERTS, K / GROUP, N / SCALE_N]
    bias: tl.tensor,  # [EXPERTS, N]
    out: tl.tensor,  # [pairs, N], or N / 2 with a gating
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_N: tl.constexpr,
    FP8: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    REPEATS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
) -> None:
    block = blocks + 3 * tl.program_id(1)
    expert, place, count = tl.load(block).to(tl.int64), tl.load(block + 1), tl.load(block + 2)
    if count <= 0:
        return
    rows = tl.arange(0, ROWS)[None, :]
    pairs = tl.load(order + place + tl.minimum(rows, count - 1))
    n = _weight_rows(N, COLUMNS, KIND, INTERLEAVED)[:, None]
    weight += expert * (N * STRIDE)
    if scale is not None:
        scale += expert * ((K + GROUP - 1) // GROUP * (N // SCALE_N))
    if zero is not None:
        zero += expert * ((K + GROUP - 1) // GROUP * N)
    m = pairs // REPEATS
    if BITS:
        result = packed_products(
            x, weight, scale, zero, m, n, 0, N, K, BITS, GROUP, DEPTH, SPAN, 1, STAGES, SCALES_SUMS
        )
    else:
        result = _float_products(x, weight, scale, m, n, N, K, STRIDE, GROUP, SCALE_N, FP8, DEPTH, STAGES)
    if bias is not None:
        result += tl.load(bias + expert * N + n)
    _store(result, out, pairs, rows < count, N, KIND, ALPHA, LIMIT, INTERLEAVED)


def _operands(matrices: Matrices, k: int, gating: Gating, tiles: IntGemmTiles) -> dict[str, Any]:
    weight, scale = matrices.weight, matrices.scale
    n, (groups, scale_rows) = weight.shape[1], (1, weight.shape[1]) if scale is None else scale.shape[1:]
    loadable, widening = as_loadable(weight, tiles.native_fp8, tiles.fp8_words, tiles.fp8_fused)
    return matrices._asdict() | tiles.options() | {
        "weight": loadable, "N": n, "K": k, "STRIDE": loadable.shape[2], "FP8": widening,
        "BITS": 0 if weight.is_floating_point() else 32 * weight.shape[2] // k,
        "GROUP": triton.next_power_of_2(k // groups), "SCALE_N": n // scale_rows,
        "KIND": gating.kind, "ALPHA": gating.alpha, "LIMIT": gating.limit, "INTERLEAVED": gating.interleaved,
        "COLUMNS": tiles.columns, "DEPTH": tiles.depth,
    }  # fmt: skip


def _grid(operands: dict[str, Any], rows: int) -> tuple[int, int]:
    return triton.cdiv(operands["N"], operands["COLUMNS"]), rows


def launch_experts(
    x: torch.Tensor,
    shares: torch.Tensor,
    ids: torch.Tensor,
    gate_up: Matrices,
    down: Matrices,
    gating: Gating,
    out: torch.Tensor,
    tiles: ExpertTiles,
) -> None:
    """Every tensor is contiguous."""
    (tokens, top_k), hidden, experts = ids.shape, x.shape[1], len(down.weight)
    width = width_of(gate_up.weight.shape[1], gating.kind)
    first, second = _operands(gate_up, hidden, gating, tiles.gate_up), _operands(down, width, Gating(), tiles.down)
    between = x.new_empty((ids.numel(), width))
    if tiles.down.rows == 1:
        run = {"EXPERTS": experts, "RUN": max(8, 128 // (first["BITS"] or 8 * down.weight.itemsize))}
        _one_row_experts[_grid(first, ids.numel())](x, ids, None, out=between, **first, **run, REPEATS=top_k, SLOTS=1)
        _one_row_experts[_grid(second, tokens)](between, ids, shares, out=out, **second, **run, REPEATS=1, SLOTS=top_k)
        return
    pairs, results = launch_sort(ids, experts, tiles.down.rows), x.new_empty((ids.numel(), hidden))
    steps = (x, first, between, top_k, tiles.gate_up), (between, second, results, 1, tiles.down)
    for inputs, operands, outputs, repeats, tile in steps:
        if not operands["BITS"] and operands["GROUP"] < operands["K"]:
            operands["DEPTH"] = min(tile.depth, operands["GROUP"])
        _sorted_experts[_grid(operands, len(pairs.blocks))](
            inputs,
            *pairs,
            out=outputs,
            **operands,
            REPEATS=repeats,
            ROWS=tile.rows,
            SPAN=span_of(tile, operands["GROUP"]),
            STAGES=tile.stages,
            SCALES_SUMS=tile.scales_sums,
        )
    launch_add_pairs(results, shares, ids, experts, out)

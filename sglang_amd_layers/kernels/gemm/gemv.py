"""x @ weight.T for a few rows, where reading the weight is the whole cost. The weight may be FP8 with scales."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl

from ..attention.configs import GemmTiles
from ..quantization.fp8 import as_loadable, load_rows


@triton.jit
def _finish(
    result: tl.tensor, n: tl.tensor, scale: tl.tensor, scale_stride: tl.tensor, bias: tl.tensor,
    K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr,
) -> tl.tensor:
    """Applies a scale that covers all of K, and the bias."""
    if scale is not None and SCALE_K >= K:
        result *= tl.load(scale + n // SCALE_N * scale_stride)
    if bias is not None:
        result += tl.load(bias + n).to(tl.float32)
    return result


@triton.jit
def load_runs(x: tl.tensor, starts: tl.tensor, K: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """[runs] -> [runs, RUN], each run in one lane. Given 16 values to load at once, Triton would use two lanes."""
    k = starts[:, None] + tl.arange(0, 8)
    values = tl.load(x + k, mask=k < K, other=0.0)
    if RUN == 16:
        rest = tl.load(x + k + 8, mask=k + 8 < K, other=0.0)
        values = tl.join(values, rest).permute(0, 2, 1).reshape(starts.shape[0], RUN)
    return values.to(tl.float32)


@triton.jit
def _one_row_gemm(
    x: tl.tensor,  # [K]
    weight: tl.tensor, weight_stride: tl.tensor,  # [N, K]
    scale: tl.tensor, scale_stride: tl.tensor,  # [N / SCALE_N, K / SCALE_K]
    bias: tl.tensor, out: tl.tensor,  # [N]
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, FP8: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
) -> None:
    """Plain multiply-adds: a matrix unit would work on 15 spare rows, and needs the weight to pass through LDS."""
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.minimum(n, N - 1)
    weights = weight + source[:, None].to(tl.int64) * weight_stride
    total = tl.zeros((COLUMNS, DEPTH // RUN), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH // RUN) * RUN
        tile = load_rows(weights, start, K, DEPTH, tl.float32, FP8).reshape(COLUMNS, DEPTH // RUN, RUN)
        sums = tl.sum(tile * load_runs(x, k, K, RUN), axis=2)
        if SCALE_K < K:
            # Such a scale covers 128 columns, and so all of this program's.
            scales = scale + tl.program_id(0) * COLUMNS // SCALE_N * scale_stride
            sums *= tl.load(scales + tl.minimum(k, K - 1) // SCALE_K)
        total += sums
    result = _finish(tl.sum(total, axis=1), source, scale, scale_stride, bias, K, SCALE_N, SCALE_K)
    tl.store(out + n, result, mask=n < N)


@triton.jit(do_not_specialize=["M"])
def _skinny_gemm(
    x: tl.tensor, x_stride: tl.tensor,  # [M, K]
    weight: tl.tensor, weight_stride: tl.tensor,  # [N, K]
    scale: tl.tensor, scale_stride: tl.tensor,  # [N / SCALE_N, K / SCALE_K]
    bias: tl.tensor,  # [N]
    out: tl.tensor,  # [SPLITS, M, N]
    M: tl.tensor, N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, FP8: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SLICES: tl.constexpr, SPLITS: tl.constexpr,
    STAGES: tl.constexpr, MASK_ROWS: tl.constexpr,
) -> None:
    # The product is formed transposed, so that the weight is the matrix unit's tall operand.
    m = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :]
    n = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    source = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    depth = tl.arange(0, DEPTH)[:, None]
    split = tl.program_id(2) if SPLITS > 1 else 0
    if SLICES == 1:
        slice_start = 0
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
    else:
        # Split-K among the program's own waves: no counter or scratch that a graph replay could find stale.
        slice_start = tl.arange(0, SLICES)[:, None, None] * DEPTH
        total = tl.zeros((SLICES, COLUMNS, ROWS), tl.float32)
    weights = weight + source.to(tl.int64) * weight_stride
    inputs = x + tl.minimum(m, M - 1).to(tl.int64) * x_stride + (slice_start + depth)

    for start in tl.range(split * SLICES * DEPTH, K, SPLITS * SLICES * DEPTH, num_stages=STAGES):
        k = start + slice_start
        tile = load_rows(weights, k, K, DEPTH, x.dtype.element_ty, FP8)
        if K % (SLICES * DEPTH) == 0:
            rows = tl.load(inputs + start, mask=m < M, other=0.0) if MASK_ROWS else tl.load(inputs + start)
        else:
            rows = tl.load(inputs + start, mask=k + depth < K, other=0.0)
        if SCALE_K < K:
            factor = tl.load(scale + source // SCALE_N * scale_stride + tl.minimum(k, K - 1) // SCALE_K)
            total += tl.dot(tile, rows) * factor
        else:
            total = tl.dot(tile, rows, total)

    if SLICES == 1:
        result = total
    else:
        result = tl.sum(total, axis=0)
    result = _finish(result, source, scale, scale_stride, bias, K, SCALE_N, SCALE_K)
    tl.store(out + (split * M + m).to(tl.int64) * N + n, result, mask=(m < M) & (n < N))


@triton.jit
def _add_splits(
    partials: tl.tensor,  # [SPLITS, M, N]
    bias: tl.tensor,  # [N]
    out: tl.tensor,  # [M, N]
    N: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """A second launch, because atomic adds would round differently from run to run."""
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.arange(0, SPLITS)[:, None] * tl.num_programs(1) + tl.program_id(1)
    result = tl.sum(tl.load(partials + rows * N + n, mask=n < N), axis=0)
    if bias is not None:
        result += tl.load(bias + n, mask=n < N).to(tl.float32)
    tl.store(out + tl.program_id(1) * N + n, result, mask=n < N)


@contextmanager
def added_splits(
    bias: torch.Tensor | None, out: torch.Tensor, splits: int
) -> Iterator[tuple[torch.Tensor | None, torch.Tensor]]:
    """Gives the bias and output for a kernel whose programs share K in `splits`, and then completes `out`."""
    if splits == 1:
        yield bias, out
        return
    m, n = out.shape
    partials = out.new_empty((splits, m, n), dtype=torch.float32)
    yield None, partials
    _add_splits[(triton.cdiv(n, 256), m)](partials, bias, out, N=n, SPLITS=splits, COLUMNS=256, num_warps=1)


def launch_skinny_gemm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, tiles: GemmTiles,
    scale: torch.Tensor | None = None, block: tuple[int, int] | None = None,
) -> None:
    """Each scale covers `block` of the weight. A block narrower than K is 128 x 128."""
    (m, k), n = x.shape, len(weight)
    loadable, widening = as_loadable(weight, tiles.native_fp8, tiles.fp8_words, tiles.fp8_fused)
    operands = loadable, loadable.stride(0), scale, 0 if scale is None else scale.stride(0)
    scale_n, scale_k = block or (n, k)
    shared = {"N": n, "K": k, "SCALE_N": scale_n, "SCALE_K": scale_k, "FP8": widening}
    shared |= {"COLUMNS": tiles.columns, "DEPTH": tiles.depth} | tiles.options()
    column_blocks = triton.cdiv(n, tiles.columns)
    if tiles.rows == 1:
        _one_row_gemm[(column_blocks,)](x, *operands, bias, out, **shared, RUN=16 // weight.itemsize)
        return
    with added_splits(bias, out.view(m, n), tiles.splits) as results:
        _skinny_gemm[(column_blocks, triton.cdiv(m, tiles.rows), tiles.splits)](
            x, x.stride(0), *operands, *results, m, **shared, ROWS=tiles.rows, SLICES=tiles.slices,
            SPLITS=tiles.splits, STAGES=tiles.stages, MASK_ROWS=tiles.mask_rows,
        )

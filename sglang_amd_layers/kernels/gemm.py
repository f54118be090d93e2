"""x @ weight.T for a few rows, where reading the weight is the whole cost. The weight may be FP8 with scales."""

import torch
import triton
import triton.language as tl

from .fp8 import as_loadable, widen
from .tiles import GemmTiles


@triton.jit(do_not_specialize=["M"])
def _skinny_gemm(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    scale: tl.tensor, scale_stride: tl.tensor, bias: tl.tensor, out: tl.tensor,
    M: tl.tensor, N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, GAIN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
    MASK_ROWS: tl.constexpr,
) -> None:
    # The product is formed transposed, so that the weight is the matrix unit's tall operand.
    m = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :]
    n = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    source = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    depth = tl.arange(0, DEPTH)
    if SLICES == 1:
        slice_start = 0
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
    else:
        # Split-K among the program's own waves: no counter or scratch that a graph replay could find stale.
        slice_start = tl.arange(0, SLICES)[:, None, None] * DEPTH
        total = tl.zeros((SLICES, COLUMNS, ROWS), tl.float32)
    weights = weight + source.to(tl.int64) * weight_stride + (slice_start + depth[None, :])
    inputs = x + tl.minimum(m, M - 1).to(tl.int64) * x_stride + (slice_start + depth[:, None])

    for start in tl.range(0, K, SLICES * DEPTH, num_stages=STAGES):
        k = start + slice_start
        if K % (SLICES * DEPTH) == 0:
            tile = tl.load(weights + start)
            rows = tl.load(inputs + start, mask=m < M, other=0.0) if MASK_ROWS else tl.load(inputs + start)
        else:
            tile = tl.load(weights + start, mask=k + depth[None, :] < K, other=0.0)
            rows = tl.load(inputs + start, mask=k + depth[:, None] < K, other=0.0)
        tile = widen(tile, rows.dtype, GAIN)
        if SCALE_K < K:
            factor = tl.load(scale + source // SCALE_N * scale_stride + tl.minimum(k, K - 1) // SCALE_K)
            total += tl.dot(tile, rows) * factor
        else:
            total = tl.dot(tile, rows, total)

    if SLICES == 1:
        result = total
    else:
        result = tl.sum(total, axis=0)
    if scale is not None and SCALE_K >= K:
        result *= tl.load(scale + source // SCALE_N * scale_stride)
    if bias is not None:
        result += tl.load(bias + source).to(tl.float32)
    tl.store(out + m.to(tl.int64) * N + n, result, mask=(m < M) & (n < N))


@triton.jit
def _dequantize(
    weight: tl.tensor, weight_stride: tl.tensor, scale: tl.tensor, scale_stride: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, GAIN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    n = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None].to(tl.int64)
    start = tl.program_id(0) * DEPTH
    k = start + tl.arange(0, DEPTH)[None, :]
    mask = (n < N) & (k < K)
    values = widen(tl.load(weight + n * weight_stride + k, mask=mask), tl.float32, GAIN)
    factor = tl.load(scale + n // SCALE_N * scale_stride + start // SCALE_K, mask=n < N)
    tl.store(out + n * K + k, values * factor, mask=mask)


def launch_skinny_gemm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, tiles: GemmTiles,
    scale: torch.Tensor | None = None, block: tuple[int, int] | None = None,
) -> None:
    """Each scale covers `block` of the weight. A block narrower than K is a multiple of `tiles.depth` wide."""
    (m, k), n = x.shape, len(weight)
    loadable, gain = as_loadable(weight, tiles.native_fp8)
    _skinny_gemm[(triton.cdiv(n, tiles.columns), triton.cdiv(m, tiles.rows))](
        x, x.stride(0), loadable, weight.stride(0), scale, 0 if scale is None else scale.stride(0), bias, out,
        m, n, k, *(block or (n, k)), gain,
        tiles.rows, tiles.columns, tiles.depth, tiles.slices, tiles.stages, tiles.mask_rows,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )


def launch_dequantize(
    weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], out: torch.Tensor, native_fp8: str | None
) -> None:
    n, k = weight.shape
    columns, depth = 32, 128
    loadable, gain = as_loadable(weight, native_fp8)
    _dequantize[(triton.cdiv(k, depth), triton.cdiv(n, columns))](
        loadable, weight.stride(0), scale, scale.stride(0), out, n, k, *block, gain, columns, depth
    )

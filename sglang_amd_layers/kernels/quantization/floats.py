"""Weights that are one float each: in the activations' dtype, or in FP8 with scales."""

import torch
import triton
import triton.language as tl

from .fp8 import load_rows, widen
from .loads import load_inputs, slice_starts, table_at

VECTOR_GAIN = 1.0


def dequantize(
    codes: torch.Tensor, scale: torch.Tensor | None, offset: None, bits: int, block: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    if scale is None:
        return codes.to(dtype)
    rows, columns = (
        torch.arange(size, device=codes.device) // side for size, side in zip(codes.shape, block, strict=True)
    )
    return (codes.to(torch.promote_types(dtype, torch.float32)) * scale.T[rows][:, columns]).to(dtype)


@triton.jit
def dot_vector(
    x: tl.tensor, k: tl.tensor, runs: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """For a single row."""
    values = widen(runs, tl.float32, W)
    RUN: tl.constexpr = values.shape[2]
    # Given 16 values to load at once, Triton would spread a run over two lanes.
    inputs = load_inputs(x, k + tl.arange(0, 8), None, W, BLOCK_K)
    if RUN == 16:
        inputs = tl.join(inputs, load_inputs(x, k + 8 + tl.arange(0, 8), None, W, BLOCK_K)).permute(0, 2, 1)
    sums = tl.sum(values * inputs.reshape(runs.shape[1], RUN).to(tl.float32), axis=2)
    if scales is not None:
        sums *= tl.load(scales)
    return sums.reshape(1, runs.shape[0], runs.shape[1])


@triton.jit
def load_tile(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor, start: tl.tensor,
    W: tl.constexpr, BLOCK_K: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:
    """The tile lies within one group."""
    rows = codes + n.to(tl.int64) * W.row_stride
    if scale is None:
        return load_rows(rows, start, W.k, BLOCK_K, dtype, W)
    else:
        values = load_rows(rows, start, W.k, BLOCK_K, tl.float32, W)
        return (values * tl.load(table_at(scale, n, start, W, 1))).to(dtype)


@triton.jit
def dot_tile(
    x: tl.tensor, is_real: tl.tensor, codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor,
    start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> tl.tensor:
    k = slice_starts(start, BLOCK_K, SLICES)
    tile = load_tile(codes, None, None, n, k, W, BLOCK_K // SLICES, x.dtype.element_ty)
    inputs = load_inputs(x, k + tl.arange(0, BLOCK_K // SLICES)[:, None], is_real, W, BLOCK_K)
    return tl.dot(tile, inputs) * tl.load(table_at(scale, n, k, W, BLOCK_K))

"""x @ weight.T on the matrix unit, for up to a few hundred rows. The weight is decoded as it is read."""

from math import ceil
from typing import Any

import torch
import triton
import triton.language as tl

from ..quantization.loads import load_inputs, slice_starts, table_at
from ..quantization.weight import Weight
from .configs import GemmConfig
from .epilogue import UNGATED, Gating, as_constant, finish, weight_rows
from .gemv import launch_gemv

_ADDED_AT_ONCE = 256


@triton.jit
def matmul(
    x: tl.tensor, is_real: tl.tensor,  # [1, BLOCK_M]: where each row starts, and a mask of them or None
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, n: tl.tensor, split: tl.tensor,
    W: tl.constexpr, LOAD_TILE: tl.constexpr, DOT_TILE: tl.constexpr,
    BLOCK_K: tl.constexpr, SLICES: tl.constexpr, SPLIT_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M]: transposed, so that the weight is the matrix unit's tall operand."""
    # Slices are split-K among the program's own waves: no counter or scratch that a graph replay could find stale.
    acc = tl.zeros((n.shape[0], x.shape[1]) if SLICES == 1 else (SLICES, n.shape[0], x.shape[1]), tl.float32)
    # Each split has one stretch of a row. Taking turns along it cost an H100 up to 12%.
    STRETCH: tl.constexpr = (W.k + SPLIT_K * BLOCK_K - 1) // (SPLIT_K * BLOCK_K) * BLOCK_K
    first = split * STRETCH
    length = STRETCH if W.k == SPLIT_K * STRETCH else tl.minimum(first + STRETCH, W.k) - first
    for along in tl.range(0, W.k if SPLIT_K == 1 else length, BLOCK_K, num_stages=STAGES):
        start = first + along
        if DOT_TILE is not None:
            acc += DOT_TILE(x, is_real, codes, scale, offset, n, start, W, BLOCK_K, SLICES)
        else:
            k = slice_starts(start, BLOCK_K, SLICES)
            tile = LOAD_TILE(
                codes, None if W.scales_last else scale, offset, n, k, W, BLOCK_K // SLICES, x.dtype.element_ty
            )
            inputs = load_inputs(x, k + tl.arange(0, BLOCK_K // SLICES)[:, None], is_real, W, BLOCK_K)
            acc = tl.dot(tile, inputs, acc)
    sums = acc if SLICES == 1 else tl.sum(acc, axis=0)
    return sums * tl.load(table_at(scale, n, 0, W, 1)) if W.scales_last else sums


def matmul_arguments(weight: Weight, config: GemmConfig) -> dict[str, Any]:
    """For a kernel that calls `matmul`. Where the sums are scaled, no slice may cross the end of a group."""
    format, block_k, slices = weight.format, config.block_k, config.slices
    is_grouped = 0 < format.group < weight.k
    scales_sums = slices > 1 if format.is_packed else is_grouped
    if scales_sums and format.block_type:
        slices = block_k // format.span
    elif scales_sums and is_grouped and block_k // slices > format.group:
        block_k, slices = (block_k, block_k // format.group) if slices > 1 else (format.group, 1)
    return weight.operands(config) | config.options() | {
        "LOAD_TILE": format.decoder.load_tile, "DOT_TILE": format.decoder.dot_tile if scales_sums else None,
        "BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": block_k, "SLICES": slices,
        "STAGES": config.stages, "MASK_ROWS": config.mask_rows,
    }


@triton.jit(do_not_specialize=["M"])
def _gemm(
    x: tl.tensor, x_stride: tl.tensor,  # [M, K]. With no stride it is dense, which saves packed codes up to 5%.
    bias: tl.tensor,  # [N]
    out: tl.tensor, out_stride: tl.tensor,  # [SPLIT_K * M, N]
    M: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,  # as in a `Weight`
    W: tl.constexpr, LOAD_TILE: tl.constexpr, DOT_TILE: tl.constexpr, GATING: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, SPLIT_K: tl.constexpr,
    STAGES: tl.constexpr, MASK_ROWS: tl.constexpr,
) -> None:
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    n = weight_rows(W.n, BLOCK_N, GATING)
    split = tl.program_id(2) if SPLIT_K > 1 else 0
    rows = x + tl.minimum(m, M - 1).to(tl.int64) * (W.k if x_stride is None else x_stride)
    sums = matmul(
        rows, m < M if MASK_ROWS else None, codes, scale, offset, n, split,
        W, LOAD_TILE, DOT_TILE, BLOCK_K, SLICES, SPLIT_K, STAGES,
    )
    finish(sums, bias, n, out + (split * M + m).to(tl.int64) * out_stride, m < M, W.n, GATING)


@triton.jit
def _add_splits(
    partials: tl.tensor,  # [SPLIT_K, M, N]
    bias: tl.tensor,  # [N]
    out: tl.tensor, out_stride: tl.tensor,  # [M, N], or N / 2 with a gate
    N: tl.constexpr, GATING: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """A second launch, because atomic adds would round differently from run to run."""
    n = weight_rows(N, BLOCK_N, GATING)
    rows = tl.arange(0, SPLIT_K)[:, None] * tl.num_programs(1) + tl.program_id(1)
    sums = tl.sum(tl.load(partials + rows * N + n.T), axis=0)
    finish(sums[:, None], bias, n, out + tl.program_id(1) * out_stride, True, N, GATING)


def launch_gemm(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, out: torch.Tensor, config: GemmConfig,
    gating: Gating = UNGATED,
) -> None:
    """`x` is [M, K], and dense for packed codes. `out` may be some of the columns of a wider tensor."""
    if not config.uses_matrix_unit:
        return launch_gemv(x, weight, bias, out, config, gating)
    m, n, is_split = len(out), weight.n, config.split_k > 1
    sums = out.new_empty((config.split_k * m, n), dtype=torch.float32) if is_split else out
    _gemm[(ceil(n / config.block_n), ceil(m / config.block_m), config.split_k)](
        x, None if weight.format.is_packed else x.stride(0), None if is_split else bias, sums, sums.stride(0), m,
        **matmul_arguments(weight, config), GATING=as_constant(UNGATED if is_split else gating), SPLIT_K=config.split_k,
    )
    if is_split:
        _add_splits[(ceil(n / _ADDED_AT_ONCE), m)](
            sums, bias, out, out.stride(0), N=n, GATING=as_constant(gating), SPLIT_K=config.split_k,
            BLOCK_N=_ADDED_AT_ONCE, num_warps=1,
        )

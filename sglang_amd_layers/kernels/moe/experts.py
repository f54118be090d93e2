"""A layer's routed experts, in any format of weight: two launches for a few tokens, and four for more.

The two kernels only find each token's experts, around the decoding and the epilogue of the dense GEMV and GEMM. Each
serves both of an expert's projections. With a gating it is the first.
"""

from math import ceil

import torch
import triton
import triton.language as tl

from ..gemm.configs import GemmConfig
from ..gemm.epilogue import UNGATED, Gating, as_constant, finish, weight_rows
from ..gemm.gemm import matmul, matmul_arguments
from ..quantization.loads import load_runs
from ..quantization.weight import Weight
from .heuristics import ExpertsConfig
from .pairs import Sorted, is_local, launch_add_pairs, launch_sort


@triton.jit
def _experts_gemv(
    x: tl.tensor,  # [rows / REPEATS, SLOTS * K]
    topk_ids: tl.tensor, topk_weights: tl.tensor,  # [rows, SLOTS]
    bias: tl.tensor,  # [EXPERTS, N]
    out: tl.tensor,  # [rows, N], or N / 2 with a gate
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,  # as in a `Weight` of EXPERTS
    W: tl.constexpr, DOT_VECTOR: tl.constexpr, GATING: tl.constexpr, EXPERTS: tl.constexpr, REPEATS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    """For the first projection, a row is a token with one expert.

    For the second it is a token, whose experts' weights count as one long row, so their sum needs no launch.
    """
    K: tl.constexpr = W.k
    RUN: tl.constexpr = max(8, W.run)
    SIZE: tl.constexpr = W.row_stride * RUN // K
    row = tl.program_id(1)
    if SLOTS == 1:
        expert = tl.load(topk_ids + row)
        if GATING.kind != "" and not is_local(expert, EXPERTS):
            return
    n = weight_rows(W.n, BLOCK_N, GATING)
    inputs = x + row // REPEATS * (SLOTS * K)
    acc = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32)
    for start in range(0, SLOTS * K, BLOCK_K):
        wanted = start + tl.arange(0, BLOCK_K // RUN) * RUN
        k = wanted if SLOTS * K % BLOCK_K == 0 else tl.minimum(wanted // RUN, SLOTS * K // RUN - 1) * RUN
        pair = row if SLOTS == 1 else row * SLOTS + k // K
        run = k // RUN % (K // RUN)
        chosen = expert if SLOTS == 1 else tl.load(topk_ids + pair)
        source = tl.where(is_local(chosen, EXPERTS), chosen, 0)
        if W.planes is not None:
            sums = DOT_VECTOR(inputs, k[:, None], (codes, scale, n, source), run, W, RUN).reshape(acc.shape)
        else:
            first_run = source.to(tl.int64) * (W.n * K // RUN)
            runs = load_runs(codes + n * W.row_stride, (first_run + run) * SIZE, SIZE)
            group = source * ((K + W.group - 1) // W.group) + run // (W.group // RUN)
            index = group * (W.n // W.scale_rows) + n // W.scale_rows
            sums = DOT_VECTOR(
                inputs, k[:, None], runs, None if scale is None else scale + index,
                None if offset is None else offset + index, W, RUN,
            ).reshape(acc.shape)
        if topk_weights is not None:
            sums *= tl.load(topk_weights + pair)
        # The input for another rank's expert was never written.
        acc += tl.where(is_local(chosen, EXPERTS) & (k == wanted), sums, 0.0)
    sums = tl.sum(acc, axis=1, keep_dims=True) * W.vector_gain
    if bias is not None:
        for slot in tl.static_range(SLOTS):
            owner = tl.load(topk_ids + row * SLOTS + slot)
            added = tl.load(bias + owner * W.n + n, mask=is_local(owner, EXPERTS), other=0.0)
            sums += added if topk_weights is None else added * tl.load(topk_weights + row * SLOTS + slot)
    finish(sums, None, None, out + row.to(tl.int64) * (W.n // (1 + GATING.has_gate)), True, W.n, GATING)


@triton.jit
def _experts_gemm(
    x: tl.tensor,  # [pairs / REPEATS, K]
    order: tl.tensor, blocks: tl.tensor,  # as in `pairs.Sorted`
    bias: tl.tensor,  # [experts, N]
    out: tl.tensor,  # [pairs, N], or N / 2 with a gate
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,  # as in a `Weight` of experts
    W: tl.constexpr, LOAD_TILE: tl.constexpr, DOT_TILE: tl.constexpr, GATING: tl.constexpr, REPEATS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
    MASK_ROWS: tl.constexpr,
) -> None:
    ENTRIES: tl.constexpr = (W.k + W.group - 1) // W.group if W.planes is None else W.planes.entries
    TABLE_SIZE: tl.constexpr = ENTRIES * (W.n // W.scale_rows)
    block = blocks + 3 * tl.program_id(1)
    expert, place, count = tl.load(block).to(tl.int64), tl.load(block + 1), tl.load(block + 2)
    if count <= 0:
        return
    rows = tl.arange(0, BLOCK_M)[None, :]
    pairs = tl.load(order + place + tl.minimum(rows, count - 1))
    n = weight_rows(W.n, BLOCK_N, GATING)
    codes += expert * (W.n * W.row_stride)
    if scale is not None:
        scale += expert * TABLE_SIZE
    if offset is not None:
        offset += expert * TABLE_SIZE
    sums = matmul(
        x + (pairs // REPEATS).to(tl.int64) * W.k, rows < count if MASK_ROWS else None, codes, scale, offset, n, 0,
        W, LOAD_TILE, DOT_TILE, BLOCK_K, SLICES, 1, STAGES,
    )
    out += pairs.to(tl.int64) * (W.n // (1 + GATING.has_gate))
    finish(sums, bias, expert * W.n + n, out, rows < count, W.n, GATING)


def _launch_gemv(
    x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor | None, weight: Weight,
    bias: torch.Tensor | None, gating: Gating, out: torch.Tensor, config: GemmConfig,
) -> None:
    slots = topk_ids.numel() // len(out)
    _experts_gemv[(ceil(weight.n / config.block_n), len(out))](
        x, topk_ids, topk_weights, bias, out, **weight.operands(config), DOT_VECTOR=weight.format.decoder.dot_vector,
        GATING=as_constant(gating), EXPERTS=len(weight.codes), REPEATS=len(out) * slots // len(x), SLOTS=slots,
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, **config.options(),
    )


def _launch_gemm(
    x: torch.Tensor, pairs: Sorted, weight: Weight, bias: torch.Tensor | None, gating: Gating, out: torch.Tensor,
    config: GemmConfig,
) -> None:
    _experts_gemm[(ceil(weight.n / config.block_n), len(pairs.blocks))](
        x, *pairs, bias, out, **matmul_arguments(weight, config), GATING=as_constant(gating), REPEATS=len(out) // len(x)
    )


def launch_experts(
    x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, out: torch.Tensor, config: ExpertsConfig,
    gate_up: Weight, down: Weight, gate_up_bias: torch.Tensor | None, down_bias: torch.Tensor | None, gating: Gating,
) -> None:
    """Every tensor is contiguous."""
    between, experts = x.new_empty((topk_ids.numel(), down.k)), len(down.codes)
    if not config.down.uses_matrix_unit:
        _launch_gemv(x, topk_ids, None, gate_up, gate_up_bias, gating, between, config.gate_up)
        _launch_gemv(between, topk_ids, topk_weights, down, down_bias, UNGATED, out, config.down)
        return
    pairs, results = launch_sort(topk_ids, experts, config.down.block_m), x.new_empty((topk_ids.numel(), down.n))
    _launch_gemm(x, pairs, gate_up, gate_up_bias, gating, between, config.gate_up)
    _launch_gemm(between, pairs, down, down_bias, UNGATED, results, config.down)
    launch_add_pairs(results, topk_weights, topk_ids, experts, out)

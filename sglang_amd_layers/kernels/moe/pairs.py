"""Groups the pairs of a token and a chosen expert by expert, and adds up each token's results. No atomics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_PAIRS_AT_ONCE = 1024
_BLOCKS_AT_ONCE = 128


class Sorted(NamedTuple):
    order: torch.Tensor
    """[pairs]: their flat indices, expert by expert."""
    blocks: torch.Tensor
    """[blocks, 3]: an expert, where in `order` the block starts, and how many pairs that expert has from there on."""


@triton.jit
def is_local(topk_ids: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return (topk_ids >= 0) & (topk_ids < EXPERTS)


@triton.jit(do_not_specialize=["PAIRS", "BLOCK_M", "BLOCKS"])
def _sort_pairs(
    topk_ids: tl.tensor,
    order: tl.tensor,  # [PAIRS]
    blocks: tl.tensor,  # [BLOCKS, 3]
    PAIRS: tl.tensor,
    BLOCK_M: tl.tensor,
    BLOCKS: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCKS_AT_ONCE: tl.constexpr,
) -> None:
    """One program for each expert. It needs no other's result, because it counts the pairs before its own itself."""
    expert, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, PAIRS, CHUNK):
        chosen = tl.load(topk_ids + start + lanes, mask=start + lanes < PAIRS, other=-1)
        earlier += is_local(chosen, expert).to(tl.int32)
    begin = tl.sum(earlier)
    end = begin
    for start in range(0, PAIRS, CHUNK):
        mine = (tl.load(topk_ids + start + lanes, mask=start + lanes < PAIRS, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine) - 1, start + lanes, mask=mine > 0)
        end += tl.sum(mine)
    # Each expert before this one has at most one block that is not full, so no two experts' blocks meet.
    first = begin // BLOCK_M + expert
    stop = tl.where(expert + 1 < tl.num_programs(0), end // BLOCK_M + expert + 1, BLOCKS)
    for start in range(first, stop, BLOCKS_AT_ONCE):
        block = start + tl.arange(0, BLOCKS_AT_ONCE)
        place = begin + (block - first) * BLOCK_M
        tl.store(blocks + 3 * block, expert, mask=block < stop)
        tl.store(blocks + 3 * block + 1, place, mask=block < stop)
        tl.store(blocks + 3 * block + 2, end - place, mask=block < stop)


def launch_sort(topk_ids: torch.Tensor, experts: int, rows: int) -> Sorted:
    """Into blocks of up to `rows`. Their number is a bound, so it does not depend on the choices."""
    pairs, blocks = topk_ids.numel(), topk_ids.numel() // rows + experts
    result = Sorted(topk_ids.new_empty(pairs), topk_ids.new_empty(blocks, 3))
    _sort_pairs[(experts,)](topk_ids, *result, pairs, rows, blocks, _PAIRS_AT_ONCE, _BLOCKS_AT_ONCE)
    return result


@triton.jit
def _add_pairs(
    results: tl.tensor,  # [tokens, TOP_K, N]
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,  # [tokens, TOP_K]
    out: tl.tensor,  # [tokens, N]
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        result = tl.load(results + pair * N + n, mask=n < N).to(tl.float32)
        # Nothing has written the result of another rank's expert.
        acc += tl.where(is_local(tl.load(topk_ids + pair), EXPERTS), result * tl.load(topk_weights + pair), 0.0)
    tl.store(out + token * N + n, acc, mask=n < N)


def launch_add_pairs(
    results: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, experts: int, out: torch.Tensor
) -> None:
    (tokens, n), columns = out.shape, 1024
    _add_pairs[(tokens, triton.cdiv(n, columns))](
        results, topk_weights, topk_ids, out, experts, topk_ids.shape[1], n, BLOCK_N=columns, num_warps=2
    )

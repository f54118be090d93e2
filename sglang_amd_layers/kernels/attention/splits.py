"""Shares a few new tokens' long prefixes out among programs, which a block of rows each would leave mostly idle.

A work item is one block of a request's rows over one KV split of its prefix. Splits are about equally long across the
batch, and are computed on the device from the real lengths, so a captured graph suits any lengths.
"""

import triton
import triton.language as tl

from .merge import merged

# A program looks at every request at once. A larger batch fills the GPU without splits.
MOST_REQUESTS = tl.constexpr(64)


@triton.jit
def _lengths(indptr: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """Each request's end and length. Past the batch, the lengths are 0."""
    requests = tl.arange(0, MOST_REQUESTS)
    ends = tl.load(indptr + tl.minimum(requests + 1, batch)).to(tl.int32)
    return ends, ends - tl.load(indptr + tl.minimum(requests, batch)).to(tl.int32)


@triton.jit
def plan_splits(
    qo_indptr: tl.tensor,
    kv_indptr: tl.tensor,
    batch: tl.tensor,
    budget: tl.tensor,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_KV: tl.constexpr,
) -> tl.tuple:
    """For each request: the end of its tokens, the end of its items, and the splits of each of its blocks.

    There are no more items than `budget` and one for each block.
    """
    token_ends, new = _lengths(qo_indptr, batch)
    _, prefix = _lengths(kv_indptr, batch)
    if WINDOW:
        prefix = tl.minimum(prefix, WINDOW)
    blocks, tiles = tl.cdiv(new * GROUP, BLOCK_M), tl.cdiv(prefix, BLOCK_KV)
    # A partial result takes as many bytes as BLOCK_M keys and values do, and is written and then read.
    size = tl.maximum(tl.cdiv(tl.sum(blocks * tiles), budget), (2 * BLOCK_M + BLOCK_KV - 1) // BLOCK_KV)
    splits = tl.maximum(tiles // size, 1)
    return token_ends, tl.cumsum(blocks * splits), splits


@triton.jit
def items_of(request: tl.tensor, item_ends: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """The request's first item, and the splits of each of its blocks."""
    requests = tl.arange(0, MOST_REQUESTS)
    return tl.sum(tl.where(requests == request - 1, item_ends, 0)), tl.sum(tl.where(requests == request, splits, 0))


@triton.jit(do_not_specialize=["batch", "budget"], do_not_specialize_on_alignment=["qo_indptr", "kv_indptr"])
def _merge_splits(
    partials: tl.tensor,
    partial_lse: tl.tensor,  # [items, KV_HEADS, BLOCK_M, HEAD], and the same without HEAD
    qo_indptr: tl.tensor,
    kv_indptr: tl.tensor,  # [batch + 1]
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP, HEAD]
    batch: tl.tensor,
    budget: tl.tensor,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """One wave for a part of one token's head, so that no reduction waits at a barrier."""
    token, head = tl.program_id(0), tl.program_id(1)
    token_ends, item_ends, all_splits = plan_splits(
        qo_indptr, kv_indptr, batch, budget, WINDOW, GROUP, BLOCK_M, BLOCK_KV
    )
    request = tl.sum((token_ends <= token).to(tl.int32))
    first_item, splits = items_of(request, item_ends, all_splits)
    # A token that pads a graph is past every request, and so has none.
    if splits > 1:
        row = (token - tl.load(qo_indptr + request).to(tl.int32)) * GROUP + head % GROUP
        first = ((first_item + row // BLOCK_M * splits) * KV_HEADS + head // GROUP) * BLOCK_M + row % BLOCK_M
        columns = tl.program_id(2) * BLOCK_DV + tl.arange(0, BLOCK_DV)
        result = merged(partials, partial_lse, first, splits, columns, KV_HEADS * BLOCK_M, HEAD, BLOCK_SPLITS)
        tl.store(out + (token * KV_HEADS * GROUP + head) * HEAD + columns, result, mask=columns < HEAD)

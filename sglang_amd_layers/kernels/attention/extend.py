"""Attention of new tokens over a paged prefix and over themselves.

A program's rows are (token, query head) pairs of one KV head, so each KV tile is read once for the whole GQA group,
and for all of a draft's tokens. Where the new tokens are few, `splits` shares their prefixes out among the programs.
"""

import torch
import triton
import triton.language as tl

from ..quantization.fp8 import as_loadable
from .configs import ExtendConfig, SplitExtendConfig
from .heads import cut_head, load_parts, values_are_in_keys
from .softmax import Scoring, as_slots, attend, normalise, scaled, start_softmax, store_rows
from .splits import MOST_REQUESTS, _merge_splits, items_of, plan_splits

SEARCH_WIDTH = tl.constexpr(256)
# A token's ancestors are the bits of one word. Loading a tile of the mask instead would spill on RDNA3 and CDNA.
MOST_TREE_TOKENS = 32


@triton.jit
def _find_block(
    qo_indptr: tl.tensor, batch: tl.tensor, block: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """Its request, and its first row in that."""
    # Request r's blocks start at qo_indptr[r] * GROUP // BLOCK_M + r, which leaves room for all of them.
    request = -1
    for base in tl.range(0, batch, SEARCH_WIDTH, num_stages=1):
        requests = base + tl.arange(0, SEARCH_WIDTH)
        starts = tl.load(qo_indptr + requests, mask=requests < batch).to(tl.int32) * GROUP // BLOCK_M + requests
        request += tl.sum(((requests < batch) & (starts <= block)).to(tl.int32))
    request = tl.maximum(request, 0)
    return request, (block - tl.load(qo_indptr + request).to(tl.int32) * GROUP // BLOCK_M - request) * BLOCK_M


@triton.jit
def _lineage(tree_rows: tl.tensor, new: tl.tensor) -> tl.tuple:
    """For each row's token: a bit for itself and for each of its ancestors, and how many ancestors it has."""
    bits, depths = tl.zeros(tree_rows.shape, tl.int32), tl.full(tree_rows.shape, -1, tl.int32)
    for column in tl.range(0, new, num_stages=1):
        is_set = (tl.load(tree_rows + column) != 0).to(tl.int32)
        bits |= is_set << column
        depths += is_set
    return bits, depths


@triton.jit(
    do_not_specialize=["batch", "budget"],
    do_not_specialize_on_alignment=["qo_indptr", "kv_indptr", "indices", "tree", "tree_indptr"],
)
def _extend(
    q: tl.tensor, q_strides: tl.tuple,  # [tokens, KV_HEADS * GROUP, d]
    k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,  # [tokens, KV_HEADS, d or d_v]
    k_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache: tl.tensor, v_cache_strides: tl.tuple,  # [slots, ...]
    qo_indptr: tl.tensor, kv_indptr: tl.tensor, indices: tl.tensor,  # [batch + 1], and the prefixes' slots
    sinks: tl.tensor,  # [KV_HEADS * GROUP]
    tree: tl.tensor, tree_indptr: tl.tensor,  # as in `Tree`, or None
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP, d_v]
    partials: tl.tensor, partial_lse: tl.tensor,  # [items, KV_HEADS, BLOCK_M, d_v], and without d_v; None for no splits
    batch: tl.tensor, budget: tl.tensor, scale: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor,
    WINDOW: tl.constexpr, CAP: tl.constexpr,
    CAUSAL: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, FP8: tl.constexpr,
    IN_KEYS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_KV: tl.constexpr, INDEX_STEP: tl.constexpr,
    ROUND_BY_ADDING: tl.constexpr, SCALAR_MASK: tl.constexpr,
) -> None:
    first_column = tl.program_id(0) % HEAD.slices * (HEAD.parts * HEAD.block_dv)
    kv_head = (tl.program_id(0) // HEAD.slices % KV_HEADS).to(tl.int64)
    if partials is None:
        # Last block first: it has the most keys, so the short ones fill the tail.
        block = (tl.num_programs(0) - 1 - tl.program_id(0)) // (KV_HEADS * HEAD.slices)
        request, first_row = _find_block(qo_indptr, batch, block, GROUP, BLOCK_M)
        split, splits = 0, 1
    else:
        item = tl.program_id(0) // (KV_HEADS * HEAD.slices)
        _, item_ends, all_splits = plan_splits(qo_indptr, kv_indptr, batch, budget, WINDOW, GROUP, BLOCK_M, BLOCK_KV)
        request = tl.minimum(tl.sum((item_ends <= item).to(tl.int32)), batch - 1)
        first_item, splits = items_of(request, item_ends, all_splits)
        first_row, split = (item - first_item) // splits * BLOCK_M, (item - first_item) % splits
    token_begin = tl.load(qo_indptr + request).to(tl.int32)
    new = tl.load(qo_indptr + request + 1).to(tl.int32) - token_begin
    if (first_row < 0) | (first_row >= new * GROUP):
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    tokens = tl.minimum(rows // GROUP, new - 1)
    heads = kv_head * GROUP + rows % GROUP
    first_token = first_row // GROUP
    end_token = tl.minimum((first_row + BLOCK_M - 1) // GROUP + 1, new)
    q_starts = q + (token_begin + tokens).to(tl.int64) * q_strides[0] + heads * q_strides[1]
    query = load_parts(q_starts, q.dtype.element_ty, HEAD)
    # The last split also takes the sink and the new tokens.
    is_last = split == splits - 1
    row_max, row_sum, acc = start_softmax(sinks, heads, (tokens < new) & is_last, HEAD)
    depths = tokens
    if not CAUSAL:
        # Every token sees what the last one does.
        first_token, end_token = new - 1, new
    if tree is not None:
        tree_begin = tl.load(tree_indptr + request)
        tree_width = (tl.load(tree_indptr + request + 1) - tree_begin).to(tl.int32) // new
        lineage, depths = _lineage(tree + (tree_begin + tree_width - new) + tokens * tree_width, new)
        first_token = 0

    prefix_end = tl.load(kv_indptr + request + 1).to(tl.int32)
    prefix_begin = tl.load(kv_indptr + request).to(tl.int32)
    if WINDOW:
        prefix_begin = tl.maximum(prefix_begin, prefix_end + first_token - WINDOW + 1)
    split_end = prefix_end
    if partials is not None:
        size = tl.cdiv(tl.maximum(prefix_end - prefix_begin, 0), splits * BLOCK_KV) * BLOCK_KV
        prefix_begin += split * size
        split_end = tl.minimum(prefix_begin + size, prefix_end)
        first_token, end_token = tl.where(is_last, first_token, 0), tl.where(is_last, end_token, 0)
    k_cache += kv_head * k_cache_strides[1]
    v_cache += kv_head * v_cache_strides[1]
    for start in range(prefix_begin, split_end, BLOCK_KV):
        positions = start + tl.arange(0, BLOCK_KV)
        slots = tl.load(indices + tl.minimum(positions, prefix_end - 1) * INDEX_STEP).to(tl.int64)
        if WINDOW:
            # One comparison per score, not two: on CDNA each one's result takes a pair of scalar registers.
            distances = tl.where(positions < prefix_end, prefix_end - positions, WINDOW)
            visible = distances[None, :] < WINDOW - depths[:, None]
        elif SCALAR_MASK:
            visible = (tl.arange(0, BLOCK_KV) < prefix_end - start)[None, :]
        else:
            visible = (positions < prefix_end)[None, :]
        row_max, row_sum, acc = attend(
            row_max, row_sum, acc, query, q_starts, k_cache + slots * k_cache_strides[0],
            v_cache + slots * v_cache_strides[0], first_column, visible, scale * k_scale, CAP, HEAD, FP8, IN_KEYS,
            ROUND_BY_ADDING,
        )
    # The cache holds V divided by v_scale, while the new tokens come unscaled.
    acc = scaled(acc, v_scale)

    k += token_begin.to(tl.int64) * k_strides[0] + kv_head * k_strides[1]
    v += token_begin.to(tl.int64) * v_strides[0] + kv_head * v_strides[1]
    if WINDOW:
        masked_from = tl.maximum(first_token - WINDOW + 1, 0)
    elif HEAD.parts > 1 or partials is not None or tree is not None:
        # Beside so wide a head or so few tokens a mask costs next to nothing, and a third loop would cost registers.
        masked_from = 0
    else:
        masked_from = first_token // BLOCK_KV * BLOCK_KV
        for start in range(0, masked_from, BLOCK_KV):
            at = (start + tl.arange(0, BLOCK_KV)).to(tl.int64)
            row_max, row_sum, acc = attend(
                row_max, row_sum, acc, query, q_starts, k + at * k_strides[0], v + at * v_strides[0],
                first_column, None, scale, CAP, HEAD, None, False, ROUND_BY_ADDING,
            )
    for start in range(masked_from, end_token, BLOCK_KV):
        positions = start + tl.arange(0, BLOCK_KV)
        at = tl.minimum(positions, end_token - 1).to(tl.int64)
        if tree is not None:
            visible = (lineage[:, None] & tl.where(positions < new, 1 << positions, 0)[None, :]) != 0
        elif WINDOW:
            visible = (tokens[:, None] - positions[None, :]).to(tl.uint32) < WINDOW
        elif CAUSAL:
            visible = positions[None, :] <= tokens[:, None]
        else:
            visible = (positions < new)[None, :]
        row_max, row_sum, acc = attend(
            row_max, row_sum, acc, query, q_starts, k + at * k_strides[0], v + at * v_strides[0],
            first_column, visible, scale, CAP, HEAD, None, False, ROUND_BY_ADDING,
        )

    if splits == 1:
        out += (token_begin.to(tl.int64) * KV_HEADS + kv_head) * (GROUP * HEAD.v_size)
        offsets = (rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP * HEAD.v_size) + rows % GROUP * HEAD.v_size
        store_rows(out + offsets, rows < new * GROUP, first_column, normalise(row_sum, acc), HEAD)
    elif partials is not None:
        pieces = tl.program_id(0) // HEAD.slices * BLOCK_M + tl.arange(0, BLOCK_M)
        store_rows(partials + pieces * HEAD.v_size, rows < new * GROUP, first_column, normalise(row_sum, acc), HEAD)
        tl.store(partial_lse + pieces, row_max + tl.log2(row_sum))


def launch_extend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor,
    qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, indices: torch.Tensor,
    scoring: Scoring, out: torch.Tensor, config: ExtendConfig,
) -> None:
    tokens, q_heads, key = q.shape
    kv_heads = k.shape[1]
    group = q_heads // kv_heads
    batch = len(qo_indptr) - 1
    head = cut_head(key, v.shape[2], config)
    keys, widening = as_loadable(k_cache, config.native_fp8, config.fp8_words, config.fp8_fused)
    values, _ = as_loadable(v_cache, config.native_fp8, config.fp8_words, config.fp8_fused)
    slots, step = as_slots(indices, config.low_words)
    items, budget, partials, partial_lse = tokens * group // config.block_m + batch, 0, None, None
    if isinstance(config, SplitExtendConfig) and batch <= MOST_REQUESTS.value and len(indices) >= config.least_keys:
        budget = max(1, config.programs // (kv_heads * head.slices))
        items += budget
        partials = q.new_empty((items, kv_heads, config.block_m, head.v_size), dtype=torch.float32)
        partial_lse = q.new_empty((items, kv_heads, config.block_m), dtype=torch.float32)
    _extend[(items * kv_heads * head.slices,)](
        q, q.stride()[:2], k, k.stride()[:2], v, v.stride()[:2], keys, keys.stride()[:2], values, values.stride()[:2],
        qo_indptr, kv_indptr, slots, scoring.sinks, *(scoring.tree or (None, None)), out, partials, partial_lse,
        batch, budget, scoring.scale, scoring.k_scale, scoring.v_scale, scoring.window, scoring.logit_cap,
        CAUSAL=scoring.causal, KV_HEADS=kv_heads, GROUP=group, HEAD=head.as_constant(), FP8=widening,
        IN_KEYS=values_are_in_keys(k_cache, v_cache, head), BLOCK_M=config.block_m, BLOCK_KV=config.block_kv,
        INDEX_STEP=step, ROUND_BY_ADDING=config.round_by_adding, SCALAR_MASK=config.scalar_mask, **config.options(),
    )
    if isinstance(config, SplitExtendConfig) and budget:
        columns = min(triton.next_power_of_2(head.parts * head.block_dv), config.merge.block_dv)
        _merge_splits[(tokens, q_heads, triton.cdiv(head.v_size, columns))](
            partials, partial_lse, qo_indptr, kv_indptr, out, batch, budget, scoring.window, kv_heads, group,
            head.v_size, config.block_m, config.block_kv, columns, config.merge.block_splits, num_warps=1,
        )

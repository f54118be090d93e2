"""Split-KV paged decode attention under a fixed grid.

The batch's keys are laid end to end, and each program takes an equal part of that line: a KV split, computed on the
device from the real lengths. So one long request among short ones fills the GPU, and a captured graph suits any
lengths. A request that falls within one split is written out at once. The others leave a partial result and its
log-sum-exp for each split, which a second kernel merges.
"""

import torch
import triton
import triton.language as tl

from ..quantization.fp8 import as_loadable
from .configs import DecodeConfig
from .heads import cut_head, load_parts, values_are_in_keys
from .merge import merged
from .softmax import Scoring, as_slots, attend, normalise, scaled, start_softmax, store_rows


@triton.jit
def _split_size(indptr: tl.tensor, batch: tl.tensor, kv_splits: tl.tensor, BLOCK_KV: tl.constexpr) -> tl.tensor:
    # Request r starts at indptr[r] + r * BLOCK_KV on the line: the extra tile stands for the cost of taking it up.
    line = tl.load(indptr + batch).to(tl.int32) + batch * BLOCK_KV
    return tl.cdiv(line, kv_splits * BLOCK_KV) * BLOCK_KV


@triton.jit
def _extent(
    indptr: tl.tensor, request: tl.tensor, size: tl.tensor, WINDOW: tl.constexpr, BLOCK_KV: tl.constexpr
) -> tl.tuple:
    """A request's range of indices, and the first and last split that hold any of it."""
    begin = tl.load(indptr + request).to(tl.int32)
    end = tl.load(indptr + request + 1).to(tl.int32)
    if WINDOW:
        begin = tl.maximum(begin, end - WINDOW)
    shift = request * BLOCK_KV
    return begin, end, (begin + shift) // size, (tl.maximum(begin, end - 1) + shift) // size


@triton.jit
def _in_float16(query: tl.tuple) -> tl.tuple:
    """The query's parts over a power of two that fits them in, and that power."""
    first, tail = query[0].to(tl.float32), query[1].to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(first), axis=1), tl.max(tl.abs(tail), axis=1))[:, None]
    power = (tl.maximum(peak, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return ((first / power).to(tl.float16), (tail / power).to(tl.float16)), power


@triton.jit(do_not_specialize=["batch"], do_not_specialize_on_alignment=["indptr", "indices"])
def _decode(
    q: tl.tensor, q_strides: tl.tuple,  # [batch, Q_HEADS, d]
    k_cache: tl.tensor, k_strides: tl.tuple,  # [slots, kv_heads, d]
    v_cache: tl.tensor, v_strides: tl.tuple,  # [slots, kv_heads, d_v]
    indptr: tl.tensor, indices: tl.tensor,  # [batch + 1], and the slots that it cuts into requests
    sinks: tl.tensor,  # [Q_HEADS]
    out: tl.tensor,  # [batch, Q_HEADS, d_v]
    partials: tl.tensor, partial_lse: tl.tensor,  # [batch + kv_splits, Q_HEADS, d_v], and the same without d_v
    batch: tl.tensor, scale: tl.tensor, v_scale: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr,
    Q_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, FP8: tl.constexpr, IN_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_KV: tl.constexpr, SEARCH_WIDTH: tl.constexpr, INDEX_STEP: tl.constexpr,
    ROUND_BY_ADDING: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    block = tl.program_id(0) // HEAD.slices
    first_column = tl.program_id(0) % HEAD.slices * (HEAD.parts * HEAD.block_dv)
    kv_head = (block // blocks).to(tl.int64)
    in_group = block % blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    heads = block // blocks * GROUP + tl.minimum(in_group, GROUP - 1)
    live = in_group < GROUP
    k_cache += kv_head * k_strides[1]
    v_cache += kv_head * v_strides[1]

    split = tl.program_id(1)
    size = _split_size(indptr, batch, tl.num_programs(1), BLOCK_KV)
    first_request = 0
    end_request = 0
    for base in tl.range(0, batch, SEARCH_WIDTH, num_stages=1):
        requests = base + tl.arange(0, SEARCH_WIDTH)
        real = requests < batch
        starts = tl.load(indptr + requests, mask=real).to(tl.int32) + requests * BLOCK_KV
        first_request += tl.sum((real & (starts <= split * size)).to(tl.int32))
        end_request += tl.sum((real & (starts < (split + 1) * size)).to(tl.int32))

    for request in tl.range(tl.maximum(first_request - 1, 0), end_request, num_stages=1):
        begin, end, first_split, last_split = _extent(indptr, request, size, WINDOW, BLOCK_KV)
        if (first_split <= split) & (split <= last_split):
            begin = tl.maximum(begin, split * size - request * BLOCK_KV)
            end = tl.minimum(end, (split + 1) * size - request * BLOCK_KV)
            row = tl.cast(request, tl.int64)
            q_starts = q + row * q_strides[0] + heads.to(tl.int64) * q_strides[1]
            query = load_parts(q_starts, q.dtype.element_ty, HEAD)
            row_scale = scale
            if k_cache.dtype != q.dtype and q.dtype.element_ty == tl.bfloat16 and HEAD.is_held:
                # FP8 widens to float16 far more cheaply than to bfloat16.
                query, power = _in_float16(query)
                row_scale = scale * power

            row_max, row_sum, acc = start_softmax(sinks, heads, live & (split == first_split), HEAD)
            for start in range(begin, end, BLOCK_KV):
                keys = tl.arange(0, BLOCK_KV)
                slots = tl.load(indices + tl.minimum(start + keys, end - 1) * INDEX_STEP).to(tl.int64)
                row_max, row_sum, acc = attend(
                    row_max, row_sum, acc, query, q_starts, k_cache + slots * k_strides[0],
                    v_cache + slots * v_strides[0], first_column, (keys < end - start)[None, :], row_scale, CAP, HEAD,
                    FP8, IN_KEYS, ROUND_BY_ADDING,
                )

            result = scaled(normalise(row_sum, acc), v_scale)
            if first_split == last_split:
                store_rows(out + (row * Q_HEADS + heads) * HEAD.v_size, live, first_column, result, HEAD)
            else:
                # Along the line either the split or the request advances, so their sum names a piece.
                piece = (row + split) * Q_HEADS + heads
                store_rows(partials + piece * HEAD.v_size, live, first_column, result, HEAD)
                tl.store(partial_lse + piece, row_max + tl.log2(row_sum), mask=live)


@triton.jit(do_not_specialize=["batch", "kv_splits"], do_not_specialize_on_alignment=["indptr"])
def _merge(
    partials: tl.tensor, partial_lse: tl.tensor, indptr: tl.tensor, out: tl.tensor, batch: tl.tensor,
    kv_splits: tl.tensor, WINDOW: tl.constexpr, Q_HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK_KV: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:
    """One wave for a part of one head, so that no reduction waits at a barrier."""
    head = tl.program_id(1)
    columns = tl.program_id(2) * BLOCK_DV + tl.arange(0, BLOCK_DV)
    size = _split_size(indptr, batch, kv_splits, BLOCK_KV)
    for request in tl.range(tl.program_id(0), batch, tl.num_programs(0), num_stages=1):
        _, _, first_split, last_split = _extent(indptr, request, size, WINDOW, BLOCK_KV)
        if first_split < last_split:
            row = tl.cast(request, tl.int64)
            first, count = (row + first_split) * Q_HEADS + head, last_split + 1 - first_split
            result = merged(partials, partial_lse, first, count, columns, Q_HEADS, HEAD, BLOCK_SPLITS)
            tl.store(out + (row * Q_HEADS + head) * HEAD + columns, result, mask=columns < HEAD)


def launch_decode(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor,
    scoring: Scoring, out: torch.Tensor, config: DecodeConfig,
) -> None:
    batch, q_heads, key = q.shape
    group = q_heads // k_cache.shape[1]
    head = cut_head(key, v_cache.shape[2], config)
    head_blocks = k_cache.shape[1] * triton.cdiv(group, config.block_m) * head.slices
    kv_splits = max(1, config.programs // head_blocks)
    partials = q.new_empty((batch + kv_splits, q_heads, head.v_size), dtype=torch.float32)
    partial_lse = q.new_empty((batch + kv_splits, q_heads), dtype=torch.float32)
    keys, widening = as_loadable(k_cache, config.native_fp8, config.fp8_words, config.fp8_fused)
    values, _ = as_loadable(v_cache, config.native_fp8, config.fp8_words, config.fp8_fused)
    slots, step = as_slots(indices, config.low_words)
    _decode[(head_blocks, kv_splits)](
        q, q.stride()[:2], keys, keys.stride()[:2], values, values.stride()[:2],
        indptr, slots, scoring.sinks, out, partials, partial_lse,
        batch, scoring.scale * scoring.k_scale, scoring.v_scale, scoring.window, scoring.logit_cap,
        Q_HEADS=q_heads, GROUP=group, HEAD=head.as_constant(), FP8=widening,
        IN_KEYS=values_are_in_keys(k_cache, v_cache, head), BLOCK_M=config.block_m, BLOCK_KV=config.block_kv,
        SEARCH_WIDTH=config.search_width, INDEX_STEP=step, ROUND_BY_ADDING=config.round_by_adding, **config.options(),
    )
    columns = min(triton.next_power_of_2(head.parts * head.block_dv), config.merge.block_dv)
    _merge[(min(batch, config.merge.requests), q_heads, triton.cdiv(head.v_size, columns))](
        partials, partial_lse, indptr, out, batch, kv_splits,
        scoring.window, q_heads, head.v_size, config.block_kv, columns, config.merge.block_splits, num_warps=1,
    )

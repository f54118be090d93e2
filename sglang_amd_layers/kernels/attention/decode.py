"""Split-KV paged decode attention under a fixed grid.

The batch's keys are laid end to end and each program takes an equal share of that line, computed on the device from
the real lengths. So one long request among short ones fills the GPU, and a captured graph suits any lengths.
A request that falls within one share is written out at once. The others leave a partial result per share, which a
second kernel merges.
"""

import torch
import triton
import triton.language as tl

from ..quantization.fp8 import as_loadable
from .configs import DecodeTiles
from .heads import cut_head, load_parts, values_are_in_keys
from .softmax import NO_SCORE, Scoring, as_slots, attend, normalise, scaled, start_softmax, store_rows

HEADS = tl.constexpr(DecodeTiles.heads)


@triton.jit
def _share_size(indptr: tl.tensor, batch: tl.tensor, shares: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    # Request r starts at indptr[r] + r * KEYS on the line: the extra tile stands for the cost of taking it up.
    line = tl.load(indptr + batch).to(tl.int32) + batch * KEYS
    return tl.cdiv(line, shares * KEYS) * KEYS


@triton.jit
def _extent(
    indptr: tl.tensor, request: tl.tensor, size: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """A request's range of indices, and the first and last share that hold any of it."""
    begin = tl.load(indptr + request).to(tl.int32)
    end = tl.load(indptr + request + 1).to(tl.int32)
    if WINDOW:
        begin = tl.maximum(begin, end - WINDOW)
    return begin, end, (begin + request * KEYS) // size, (tl.maximum(begin, end - 1) + request * KEYS) // size


@triton.jit
def _in_float16(query: tl.tuple) -> tl.tuple:
    """The query's parts over a power of two that fits them in, and that power."""
    first, tail = query[0].to(tl.float32), query[1].to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(first), axis=1), tl.max(tl.abs(tail), axis=1))[:, None]
    power = (tl.maximum(peak, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return ((first / power).to(tl.float16), (tail / power).to(tl.float16)), power


@triton.jit(do_not_specialize=["batch"], do_not_specialize_on_alignment=["indptr", "indices"])
def _decode(
    q: tl.tensor, q_strides: tl.tuple, k_cache: tl.tensor, k_strides: tl.tuple, v_cache: tl.tensor, v_strides: tl.tuple,
    indptr: tl.tensor, indices: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor, log_masses: tl.tensor,
    batch: tl.tensor, scale: tl.tensor, v_scale: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr,
    Q_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, FP8: tl.constexpr, IN_KEYS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEARCH_WIDTH: tl.constexpr, INDEX_STEP: tl.constexpr,
    ROUND_BY_ADDING: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    block = tl.program_id(0) // HEAD.slices
    first_column = tl.program_id(0) % HEAD.slices * (HEAD.parts * HEAD.columns)
    kv_head = (block // blocks).to(tl.int64)
    in_group = block % blocks * ROWS + tl.arange(0, ROWS)
    heads = block // blocks * GROUP + tl.minimum(in_group, GROUP - 1)
    live = in_group < GROUP
    k_cache += kv_head * k_strides[1]
    v_cache += kv_head * v_strides[1]

    share = tl.program_id(1)
    size = _share_size(indptr, batch, tl.num_programs(1), KEYS)
    first_request = 0
    end_request = 0
    for base in tl.range(0, batch, SEARCH_WIDTH, num_stages=1):
        requests = base + tl.arange(0, SEARCH_WIDTH)
        real = requests < batch
        starts = tl.load(indptr + requests, mask=real).to(tl.int32) + requests * KEYS
        first_request += tl.sum((real & (starts <= share * size)).to(tl.int32))
        end_request += tl.sum((real & (starts < (share + 1) * size)).to(tl.int32))

    for request in tl.range(tl.maximum(first_request - 1, 0), end_request, num_stages=1):
        begin, end, first_share, last_share = _extent(indptr, request, size, WINDOW, KEYS)
        if (first_share <= share) & (share <= last_share):
            begin = tl.maximum(begin, share * size - request * KEYS)
            end = tl.minimum(end, (share + 1) * size - request * KEYS)
            row = tl.cast(request, tl.int64)
            q_starts = q + row * q_strides[0] + heads.to(tl.int64) * q_strides[1]
            query = load_parts(q_starts, q.dtype.element_ty, HEAD)
            row_scale = scale
            if k_cache.dtype != q.dtype and q.dtype.element_ty == tl.bfloat16 and HEAD.is_held:
                # FP8 widens to float16 far more cheaply than to bfloat16.
                query, power = _in_float16(query)
                row_scale = scale * power

            top, mass, total = start_softmax(sinks, heads, live & (share == first_share), HEAD)
            for start in range(begin, end, KEYS):
                keys = tl.arange(0, KEYS)
                slots = tl.load(indices + tl.minimum(start + keys, end - 1) * INDEX_STEP).to(tl.int64)
                top, mass, total = attend(
                    top, mass, total, query, q_starts, k_cache + slots * k_strides[0], v_cache + slots * v_strides[0],
                    first_column, (keys < end - start)[None, :], row_scale, CAP, HEAD, FP8, IN_KEYS, ROUND_BY_ADDING,
                )

            result = scaled(normalise(mass, total), v_scale)
            if first_share == last_share:
                store_rows(out + (row * Q_HEADS + heads) * HEAD.v_size, live, first_column, result, HEAD)
            else:
                # Along the line either the share or the request advances, so their sum names a piece.
                piece = (row + share) * Q_HEADS + heads
                store_rows(partials + piece * HEAD.v_size, live, first_column, result, HEAD)
                tl.store(log_masses + piece, top + tl.log2(mass), mask=live)


@triton.jit(do_not_specialize=["batch", "shares"], do_not_specialize_on_alignment=["indptr"])
def _merge(
    partials: tl.tensor, log_masses: tl.tensor, indptr: tl.tensor, out: tl.tensor, batch: tl.tensor, shares: tl.tensor,
    WINDOW: tl.constexpr, Q_HEADS: tl.constexpr, HEAD: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr, PIECES: tl.constexpr,
) -> None:
    """One wave for a part of one head, so that no reduction waits at a barrier."""
    head = tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    size = _share_size(indptr, batch, shares, KEYS)
    for request in tl.range(tl.program_id(0), batch, tl.num_programs(0), num_stages=1):
        _, _, first_share, last_share = _extent(indptr, request, size, WINDOW, KEYS)
        if first_share < last_share:
            row = tl.cast(request, tl.int64)
            top = NO_SCORE
            mass = 0.0
            total = tl.zeros((COLUMNS,), tl.float32)
            for start in tl.range(first_share, last_share + 1, PIECES, num_stages=1):
                share = start + tl.arange(0, PIECES)
                piece = (row + share) * Q_HEADS + head
                mask = (share <= last_share)[:, None] & (columns < HEAD)[None, :]
                partial = tl.load(partials + piece[:, None] * HEAD + columns[None, :], mask=mask, other=0.0)
                log_mass = tl.load(log_masses + piece, mask=share <= last_share, other=NO_SCORE)
                new_top = tl.maximum(top, tl.max(log_mass))
                decay = tl.exp2(top - new_top)
                weights = tl.exp2(log_mass - new_top)
                mass = mass * decay + tl.sum(weights)
                total = total * decay + tl.sum(weights[:, None] * partial, axis=0)
                top = new_top
            tl.store(out + (row * Q_HEADS + head) * HEAD + columns, total / mass, mask=columns < HEAD)


def launch_decode(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor,
    scoring: Scoring, out: torch.Tensor, tiles: DecodeTiles,
) -> None:
    batch, q_heads, key = q.shape
    group = q_heads // k_cache.shape[1]
    head = cut_head(key, v_cache.shape[2], tiles)
    head_blocks = k_cache.shape[1] * triton.cdiv(group, tiles.heads) * head.slices
    shares = max(1, tiles.programs // head_blocks)
    partials = q.new_empty((batch + shares, q_heads, head.v_size), dtype=torch.float32)
    log_masses = q.new_empty((batch + shares, q_heads), dtype=torch.float32)
    keys, widening = as_loadable(k_cache, tiles.native_fp8, tiles.fp8_words, tiles.fp8_fused)
    values, _ = as_loadable(v_cache, tiles.native_fp8, tiles.fp8_words, tiles.fp8_fused)
    slots, step = as_slots(indices, tiles.low_words)
    _decode[(head_blocks, shares)](
        q, q.stride()[:2], keys, keys.stride()[:2], values, values.stride()[:2],
        indptr, slots, scoring.sinks, out, partials, log_masses,
        batch, scoring.scale * scoring.k_scale, scoring.v_scale, scoring.window, scoring.logit_cap,
        Q_HEADS=q_heads, GROUP=group, HEAD=head.as_constant(), FP8=widening,
        IN_KEYS=values_are_in_keys(k_cache, v_cache, head), ROWS=tiles.heads, KEYS=tiles.keys,
        SEARCH_WIDTH=tiles.search_width, INDEX_STEP=step, ROUND_BY_ADDING=tiles.round_by_adding, **tiles.options(),
    )
    columns = min(triton.next_power_of_2(head.parts * head.columns), tiles.merge.columns)
    _merge[(min(batch, tiles.merge.requests), q_heads, triton.cdiv(head.v_size, columns))](
        partials, log_masses, indptr, out, batch, shares,
        scoring.window, q_heads, head.v_size, tiles.keys, columns, tiles.merge.pieces, num_warps=1,
    )

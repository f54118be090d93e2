"""Draws a token under top-k, top-p and min-p, with no sort of the vocabulary.

Tokens are ranked by probability, and ties by id. Every limit allows the first few of that ranking. So a token is drawn
from the whole vocabulary, and kept if few enough tokens and little enough mass rank above it. Otherwise all that is
allowed ranks above it, and the next is drawn from those. Each draw is in proportion to probability, from a set that
holds every allowed token, so the result has exactly the truncated distribution.

The first launch notes the peak and the mass of each chunk of the vocabulary. The second, with one program for a row,
then reads only the chunks whose peaks are high enough to matter.
"""

import torch
import triton
import triton.language as tl

CHUNK = tl.constexpr(256)
# The chunks that a program reads side by side.
LANES = tl.constexpr(32)
_BISECTIONS = tl.constexpr(12)
# Odd, and with no pattern in its bits, so that one request's positions do not run into another's seed.
_POSITION_STRIDE = tl.constexpr(0x61C8864680B583EB)
# The fewest with which Philox passes the BigCrush tests. Each round takes two of CDNA's scalar registers.
_ROUNDS = tl.constexpr(7)


@triton.jit
def _load_chunks(probs: tl.tensor, chunks: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their tokens, and those tokens' probabilities. What is past the vocabulary, or is NaN, has none."""
    tokens = chunks * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(probs + tokens, mask=tokens < VOCAB, other=0.0)
    return tokens, tl.where(values > 0, values, 0.0)


@triton.jit
def _summarise(
    probs: tl.tensor, STRIDE: tl.constexpr,  # [rows, VOCAB]
    peaks: tl.tensor, masses: tl.tensor,  # [rows, CHUNKS]
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.program_id(1) * LANES + tl.arange(0, LANES)
    _, values = _load_chunks(probs + row * STRIDE, chunks[:, None], VOCAB)
    tl.store(peaks + row * CHUNKS + chunks, tl.max(values, axis=1))
    tl.store(masses + row * CHUNKS + chunks, tl.sum(values, axis=1))


@triton.jit
def _race(masses: tl.tensor, seed: tl.tensor, counter: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each mass over an exponential random number, and the next counter.

    In any set of these, each has the chance of its share of their mass to be the largest.
    """
    bits = tl.randint(seed, counter + tl.arange(0, masses.shape[0]), _ROUNDS).to(tl.uint32, bitcast=True)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - u). The small ones decide a race, and 1 - u would round them away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    exponential = tl.where(uniform < 2.0**-5, series, -tl.log(1 - uniform))
    return tl.where(masses > 0, masses / exponential, -1.0), counter + masses.shape[0]


@triton.jit
def _of_winner(values: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, scores.shape[0]) == tl.argmax(scores, 0), values, 0))


@triton.jit
def _ranked_above(tokens: tl.tensor, values: tl.tensor, pivot: tl.tensor, pivot_token: tl.tensor) -> tl.tensor:
    return tl.where((values > pivot) | ((values == pivot) & (tokens < pivot_token)), values, 0.0)


@triton.jit
def _pick_token(
    probs: tl.tensor, chunk: tl.tensor, pivot: tl.tensor, pivot_token: tl.tensor, seed: tl.tensor, counter: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One of the chunk's tokens above the pivot, its probability, and the next counter."""
    tokens, values = _load_chunks(probs, chunk, VOCAB)
    scores, counter = _race(_ranked_above(tokens, values, pivot, pivot_token), seed, counter)
    return _of_winner(tokens, scores), _of_winner(values, scores), counter


@triton.jit
def _top_k_floor(peaks: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A probability that top_k of the chunks' peaks reach, or 0. No token under it can be allowed."""
    floor, low, high = tl.zeros((), tl.float32), tl.max(peaks) * 2.0**-48, tl.max(peaks)
    for _ in range(_BISECTIONS):
        middle = low * tl.sqrt(high / low)
        is_reached = tl.sum((peaks >= middle).to(tl.int32)) >= top_k
        floor, low = tl.where(is_reached, middle, floor), tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return floor


@triton.jit
def _survey(
    probs: tl.tensor, peaks: tl.tensor, pivot: tl.tensor, pivot_token: tl.tensor, seed: tl.tensor, counter: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the tokens above the pivot: their number, their mass, and a chunk drawn by that mass; and the counter."""
    CHUNKS: tl.constexpr = peaks.shape[0]
    unread = tl.where(peaks >= pivot, tl.arange(0, CHUNKS), CHUNKS).reshape(CHUNKS // LANES, LANES)
    counts, masses = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
    leaders, best = tl.zeros((LANES,), tl.int32), tl.full((LANES,), -1.0, tl.float32)
    for _ in tl.range(tl.max(tl.sum((unread < CHUNKS).to(tl.int32), axis=0)), num_stages=1):
        chunks = tl.min(unread, axis=0)
        unread = tl.where(unread == chunks[None, :], CHUNKS, unread)
        tokens, values = _load_chunks(probs, chunks[:, None], VOCAB)
        above = _ranked_above(tokens, values, pivot, pivot_token)
        added = tl.sum(above, axis=1)
        counts += tl.sum((above > 0).to(tl.int32), axis=1)
        masses += added
        scores, counter = _race(added, seed, counter)
        leaders, best = tl.where(scores > best, chunks, leaders), tl.maximum(scores, best)
    return tl.sum(counts), tl.sum(masses), _of_winner(leaders, best), counter


@triton.jit(do_not_specialize_on_alignment=["top_ks", "top_ps", "min_ps", "seeds", "positions"])
def _draw(
    probs: tl.tensor, STRIDE: tl.constexpr,  # [rows, VOCAB]
    chunk_peaks: tl.tensor, chunk_masses: tl.tensor,  # [rows, CHUNKS]
    top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, seeds: tl.tensor, positions: tl.tensor,  # [rows]
    out: tl.tensor,  # [rows]
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    probs += row * STRIDE
    chunks = tl.arange(0, CHUNKS)
    peaks, masses = tl.load(chunk_peaks + row * CHUNKS + chunks), tl.load(chunk_masses + row * CHUNKS + chunks)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    seed, counter = tl.load(seeds + row) + tl.load(positions + row) * _POSITION_STRIDE, tl.zeros((), tl.int32)
    floor = tl.max(peaks) * tl.load(min_ps + row)
    if top_k <= CHUNKS:
        floor = tl.maximum(floor, _top_k_floor(peaks, top_k))

    scores, counter = _race(masses, seed, counter)
    token, prob, counter = _pick_token(probs, _of_winner(chunks, scores), 0.0, 0, seed, counter, VOCAB)
    is_in_doubt = (prob < floor) | (top_k < VOCAB) | (top_p < 1)
    while is_in_doubt:
        pivot, pivot_token = tl.maximum(prob, floor), tl.where(prob < floor, VOCAB, token)
        count, mass, chunk, counter = _survey(probs, peaks, pivot, pivot_token, seed, counter, VOCAB)
        is_cut = (prob < floor) | (count >= top_k) | ((top_p < 1) & (mass > top_p))
        # The first token stays, so the loop ends whatever the limits are.
        is_in_doubt = is_cut & (count > 0)
        if is_in_doubt:
            token, prob, counter = _pick_token(probs, chunk, pivot, pivot_token, seed, counter, VOCAB)
    tl.store(out + row, token)


def launch_draw(
    probs: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor, min_ps: torch.Tensor, seeds: torch.Tensor,
    positions: torch.Tensor, out: torch.Tensor,
) -> None:
    """The tensors that have one value for a row are contiguous."""
    (rows, vocab), stride = probs.shape, probs.stride(0)
    chunks = max(LANES.value, triton.next_power_of_2(triton.cdiv(vocab, CHUNK.value)))
    peaks, masses = probs.new_empty((rows, chunks)), probs.new_empty((rows, chunks))
    _summarise[(rows, chunks // LANES.value)](probs, stride, peaks, masses, vocab, chunks, num_warps=8)
    _draw[(rows,)](
        probs, stride, peaks, masses, top_ks, top_ps, min_ps, seeds, positions, out, vocab, chunks, num_warps=16
    )

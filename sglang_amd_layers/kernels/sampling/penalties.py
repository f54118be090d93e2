"""Lowers the logits of the tokens that a request has already produced."""

import torch
import triton
import triton.language as tl

_BLOCK_N = 2048


@triton.jit(do_not_specialize_on_alignment=["rows", "histories", "frequency", "presence", "repetition", "drafts"])
def _penalize(
    logits: tl.tensor, STRIDE: tl.constexpr,  # [batch * width, VOCAB]
    rows: tl.tensor, histories: tl.tensor,  # [penalized]: a request of the batch, and its row of the tables
    counts: tl.tensor,  # [tables, VOCAB]
    frequency: tl.tensor, presence: tl.tensor, repetition: tl.tensor,  # [tables]
    drafts: tl.tensor,  # [batch, width], or None for a width of 1
    VOCAB: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    row, history = tl.load(rows + tl.program_id(0)), tl.load(histories + tl.program_id(0))
    tokens = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    seen = tl.load(counts + history * VOCAB + tokens, mask=tokens < VOCAB, other=0)
    if drafts is not None:
        row *= tl.num_programs(2)
        # The counts have the first token already. A later one counts for its own row and those after it.
        for column in tl.range(1, tl.program_id(2) + 1, num_stages=1):
            seen += ((tokens == tl.load(drafts + row + column)) & (tokens < VOCAB)).to(seen.dtype)
        row += tl.program_id(2)
    own = logits + row * STRIDE + tokens
    lowered = tl.load(own, mask=seen > 0) - seen * tl.load(frequency + history) - tl.load(presence + history)
    factor = tl.load(repetition + history)
    tl.store(own, tl.where(lowered < 0, lowered * factor, lowered / factor), mask=seen > 0)


def launch_penalize(
    logits: torch.Tensor, rows: torch.Tensor, histories: torch.Tensor, counts: torch.Tensor, frequency: torch.Tensor,
    presence: torch.Tensor, repetition: torch.Tensor, drafts: torch.Tensor | None,
) -> None:
    """Every tensor but the logits is contiguous."""
    vocab = logits.shape[1]
    _penalize[(len(rows), triton.cdiv(vocab, _BLOCK_N), 1 if drafts is None else drafts.shape[1])](
        logits, logits.stride(0), rows, histories, counts, frequency, presence, repetition, drafts, vocab, _BLOCK_N
    )

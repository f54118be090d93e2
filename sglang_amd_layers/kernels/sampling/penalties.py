"""Lowers the logits of the tokens that a request has already produced."""

import torch
import triton
import triton.language as tl

_BLOCK_N = 2048


@triton.jit(do_not_specialize_on_alignment=["rows", "histories", "frequency", "presence", "repetition"])
def _penalize(
    logits: tl.tensor, STRIDE: tl.constexpr,  # [batch, VOCAB]
    rows: tl.tensor, histories: tl.tensor,  # [penalized]: a row of the logits, and its row of the tables
    counts: tl.tensor,  # [tables, VOCAB]
    frequency: tl.tensor, presence: tl.tensor, repetition: tl.tensor,  # [tables]
    VOCAB: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    row, history = tl.load(rows + tl.program_id(0)), tl.load(histories + tl.program_id(0))
    tokens = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    seen = tl.load(counts + history * VOCAB + tokens, mask=tokens < VOCAB, other=0)
    own = logits + row * STRIDE + tokens
    lowered = tl.load(own, mask=seen > 0) - seen * tl.load(frequency + history) - tl.load(presence + history)
    factor = tl.load(repetition + history)
    tl.store(own, tl.where(lowered < 0, lowered * factor, lowered / factor), mask=seen > 0)


def launch_penalize(
    logits: torch.Tensor, rows: torch.Tensor, histories: torch.Tensor, counts: torch.Tensor, frequency: torch.Tensor,
    presence: torch.Tensor, repetition: torch.Tensor,
) -> None:
    """Every tensor but the logits is contiguous."""
    vocab = logits.shape[1]
    _penalize[(len(rows), triton.cdiv(vocab, _BLOCK_N))](
        logits, logits.stride(0), rows, histories, counts, frequency, presence, repetition, vocab, _BLOCK_N
    )

"""Keeps each request's tokens on the GPU, and drafts what followed the last time that its newest ones came up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .head import to_device

# The longest match that counts. Of equally long ones, the latest wins.
_MATCHED = 8
_NO_TOKEN = -1


class History:
    def __init__(self, requests: int, context: int, vocab_size: int, device: torch.device) -> None:
        # Position p is at column p + _MATCHED - 1, so that every position ends a whole window.
        self._table = torch.full((requests, _MATCHED + context), _NO_TOKEN, dtype=torch.int32, device=device)
        self._tokens, self._vocab_size = self._table[:, _MATCHED - 1 :], vocab_size
        self._counting = torch.arange(context + 1, device=device)

    def begin(self, row: int, prompt: Sequence[int]) -> None:
        # An image's placeholders lie outside the vocabulary, and may be drafted like any other token.
        tokens = to_device(prompt, self._table.device).clamp(0, self._vocab_size - 1)
        self._tokens[row, : len(tokens)] = tokens

    def write(self, rows: Tensor, starts: Tensor, tokens: Tensor) -> None:
        """`tokens` is [requests, count]."""
        self._tokens[rows[:, None], starts[:, None] + self._counting[: tokens.shape[1]]] = tokens.int()

    def drafts(self, rows: Tensor, newest: Tensor, longest: int, count: int) -> Tensor:
        """[requests, count]. `newest` holds each request's last position, and none is past `longest`."""
        newest, positions = newest[:, None], self._counting[: longest + 1]
        table = self._table[rows, : longest + _MATCHED]
        tails = table.gather(1, newest + self._counting[:_MATCHED])
        agrees = table.unfold(1, _MATCHED, 1) == tails[:, None]
        # From the end of a window back, up to its first difference.
        lengths = _MATCHED - (~agrees * self._counting[1 : _MATCHED + 1].byte()).amax(2)
        match = torch.where(positions < newest, positions.add(lengths, alpha=len(positions)), -1).argmax(1, True)
        # A match close by stands for a loop, whose tokens go round.
        ahead = self._counting[:count] % (newest - match).clamp(min=1)
        return table.gather(1, match + ahead + _MATCHED).clamp(min=0).long()

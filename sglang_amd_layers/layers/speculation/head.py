"""An MTP draft's head: some rows of its target's head, in 4 bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import is_packed, scheme_of
from .four_bits import ROWS_AT_ONCE, FourBits
from .vocabulary import Ids, Vocabulary

# Decode steps between two looks at what the requests have emitted, and the tokens that so many steps emit at most.
_STEPS_APART, _NEWEST_TOKENS = 16, 128


class _SomeRows(FourBits):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Logits for the whole vocabulary, so that SGLang needs no map. A token without a row is never proposed."""
        held = super().apply(layer, x, bias)
        if layer.is_whole:
            return held
        logits = held.new_full((len(held), layer.vocab_size), torch.finfo(held.dtype).min)
        return logits.index_copy_(1, layer.tokens, held)


def to_device(values: Any, device: torch.device) -> Tensor:
    """Without waiting for the steps that the GPU is still running."""
    host = torch.as_tensor(values)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class DraftHead(torch.nn.Module):
    tokens: Tensor
    source: Any

    def __init__(self, source: Any, vocab_size: int, token_map: Tensor | None = None) -> None:
        """`source` is the target's head. With a `token_map`, the rows are those tokens for good."""
        super().__init__()
        # Not as a submodule, or the draft would list the target's head among its own layers.
        vars(self)["source"] = source
        self.vocab_size, self._vocabulary, self._steps = vocab_size, Vocabulary(vocab_size), 0
        tokens = self._vocabulary.tokens if token_map is None else token_map.unique().cpu().numpy()
        self.is_whole = len(tokens) == vocab_size
        self._learns = token_map is None and not self.is_whole
        device = source.weight.device
        self.register_buffer("tokens", torch.empty(len(tokens), dtype=torch.int64, device=device), persistent=False)
        self.quant_method = _SomeRows(self, len(tokens), source.embedding_dim, device)
        if device.type != "meta":
            self._write(torch.arange(len(tokens)).numpy(), tokens)

    def _write(self, rows: Ids, tokens: Ids) -> None:
        """In place, since the graphs have captured these tensors."""
        scheme = scheme_of(self.source) if is_packed(self.source) else None
        for start in range(0, len(rows), ROWS_AT_ONCE):
            at, ids = (to_device(each[start : start + ROWS_AT_ONCE], self.tokens.device) for each in (rows, tokens))
            self.quant_method.write(self, at, scheme.rows(self.source, ids) if scheme else self.source.weight[ids])
            self.tokens[at] = ids

    def admit(self, seen: Sequence[int]) -> None:
        self._write(*self._vocabulary.admit(seen))

    def follow(self, batch: Any) -> None:
        """Comes before each of the scheduler's steps."""
        if not self._learns:
            return
        self._steps += 1
        if batch.forward_mode.is_extend():
            for request in batch.reqs:
                self.admit(request.origin_input_ids)
        elif self._steps % _STEPS_APART == 0:
            self.admit([token for request in batch.reqs for token in request.output_ids[-_NEWEST_TOKENS:]])

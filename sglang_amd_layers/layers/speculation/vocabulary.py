"""Which tokens an MTP draft can propose. Its head has a row for only a part of a large vocabulary.

A BPE tokenizer numbers its tokens from the commonest, and so the first ids serve English and most code. Other languages
and rare names come far later. So half of the rows stay, and the others go to the tokens that requests turn out to use.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ROWS = 65536
Ids = NDArray[np.int64]


class Vocabulary:
    def __init__(self, size: int, rows: int = ROWS) -> None:
        self.tokens: Ids = np.arange(min(size, rows))
        """The token of each row."""
        self._is_held = np.arange(size) < rows
        self._free_rows, self._turn = rows // 2, 0

    def admit(self, seen: Sequence[int]) -> tuple[Ids, Ids]:
        """Gives the rows that change, and their new tokens. The rarest make way first, and then the oldest."""
        ids = np.asarray(seen, dtype=np.int64)
        # An image's placeholders lie outside the vocabulary.
        ids = ids[(ids >= 0) & (ids < len(self._is_held))]
        new = np.unique(ids[~self._is_held[ids]])[: self._free_rows]
        rows = len(self.tokens) - 1 - (self._turn + np.arange(len(new))) % self._free_rows
        self._turn += len(new)
        self._is_held[self.tokens[rows]], self._is_held[new] = False, True
        self.tokens[rows] = new
        return rows, new

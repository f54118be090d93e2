"""Chooses how many tokens to draft: the number that has been giving the most tokens a second.

What a longer draft costs depends on the GPU, the model, the batch and the context, so it is timed as the server runs.
What it gains follows from how often each drafted position is accepted.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

# Steps between two decisions. A round that tries a worse length loses up to a third of its speed.
_ROUND = 6
# The rounds before a neighbouring length is tried again, by how often in a row it has lost. It may have lost by chance.
_WAITS = (2, 8, 32)
# The share of an estimate of acceptance that outlasts one more drafted token.
_MEMORY = 0.95
# A longer draft is tried only if it could emit this many times as much.
_WORTH_TRYING = 1.1


@dataclass
class _Batches:
    """Those of about one size."""

    length: int
    steps: int = 0
    best: int | None = None
    seconds: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_ROUND - 1)))
    """By length: the newest steps' times."""
    tried_at: dict[int, int] = field(default_factory=dict)
    losses: Counter[int] = field(default_factory=Counter)

    def is_due(self, length: int) -> bool:
        wait = _WAITS[min(self.losses[length], len(_WAITS) - 1)]
        return length not in self.tried_at or self.steps - self.tried_at[length] > wait * _ROUND


class DraftLengths:
    def __init__(self, first: int, longest: int, agree: Callable[[int], int] = int) -> None:
        """`agree` gives every rank the first one's decision, since their clocks differ."""
        self._first, self._agree = first, agree
        self._acceptance = [0.7] * longest
        """Of each position, given that the ones before it were accepted."""
        self._batches: dict[tuple[int, int], _Batches] = {}
        self._launched: deque[tuple[_Batches, int, bool]] = deque(maxlen=2)
        """With each step's length, and whether it came straight after one of its own kind."""
        self._previous: tuple[_Batches | None, int] = None, 0
        self._finished_at = 0.0

    def tokens(self, length: int) -> float:
        """What a request is expected to emit in a step."""
        return 1 + sum(accumulate(self._acceptance[:length], mul))

    def launch(self, requests: int, lengths: Sequence[int]) -> int:
        """The length of the next step's drafts: one of `lengths`, which ascend."""
        key = (requests - 1).bit_length(), lengths[-1]
        batches = self._batches.setdefault(key, _Batches(self._first))
        if batches.steps and batches.steps % _ROUND == 0:
            batches.length = self._agree(self._decide(batches, lengths))
        batches.tried_at[batches.length] = batches.steps
        batches.steps += 1
        is_timed = self._previous[0] is batches and self._previous[1] == batches.length
        self._launched.append((batches, batches.length, is_timed))
        self._previous = batches, batches.length
        return batches.length

    def interrupt(self) -> None:
        """A prompt's step comes before the next one."""
        self._previous = None, 0

    def finish(self, accepted: Sequence[int], now: float) -> None:
        """Takes the drafts that each request accepted in the oldest unfinished step. One more may be running."""
        if not self._launched:
            return
        batches, length, is_timed = self._launched.popleft()
        if is_timed:
            batches.seconds[length].append(now - self._finished_at)
        self._finished_at = now
        for position in range(length):
            if reached := sum(count >= position for count in accepted):
                share, kept = sum(count > position for count in accepted) / reached, _MEMORY**reached
                self._acceptance[position] = kept * self._acceptance[position] + (1 - kept) * share

    def _decide(self, batches: _Batches, lengths: Sequence[int]) -> int:
        # Compiling or recording holds up a few steps, and the one after a delay seems too quick.
        timed = {length: sorted(seconds)[1] for length, seconds in batches.seconds.items() if len(seconds) > 2}
        if not timed:
            return batches.length
        best = max(timed, key=lambda length: self.tokens(length) / timed[length])
        if best != batches.best:
            batches.best, batches.losses[best] = best, 0
        elif best != batches.length:
            batches.losses[batches.length] += 1
        at = lengths.index(best)
        neighbours = [*lengths[:at][-1:], *(one for one in lengths[at + 1 :][:1] if self._may_gain(best, one))]
        return next(filter(batches.is_due, neighbours), best)

    def _may_gain(self, length: int, longer: int) -> bool:
        """Nothing is known of the positions that are not being drafted. They may have become as good as the last."""
        if length == 0:
            return True
        hoped = [max(share, self._acceptance[length - 1]) for share in self._acceptance[length:longer]]
        return 1 + sum(accumulate(self._acceptance[:length] + hoped, mul)) > _WORTH_TRYING * self.tokens(length)

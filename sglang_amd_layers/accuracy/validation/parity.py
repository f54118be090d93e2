"""Compares log-probabilities, which show a numeric fault long before it changes an answer."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import UserError
from ...server.client import Client, Reply

# Mean absolute differences that always count as rounding, by the server's dtype. A model may be shown to need more.
DRIFT_BOUNDS = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.06}
# A 1% error in the final norm scales log-probabilities by 1%, which bfloat16's noise would hide from the mean.
SLOPE_BOUND = 0.004
_TOP = 5


@dataclass(frozen=True)
class Trace:
    """One prompt and its greedy continuation."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[dict[int, float]]
    """Entry i is for position i + 1: that token's log-probability, and for a generated one its nearest rivals'."""
    cached_tokens: int = field(default=0, compare=False)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(value) for entry in self.logprobs for value in entry.values())


@dataclass(frozen=True)
class Drift:
    prefill: float
    decode: float
    slope: float
    """The slope of the difference against the log-probability, less three standard errors."""
    compared: int

    @property
    def worst(self) -> float:
        return max(self.prefill, self.decode)

    def within(self, bound: float) -> bool:
        return self.worst <= bound and self.slope <= SLOPE_BOUND

    def __str__(self) -> str:
        return f"{self.prefill:.2g} in prefill, {self.decode:.2g} in decode, slope {self.slope:.2%}"


def _trace(meta: Mapping[str, Any], unscored: Sequence[int] = ()) -> Trace:
    """`unscored` are the prompt's first tokens, which the server was not asked about."""
    try:
        prompt, generated = meta["input_token_logprobs"], meta["output_token_logprobs"]
        entries = [[] for _ in unscored] + [[entry] for entry in prompt[1:]] + meta["output_top_logprobs"]
        # JSON has no NaN, so the server sends null for one.
        logprobs = [{token: math.nan if value is None else value for value, token, *_ in entry} for entry in entries]
        tokens = [*unscored, *(token for _, token, *_ in prompt + generated)]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The server's reply holds no log-probabilities: {meta.get('finish_reason')}") from error
    return Trace(tokens, len(unscored) + len(prompt), logprobs, meta.get("cached_tokens") or 0)


def _options(new_tokens: int) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": _TOP}


def collect(
    client: Client, prompts: Sequence[str | list[int]], new_tokens: int = 24, timeout: float = 1800
) -> list[Trace]:
    bodies = {
        index: {"text" if isinstance(prompt, str) else "input_ids": prompt, **_options(new_tokens)}
        for index, prompt in enumerate(prompts)
    }
    replies: dict[int, Reply] = {}
    client.generate_all(bodies, len(bodies), timeout, replies.__setitem__)
    if error := next((reply.error for reply in replies.values() if reply.error), None):
        raise UserError(f"A log-probability request failed: {error}")
    return [_trace(replies[index].meta or {}) for index in bodies]


def collect_together(
    client: Client, prompts: list[list[int]], scored_from: list[int], new_tokens: int, timeout: float
) -> list[Trace]:
    """In one request, so that the prompts share their batches."""
    body = _options(new_tokens) | {"input_ids": prompts, "logprob_start_len": scored_from}
    replies = zip(client.post("/generate", body, timeout), prompts, scored_from, strict=True)
    return [_trace(reply["meta_info"], prompt[:start]) for reply, prompt, start in replies]


def _pairs(first: Trace, second: Trace) -> Iterator[tuple[bool, float, float]]:
    """(came from a decode step, one value, the other), for as long as both traces have the same context."""
    for position, (ours, theirs) in enumerate(zip(first.logprobs, second.logprobs, strict=False), 1):
        if first.tokens[position - 1] != second.tokens[position - 1]:
            return
        for token in ours.keys() & theirs.keys():
            yield position > first.prompt_length, ours[token], theirs[token]


def _slope(pairs: list[tuple[bool, float, float]]) -> float:
    levels, differences = [(a + b) / 2 for _, a, b in pairs], [a - b for _, a, b in pairs]
    spread = statistics.pstdev(levels)
    if not spread:
        return 0.0
    slope = statistics.linear_regression(levels, differences).slope
    return max(0.0, abs(slope) - 3 * statistics.pstdev(differences) / (spread * math.sqrt(len(pairs))))


def drift(first: Sequence[Trace], second: Sequence[Trace]) -> Drift:
    pairs = [pair for traces in zip(first, second, strict=True) for pair in _pairs(*traces)]
    if not pairs or not all(math.isfinite(a - b) for _, a, b in pairs):
        return Drift(math.inf, math.inf, math.inf, len(pairs))
    # With no decode step in common, every continuation parted at its first token.
    means = (
        statistics.fmean([abs(a - b) for step, a, b in pairs if step == decode] or [math.inf])
        for decode in (False, True)
    )
    return Drift(next(means), next(means), _slope(pairs), len(pairs))

"""Compares log-probabilities, which show a numeric fault long before it changes an answer."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .client import Reply, generate_all

# Mean absolute differences that two sound implementations stay under, by the server's dtype.
DRIFT_BOUNDS = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.06}
# A 1% error in the final norm tilts log-probabilities by 1%, which bfloat16's noise would hide from the mean.
TILT_BOUND = 0.004
_TOP = 5


@dataclass(frozen=True)
class Trace:
    """One prompt and its greedy continuation."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[dict[int, float]]
    """Entry i is for position i + 1: that token's log-probability, and for a generated one its nearest rivals'."""


@dataclass(frozen=True)
class Drift:
    prefill: float
    decode: float
    tilt: float
    """The slope of the difference against the log-probability, less three standard errors."""
    compared: int

    @property
    def worst(self) -> float:
        return max(self.prefill, self.decode)

    def within(self, bound: float) -> bool:
        return self.worst <= bound and self.tilt <= TILT_BOUND

    def __str__(self) -> str:
        return f"{self.prefill:.2g} in prefill, {self.decode:.2g} in decode, tilt {self.tilt:.2%}"


def _trace(reply: Reply) -> Trace:
    if reply.meta is None:
        raise UserError(f"A log-probability request failed: {reply.error}")
    prompt, generated = reply.meta["input_token_logprobs"], reply.meta["output_token_logprobs"]
    entries = [[entry] for entry in prompt[1:]] + reply.meta["output_top_logprobs"]
    # JSON has no NaN, so the server sends null for one.
    logprobs = [{token: math.nan if value is None else value for value, token, *_ in entry} for entry in entries]
    return Trace([token for _, token, *_ in prompt + generated], len(prompt), logprobs)


def collect(url: str, prompts: Sequence[str | list[int]], new_tokens: int = 24, timeout: float = 1800) -> list[Trace]:
    options = {
        "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
        "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": _TOP,
    }  # fmt: skip
    bodies = {
        index: {"text" if isinstance(prompt, str) else "input_ids": prompt, **options}
        for index, prompt in enumerate(prompts)
    }
    replies: dict[int, Reply] = {}
    generate_all(url, bodies, len(bodies), timeout, replies.__setitem__)
    return [_trace(replies[index]) for index in bodies]


def _pairs(first: Trace, second: Trace) -> Iterator[tuple[bool, float, float]]:
    """(came from a decode step, one value, the other), for as long as both traces have the same context."""
    for position, (ours, theirs) in enumerate(zip(first.logprobs, second.logprobs, strict=False), 1):
        if first.tokens[position - 1] != second.tokens[position - 1]:
            return
        for token in ours.keys() & theirs.keys():
            yield position > first.prompt_length, ours[token], theirs[token]


def _tilt(pairs: list[tuple[bool, float, float]]) -> float:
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
    return Drift(next(means), next(means), _tilt(pairs), len(pairs))


def load_reference(model: str, trust_remote_code: bool = False) -> Any:
    """The model in transformers, in float32 on the CPU. Eager attention, as the fused kind skips logit caps."""
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    return AutoModelForCausalLM.from_pretrained(model, **options)


def reference_traces(reference: Any, traces: Sequence[Trace]) -> list[Trace]:
    """What transformers gives for the same tokens."""
    import torch

    results = []
    for trace in traces:
        with torch.no_grad():
            rows = (
                reference(torch.tensor([trace.tokens], device=reference.device)).logits[0].float().log_softmax(-1).cpu()
            )
        logprobs = [
            {token: row[token].item() for token in entry} for row, entry in zip(rows, trace.logprobs, strict=False)
        ]
        results.append(Trace(trace.tokens, trace.prompt_length, logprobs))
    return results

"""The requests that `validate` takes log-probabilities from. Each kind reaches code that the others do not."""

from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from ...agreement.miniature import lengths_in
from ...server.client import Client, rank_reports
from ..gsm8k.dataset import Problem
from ..gsm8k.run import Protocol, prompt_for
from . import parity
from .parity import Trace

SHORT, CACHED, LONG, BATCH = "short prompts", "a cached prefix", "a long prompt", "a full batch"
_SHORT_PROMPTS = 7
# The shorter a prefix, the more one lost key weighs.
_PREFIXES = (20, 70, 150, 330)
_AFTER_A_PREFIX = 40
# The long prompt is scored from where it has passed the prefill chunk and every length in the config.
_AFTER_THE_BOUNDARY = 200
_LONGEST_BOUNDARY = 32768
# Past the 128 requests that our decode kernel merges at a time.
_LARGEST_BATCH = 160


@dataclass(frozen=True)
class Limits:
    """What the prompts must cross, and stay within."""

    dtype: str
    chunk: int
    window: int
    longest_request: int
    requests: int
    fp8_kv: bool
    boundaries: dict[str, int] = field(default_factory=dict)
    """The config's other lengths, past which the arithmetic changes."""

    @classmethod
    def of(cls, server_info: dict[str, Any], config: dict[str, Any] | None = None) -> "Limits":
        sites = [site for rank in rank_reports(server_info)[:1] for site in rank.get("sites", ())]
        facts = [site["facts"] for site in sites if site["facts"]]
        dtypes = (*(one["dtype"] for one in facts if "kv_dtype" in one), server_info.get("dtype"), "bfloat16")
        state: dict[str, Any] = next(iter(server_info.get("internal_states", ())), {})
        return cls(
            dtype=next(dtype for dtype in dtypes if dtype in parity.DRIFT_BOUNDS),
            chunk=max(0, server_info.get("chunked_prefill_size") or 0),
            window=max((one.get("window", 0) for one in facts), default=0),
            longest_request=server_info["max_req_input_len"],
            requests=state.get("effective_max_running_requests_per_dp") or _LARGEST_BATCH,
            fp8_kv=any("float8" in one.get("kv_dtype", "") for one in facts),
            boundaries=lengths_in(config or {}),
        )


def has_fp8_activations(ranks: list[dict[str, Any]]) -> bool:
    """SGLang's FP8 layers round their inputs to 8 bits, and ours do not."""
    return any(site["op"] == "fp8_linear" and site["stock"] for rank in ranks for site in rank.get("sites", ()))


def _boundary(limits: Limits, new_tokens: int, gaps: list[str]) -> int:
    """The length from which the long prompt is scored."""
    room = min(_LONGEST_BOUNDARY, limits.longest_request - _AFTER_THE_BOUNDARY - new_tokens - 8)
    lengths = {"prefill chunk": limits.chunk, "sliding window": limits.window} | limits.boundaries
    gaps += [
        f"No prompt is longer than the {name} of {size:,} tokens." for name, size in lengths.items() if size > room
    ]
    return max(1, min(room, max(1024, *(size for size in lengths.values() if size <= room))))


def collect_all(
    client: Client, problems: list[Problem], protocol: Protocol, limits: Limits, gaps: list[str]
) -> dict[str, list[Trace]]:
    """Servers that are to be compared must be given the same `limits`. What no prompt reaches is added to `gaps`."""
    new_tokens, traces = min(24, protocol.max_new_tokens + 1), {}
    text = "".join(f"{prompt_for([], problem)} {problem.answer}\n\n" for problem in problems[:300])
    first, *rest = client.post("/tokenize", {"prompt": text}, protocol.timeout)["tokens"]
    corpus = cycle(rest)

    def prompt(length: int) -> list[int]:
        """The next part of the text. Its first token stays, since many models need a special one there."""
        return [first, *islice(corpus, length - 1)]

    def together(prompts: list[list[int]], scored_from: list[int], steps: int = new_tokens) -> list[Trace]:
        return parity.collect_together(client, prompts, scored_from, steps, protocol.timeout)

    starts = [f"{prompt_for([], problem)} {problem.answer[:40]}" for problem in problems[:_SHORT_PROMPTS]]
    few_shot = prompt_for(problems[: protocol.num_shots], problems[-1])
    traces[SHORT] = parity.collect(client, [*starts, few_shot], new_tokens, protocol.timeout)

    # A server reuses its cache only up to the first token that is scored, so the others read none of it.
    prefixes = [size for size in _PREFIXES if size + _AFTER_A_PREFIX + new_tokens < limits.longest_request]
    prompts = [prompt(size + _AFTER_A_PREFIX) for size in prefixes]
    together([tokens[:size] for tokens, size in zip(prompts, prefixes, strict=True)], [0] * len(prefixes), steps=1)
    traces[CACHED] = together(prompts, prefixes)
    if not any(trace.cached_tokens for trace in traces[CACHED]):
        gaps.append("The server reused no cached prefix, as when its radix cache is off.")

    boundary = _boundary(limits, new_tokens, gaps)
    traces[LONG] = together([prompt(boundary + _AFTER_THE_BOUNDARY)], [boundary])

    batch = [prompt(8 + index % 16) for index in range(min(limits.requests, _LARGEST_BATCH))]
    traces[BATCH] = together(batch, [0] * len(batch), min(8, new_tokens))
    return traces

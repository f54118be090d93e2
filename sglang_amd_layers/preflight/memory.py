"""Whether a model fits a GPU, the budget under which it does, and what would if it does not."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..models.model import heads_split

GIB = 2**30
# SGLang's own budget is kept if it gives this many KV tokens, or the model's whole context.
ENOUGH_TOKENS = 16384
# A hybrid's tokens take a quarter of the room, so more are sought: 32,768, and a tenth for what the estimate misses.
_ENOUGH_HYBRID_TOKENS = 36_000
FEWEST_TOKENS = 1024
# (prefill chunk, requests at once). Each step down gives up some speed for a larger KV pool.
# Requests go first: each chunk costs a pass of launches, and a 16-bit copy of every quantized weight.
_STEPS = ((4096, 64), (2048, 32), (2048, 16), (512, 16))
# Compiled kernels, graphs, library workspaces and the allocator's rounding.
_RUNTIME_BYTES = GIB
ENCODER_BYTES = GIB
# A graph's pool cannot reuse a freed block for a tensor of another size as well as eager code does.
# With this factor, four models' graphs on an H100 came within 0.1 GiB of the estimate.
_GRAPH_SLACK = 4
# Under our budgets, SGLang forms a prompt's log-probabilities this many rows at a time. Its own 2,048 take 4.7 GiB
# with Qwen3.5's vocabulary: in 16 bits, and then twice in float32.
LOGPROB_ROWS, _LOGPROB_BYTES = 256, 10
# SGLang's sampler, which may serve in place of ours, sorts the vocabulary with 64-bit indices.
# Each request also has tables of slots for a whole context.
_SAMPLING_BYTES, _SLOT_TABLE_BYTES = 40, 24
# SGLang starts a hybrid only with this many states, which one request and its cached prefixes use, and one for padding.
_FEWEST_STATES = 6
# (prefill chunk, requests at once) for a hybrid that is short of room. It then keeps only those requests' states.
_HYBRID_STEPS = ((2048, 2), (2048, 1), (512, 1))
# For each token that a step verifies: its logits in 16 bits, and twice in float32.
_VERIFY_BYTES = 10
# Each length of draft has graphs of its own, for the target and the draft. Their activations share one pool.
_DRAFT_GRAPH_BYTES = 48 * 2**20
# What users look for -> bytes per weight, with its scales.
_FORMATS = {"an FP8 checkpoint": 1.0, "a 4-bit checkpoint (AWQ or GPTQ)": 0.52}


@dataclass(frozen=True)
class Needs:
    """Of one rank, in bytes or elements."""

    weight_bytes: float
    loading_bytes: float
    """More than `weight_bytes` where 16-bit weights are quantized after loading."""
    linear_bytes: float
    """The part of `weight_bytes` that a quantized checkpoint would shrink."""
    linear_elements: float
    passing_bytes: float
    """Held for the length of one call: a quantized weight's 16-bit copy, or a vision encoder's work."""
    token_bytes: float
    """One token's activations in a layer."""
    kv_bytes: float
    """One token's keys and values in every layer."""
    fp8_kv: bool
    vocab: int
    context: int
    q_heads: int
    kv_heads: int
    """These two count the heads of all ranks."""
    tp_size: int
    state_bytes: float = 0
    """One request's recurrent state in every layer of a hybrid."""
    graph_bytes: float = 0
    """What the prefill graphs keep for themselves."""
    may_drop_graphs: bool = False
    """Whether they are there by default, and not because the user asked."""
    draft_bytes: float = 0
    """The part of `weight_bytes` that is a draft model's."""
    draft_widths: Sequence[int] = ()
    """Under speculation, the tokens that a step may verify for each request."""
    logprob_rows: int | None = LOGPROB_ROWS
    """None where a whole chunk's log-probabilities are formed at once."""
    default_graph_batch: int | None = None
    """The most requests that have a decode graph under SGLang's own budget, if any have."""


class Given(NamedTuple):
    """What the user has set."""

    fraction: float | None = None
    chunk: int | None = None
    graph_batch: int | None = None
    requests: int | None = None
    tokens: int | None = None
    sizes_states: bool = False
    """Whether any flag sizes a hybrid's pool of states."""


class Fit(NamedTuple):
    fits: bool | None
    kv_tokens: int | None
    budget: dict[str, Any]
    why: list[str]


UNKNOWN = Fit(None, None, {}, [])


def gib(size: float) -> float:
    return round(size / GIB, 3)


def token_bytes(hidden: int, widest: int, itemsize: int) -> int:
    """The widest layer's output and what is made of it, and the residual stream with its copies."""
    return (2 * widest + 6 * hidden) * itemsize


def graph_bytes(sizes: Sequence[int], token_bytes: float, hidden_bytes: int, copy_bytes: float) -> float:
    """The graphs share the largest one's activations and a weight's 16-bit copy. Each keeps its own output."""
    return _GRAPH_SLACK * max(sizes) * token_bytes + copy_bytes + sum(sizes) * hidden_bytes if sizes else 0


def _speculation_bytes(needs: Needs, requests: int) -> float:
    if not needs.draft_widths:
        return 0
    width = statistics.median_high(needs.draft_widths)
    rows = width * (needs.vocab * _VERIFY_BYTES + _GRAPH_SLACK * needs.token_bytes)
    # The graphs' float32 logits are sized for the longest drafts at every size of batch.
    rows += (max(needs.draft_widths) - width) * needs.vocab * 4
    # The target and each of the draft's passes list a request's slots for themselves, at each length.
    tables = 8 * needs.context * sum(min(width, one) + 1 for one in needs.draft_widths)
    return requests * (rows + tables) + _DRAFT_GRAPH_BYTES * len(needs.draft_widths)


def reserve_bytes(needs: Needs, chunk: int, requests: int) -> float:
    """What a server takes beside its weights and KV pool, at a full prefill chunk and a full batch."""
    prefill = chunk * needs.token_bytes + min(chunk, needs.logprob_rows or chunk) * needs.vocab * _LOGPROB_BYTES
    batch = requests * (needs.vocab * _SAMPLING_BYTES + needs.context * _SLOT_TABLE_BYTES)
    return _RUNTIME_BYTES + needs.passing_bytes + prefill + batch + _speculation_bytes(needs, requests)


def _steps(needs: Needs, given: Given) -> Iterator[tuple[dict[str, Any], float]]:
    """The arguments that each step sets, which are never those that the user has, and the reserve that it needs."""
    has_states = needs.state_bytes and not given.sizes_states
    for chunk, batch in (*_STEPS, *(_HYBRID_STEPS if has_states else ())):
        requests = given.requests or max(batch, given.graph_batch or 0)
        budget = {
            "max_mamba_cache_size": (_FEWEST_STATES - 1) * batch if (chunk, batch) in _HYBRID_STEPS else None,
            "chunked_prefill_size": None if given.chunk else chunk,
            "cuda_graph_max_bs_decode": None if given.graph_batch else min(batch, requests),
            "max_running_requests": None if given.requests else requests,
        }
        # A negative size turns chunking off.
        tokens = needs.context if (given.chunk or 0) < 0 else given.chunk or chunk
        chosen = {name: value for name, value in budget.items() if value}
        reserve = reserve_bytes(needs, tokens, requests)
        yield chosen, reserve + needs.graph_bytes
    if needs.graph_bytes and needs.may_drop_graphs:
        yield chosen | {"disable_prefill_cuda_graph": True}, reserve


def _lacks_graphs(needs: Needs, given: Given) -> bool:
    """Under 20 GiB SGLang has graphs for 8 requests, and admits more. On an H100, 32 then take nine times as long."""
    if given.graph_batch or given.requests or needs.default_graph_batch is None:
        return False
    return needs.default_graph_batch < _STEPS[-1][1]


def _best_budget(
    needs: Needs, given: Given, free_bytes: float, tokens_under: Callable[[dict[str, Any]], int]
) -> tuple[dict[str, Any], int]:
    steps = list(_steps(needs, given))
    if given.fraction:
        slack = free_bytes * (1 - given.fraction)
        suited = next((budget for budget, reserve in steps if reserve <= slack), steps[-1][0])
        budget = {} if slack >= 2 * steps[0][1] and not _lacks_graphs(needs, given) else suited
        return budget, tokens_under(budget)
    sought = _ENOUGH_HYBRID_TOKENS if needs.state_bytes else ENOUGH_TOKENS
    usable = min(needs.context, given.tokens or needs.context)
    enough, plenty = min(sought, usable), min(2 * sought, usable)
    best: tuple[dict[str, Any], int] = {}, tokens_under({})
    if best[1] >= enough:
        if not _lacks_graphs(needs, given):
            return best
        # More graphs are not worth a smaller KV pool, or a hybrid's steps, which run fewer requests than have them now.
        enough, steps = best[1], steps[: len(_STEPS)]
    for step, (budget, reserve) in enumerate(steps):
        if needs.weight_bytes + reserve >= free_bytes:
            continue
        budget["mem_fraction_static"] = int(1000 * (1 - reserve / free_bytes)) / 1000
        tokens = tokens_under(budget)
        # The first step gains little speed over the second, so it is taken only with room to spare.
        if tokens >= enough and (step > 0 or tokens >= plenty):
            return budget, tokens
        if tokens > best[1]:
            best = budget, tokens
    return best


def _alternatives(needs: Needs, free_bytes: float) -> Iterator[str]:
    """This checkpoint and each smaller kind, on the fewest GPUs that hold it with a useful KV pool."""
    room = free_bytes - reserve_bytes(needs, *_STEPS[-1])
    rest = needs.weight_bytes - needs.linear_bytes + min(4096, needs.context) * needs.kv_bytes
    rest += _FEWEST_STATES * needs.state_bytes
    sizes = [
        size for size in (1, 2, 4, 8) if size >= needs.tp_size and heads_split(needs.q_heads, needs.kv_heads, size)
    ]
    smaller = [(name, each * needs.linear_elements) for name, each in _FORMATS.items()]
    for name, linear_bytes in [("", needs.linear_bytes), *smaller]:
        size = next((size for size in sizes if (rest + linear_bytes) * needs.tp_size / size <= room), None)
        if size and (linear_bytes < 0.9 * needs.linear_bytes if name else size > needs.tp_size):
            gpus = f"tensor parallelism over {size} such GPUs (--tp-size {size})" if size > needs.tp_size else ""
            yield " with ".join(filter(None, (name, gpus)))


def _state(needs: Needs) -> str:
    return f"Each request also keeps {needs.state_bytes / 2**20:.3g} MiB of recurrent state"


def requests_at_once(needs: Needs, requests: int) -> str:
    return f"{_state(needs)}, so up to {requests:,} run at once. --mamba-full-memory-ratio trades them against tokens."


def _shortfall(needs: Needs, given: Given, free_bytes: float, tokens: int, fewest: int) -> list[str]:
    problem = f"The weights take {needs.weight_bytes / GIB:.1f} GiB of {free_bytes / GIB:.1f}, which leaves "
    problem += (
        f"a KV cache of only {tokens:,} tokens." if tokens else "no room for a KV cache beside what serving needs."
    )
    if needs.state_bytes:
        problem += f" {_state(needs)}, and SGLang wants room for {_FEWEST_STATES} of those."
    fixes = list(_alternatives(needs, free_bytes))
    if needs.loading_bytes > max(needs.weight_bytes, free_bytes - _RUNTIME_BYTES):
        problem = f"The weights are loaded in 16 bits first, which takes {needs.loading_bytes / GIB:.1f} GiB."
        fixes.insert(0, "a checkpoint that is already quantized")
    elif 2 * tokens >= fewest and not needs.fp8_kv:
        fixes.insert(0, "an FP8 KV cache (--kv-cache-dtype fp8_e4m3)")
    elif needs.weight_bytes + reserve_bytes(needs, *_STEPS[-1]) + fewest * needs.kv_bytes < free_bytes and any(given):
        fixes.insert(0, "leaving out the flags that set the memory fraction, batch and prefill chunk")
    return [problem, f"What would fit: {'; '.join(fixes or ['a smaller model, or GPUs with more memory'])}."]


def fit(
    needs: Needs, given: Given, free_bytes: float, tokens_under: Callable[[dict[str, Any]], int], may_choose: bool
) -> Fit:
    """`tokens_under` gives the size of the KV pool if these of SGLang's arguments are set."""
    budget, tokens = _best_budget(needs, given, free_bytes, tokens_under) if may_choose else ({}, tokens_under({}))
    fewest = min(FEWEST_TOKENS, needs.context, max(1, (given.tokens or 2 * FEWEST_TOKENS) // 2))
    if tokens < fewest or needs.loading_bytes > free_bytes:
        return Fit(False, tokens, {}, _shortfall(needs, given, free_bytes, tokens, fewest))
    why = []
    if tokens < needs.context and not given.tokens:
        why.append(f"A request can have about {tokens:,} tokens, of the {needs.context:,} that the model allows.")
        if not needs.fp8_kv:
            why.append("An FP8 KV cache (--kv-cache-dtype fp8_e4m3) would hold twice as many, a little less exactly.")
    return Fit(True, tokens, budget, why)


def as_flags(budget: dict[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in budget.items())
    return " ".join(flags)

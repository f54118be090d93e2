"""The calls that attention is checked and timed on, and its float64 oracle, which shares no code with the routes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...routing.examples import PREFILL_TOKENS, Arguments, Examples, Tensors

# A longer window is not cut by any example, whose pool would take gigabytes.
_LONGEST_WINDOW = 32768
# Bounds the memory of one step of the oracle.
_SCORES_AT_ONCE = 2**25


def _pool(make: Tensors, lengths: Sequence[int], kv_heads: int, head: int, value_head: int, latent: bool) -> Arguments:
    """In a `latent` pool, as in MLA's, each value is the start of its key."""
    indices = {"kv_indptr": make.indptr(lengths), "kv_indices": make.slots(sum(lengths))}
    caches = make.caches(sum(lengths), kv_heads, head, value_head)
    return caches | indices | ({"v_cache": caches["k_cache"][..., :value_head]} if latent else {})


def _options(
    make: Tensors, q_heads: int, window: int = 0, logit_cap: float = 0, sinks: str | None = None, causal: bool = True
) -> Arguments:
    """`sinks` names their dtype."""
    options: Arguments = {name: value for name, value in (("window", window), ("logit_cap", logit_cap)) if value}
    options |= {} if causal else {"causal": False}
    return options | ({"sinks": make.random(q_heads, dtype=getattr(torch, sinks))} if sinks else {})


def decode_at(
    make: Tensors, lengths: Sequence[int], q_heads: int, kv_heads: int, head: int, value_head: int = 0,
    latent: bool = False, **options: Any,
) -> Arguments:  # fmt: skip
    q = make.random(len(lengths), q_heads, head)
    pool = _pool(make, lengths, kv_heads, head, value_head or head, latent)
    return {"q": q} | pool | _options(make, q_heads, **options)


def extend_at(
    make: Tensors, new: Sequence[int], prefixes: Sequence[int], q_heads: int, kv_heads: int, head: int,
    value_head: int = 0, latent: bool = False, **options: Any,
) -> Arguments:  # fmt: skip
    shapes = {"q": (q_heads, head), "k": (kv_heads, head), "v": (kv_heads, value_head or head)}
    fresh = {name: make.random(sum(new), *shape) for name, shape in shapes.items()}
    fresh["qo_indptr"] = make.indptr(new, torch.int64)
    pool = _pool(make, prefixes, kv_heads, head, value_head or head, latent)
    return fresh | pool | _options(make, q_heads, **options)


def _edges(length: int, oldest_seen: int) -> set[int]:
    """The cached keys that an error of one would lose or let in: the first, the last, and the window's edge."""
    return {at for at in (0, length - 1, oldest_seen - 1, oldest_seen) if 0 <= at < length}


def _telling(make: Tensors, arguments: Arguments) -> Arguments:
    """Makes every option change the answer. Scores get a spread of 2, as in a trained model, and then reach a cap."""
    q, head = arguments["q"], arguments["q"].shape[-1]
    scale, k_scale = 2 * head**-0.5 * max(1, arguments.get("logit_cap", 0) / 50), 0.5
    if make.has_values:
        # With this, a key's first channel is added to its score. Each edge then weighs about as much as all the rest.
        # MLA's values start with that channel, so there it is the last, or the edges would outweigh the result.
        channel = 0 if head == arguments["v_cache"].shape[-1] else -1
        q[..., channel] = 1 / scale
        bounds, window = arguments["kv_indptr"].tolist(), arguments.get("window", 0)
        added = arguments["k_cache"][..., channel].float()
        for begin, end in pairwise(bounds):
            # Decode's own key is in the cache, and extend's is not.
            oldest_seen = end - begin - window + ("k" in arguments) if window else 0
            slots = arguments["kv_indices"][[begin + at for at in _edges(end - begin, oldest_seen)]]
            added[slots] = (math.log(end - begin + 1) + 2) / k_scale
        arguments["k_cache"][..., channel].copy_(added)
        if "sinks" in arguments:
            arguments["sinks"] += 6
    return arguments | {"scale": scale, "k_scale": k_scale, "v_scale": 4.0}


def _one_long_request(make: Tensors, rows: int) -> list[int]:
    # The others have just under a quarter, so that none is a whole number of tiles.
    return [make.context] + [make.context * 1000 // 4096] * (rows - 1)


def _decode(make: Tensors, rows: int, **facts: Any) -> Arguments:
    return _telling(make, decode_at(make, _one_long_request(make, rows), **facts))


def _trees(make: Tensors, tokens: int, prefixes: Sequence[int]) -> Arguments:
    """As SGLang lays them out, with a column for each key of the prefix. Each request's tree has another shape."""
    rows = []
    for request, prefix in enumerate(prefixes):
        ancestors = torch.eye(tokens, dtype=torch.uint8)
        for node in range(1, tokens):
            ancestors[node] |= ancestors[(node - 1) // (2 + request % 3)]
        rows.append(F.pad(ancestors, (prefix, 0), value=1).flatten())
    return {"tree_mask": torch.cat(rows).to(make.device), "tree_indptr": make.indptr([*map(len, rows)], torch.int64)}


def drafts_at(make: Tensors, prefixes: Sequence[int], drafts: int, tree: bool = False, **facts: Any) -> Arguments:
    """A step that verifies `drafts` tokens for each request."""
    arguments = extend_at(make, [drafts] * len(prefixes), prefixes, **facts) | {"draft_tokens": drafts}
    return arguments | (_trees(make, drafts, prefixes) if tree else {})


def _extend(make: Tensors, rows: int, **facts: Any) -> Arguments:
    """`rows` counts requests that verify drafts, and otherwise tokens, of which a few are a turn in a long chat."""
    if "drafts" in facts:
        return _telling(make, drafts_at(make, _one_long_request(make, rows), **facts))
    prefixes = [0, 0, rows] if 4 * rows > make.context else [2 * make.context, 0, make.context]
    return _telling(make, extend_at(make, [rows // 2, rows // 4, rows // 4], prefixes, **facts))


def _crowd(make: Tensors, window: int) -> list[int]:
    """Cached lengths: many short requests, an empty one among them, and then one that is longer than the window.

    Our kernels search 256 requests at a time and merge 128, and AITER's merges 16,384 keys at a time.
    """
    requests, longest = (44, 4200) if make.is_shrunk else (300, 17000)
    return [(17 + 73 * index) % 90 for index in range(requests)] + [max(longest, min(window, _LONGEST_WINDOW) + 100)]


def _with_a_loud_head(make: Tensors, arguments: Arguments) -> Arguments:
    """Its scores pass 100, where an exponential overflows. Float32 results would show the rounding of such scores."""
    if make.has_values and make.dtype.itemsize == 2:
        arguments["q"][::2, -1, 1:-1] *= 32
    return arguments


def _decode_stress(make: Tensors, **facts: Any) -> Arguments:
    arguments = _telling(make, decode_at(make, _crowd(make, facts.get("window", 0)), **facts))
    # Slot 0 takes the writes of padding, and may hold anything.
    for cache in (arguments["k_cache"], arguments["v_cache"]) if make.has_values else ():
        cache[0].copy_(torch.full(cache.shape[1:], torch.nan))
    return _with_a_loud_head(make, arguments)


def _extend_stress(make: Tensors, **facts: Any) -> Arguments:
    window = facts.get("window", 0)
    prefixes = _crowd(make, window)
    if "drafts" in facts:
        # Few enough requests for the long one to be split.
        return _with_a_loud_head(make, _telling(make, drafts_at(make, prefixes[:12] + prefixes[-1:], **facts)))
    new = [1 + index % 3 for index in range(len(prefixes))]
    # The first request's new tokens outrun the window too, where that is not too long to work out.
    new[0] = 200 + (window if window <= 2 * make.context else 0)
    return _with_a_loud_head(make, _telling(make, extend_at(make, new, prefixes, **facts)))


# AITER takes none of these head sizes, so they cost no builds of its kernels.
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"q_heads": 3, "kv_heads": 1, "head": 160, "window": 50, "logit_cap": 50.0, "sinks": "float32"},
    {"q_heads": 2, "kv_heads": 1, "head": 32, "kv_dtype": "float8_e4m3fnuz"},
    {"q_heads": 2, "kv_heads": 2, "head": 192, "kv_dtype": "float8_e5m2"},
    {"q_heads": 2, "kv_heads": 1, "head": 48, "value_head": 32, "latent": True},
)


def _one_request(q: Tensor, keys: Tensor, values: Tensor, arguments: Arguments) -> Iterator[Tensor]:
    """The queries stand at the last positions of `keys`. Yields [tokens, q_heads, d], some tokens at a time."""
    (tokens, q_heads, head), (length, kv_heads, _) = q.shape, keys.shape
    window, cap, sinks = (arguments.get(name) for name in ("window", "logit_cap", "sinks"))
    key_at = torch.arange(length, device=q.device)
    step = max(1, _SCORES_AT_ONCE // (q_heads * max(1, length)))
    for first in range(0, tokens, step):
        part = q[first : first + step].double().reshape(-1, kv_heads, q_heads // kv_heads, head)
        query_at = torch.arange(len(part), device=q.device)[:, None, None, None] + first + length - tokens
        scores = torch.einsum("thgd,khd->thgk", part, keys) * (arguments.get("scale") or head**-0.5)
        scores = cap * (scores / cap).tanh() if cap else scores
        seen = (key_at <= query_at) & (key_at > query_at - (window or length))
        scores = torch.where(seen, scores, -torch.inf) if arguments.get("causal", True) else scores
        log_mass = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_mass = log_mass.logaddexp(sinks.double().view(kv_heads, -1, 1))
        yield torch.einsum("thgk,khd->thgd", (scores - log_mass).exp(), values).flatten(1, 2)


def _cached(arguments: Arguments) -> Iterator[tuple[Tensor, Tensor]]:
    """Each request's keys and values."""
    keys, values = (arguments[f"{name}_cache"].double() * arguments.get(f"{name}_scale", 1) for name in "kv")
    for slots in arguments["kv_indices"].split(arguments["kv_indptr"].diff().tolist()):
        yield keys[slots], values[slots]


def _decode_oracle(arguments: Arguments) -> Tensor:
    requests = zip(arguments["q"].split(1), _cached(arguments), strict=True)
    return torch.cat([part for q, cached in requests for part in _one_request(q, *cached, arguments)])


def _extend_oracle(arguments: Arguments) -> Tensor:
    fresh = (arguments[name].split(arguments["qo_indptr"].diff().tolist()) for name in "qkv")
    parts: list[Tensor] = []
    for request, (q, k, v, (keys, values)) in enumerate(zip(*fresh, _cached(arguments), strict=True)):
        # (queries, the new tokens that end in them). A node of a tree is the end of the chain of its ancestors.
        chains: Iterable[tuple[Tensor, Tensor | slice]] = [(q, slice(None))]
        if arguments.get("tree_mask") is not None:
            begin, end = arguments["tree_indptr"][request : request + 2]
            chains = zip(q.split(1), arguments["tree_mask"][begin:end].view(len(q), -1)[:, -len(q) :] != 0, strict=True)
        for last, own in chains:
            seen = torch.cat([keys, k[own].double()]), torch.cat([values, v[own].double()])
            parts += _one_request(last, *seen, arguments)
    return torch.cat(parts)


DECODE_EXAMPLES = Examples(
    _decode, decode_rows=(1, 6, 13, 40), prefill_rows=(), timed=True, oracle=_decode_oracle, stress_case=_decode_stress,
    options=_OPTIONS,
)  # fmt: skip
EXTEND_EXAMPLES = Examples(
    _extend, decode_rows=(1, 13), prefill_rows=(PREFILL_TOKENS, 128), timed=True, oracle=_extend_oracle,
    stress_case=_extend_stress,
    options=(
        *_OPTIONS, {"q_heads": 2, "kv_heads": 2, "head": 80, "causal": False},
        _OPTIONS[0] | {"head": 32, "drafts": 7, "tree": True},
    ),
)  # fmt: skip

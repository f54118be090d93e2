"""Attention in float64, from its definition. It shares no code with the routes that are held to it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...routing.examples import Arguments

# Bounds the memory of one step's scores.
_SCORES_AT_ONCE = 2**25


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


def decode(arguments: Arguments) -> Tensor:
    requests = zip(arguments["q"].split(1), _cached(arguments), strict=True)
    return torch.cat([part for q, cached in requests for part in _one_request(q, *cached, arguments)])


def extend(arguments: Arguments) -> Tensor:
    fresh = (arguments[name].split(arguments["qo_indptr"].diff().tolist()) for name in "qkv")
    parts: list[Tensor] = []
    for q, k, v, (keys, values) in zip(*fresh, _cached(arguments), strict=True):
        parts += _one_request(q, torch.cat([keys, k.double()]), torch.cat([values, v.double()]), arguments)
    return torch.cat(parts)

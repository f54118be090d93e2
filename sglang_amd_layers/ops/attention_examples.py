"""The calls that attention is checked and timed on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..examples import Arguments, Build, Examples, Tensors
from ..machine import Machine


def _pool(make: Tensors, lengths: Sequence[int], kv_heads: int, head: int) -> Arguments:
    indices = {"kv_indptr": make.indptr(lengths), "kv_indices": make.slots(sum(lengths))}
    return make.caches(sum(lengths), kv_heads, head) | indices


def _options(make: Tensors, q_heads: int, window: int = 0, logit_cap: float = 0, sinks: str | None = None) -> Arguments:
    """`sinks` names their dtype."""
    options: Arguments = {name: value for name, value in (("window", window), ("logit_cap", logit_cap)) if value}
    return options | ({"sinks": make.random(q_heads, dtype=getattr(torch, sinks))} if sinks else {})


def decode_at(
    make: Tensors, lengths: Sequence[int], q_heads: int, kv_heads: int, head: int, **options: Any
) -> Arguments:
    q = make.random(len(lengths), q_heads, head)
    return {"q": q} | _pool(make, lengths, kv_heads, head) | _options(make, q_heads, **options)


def extend_at(
    make: Tensors, new: Sequence[int], prefixes: Sequence[int], q_heads: int, kv_heads: int, head: int, **options: Any
) -> Arguments:
    fresh = {name: make.random(sum(new), q_heads if name == "q" else kv_heads, head) for name in "qkv"}
    fresh["qo_indptr"] = make.indptr(new, torch.int64)
    return fresh | _pool(make, prefixes, kv_heads, head) | _options(make, q_heads, **options)


def _decode(make: Tensors, rows: int, **facts: Any) -> Arguments:
    # Just under a quarter, so that no request is a whole number of tiles.
    return decode_at(make, [make.context] + [make.context * 1000 // 4096] * (rows - 1), **facts)


def _extend(make: Tensors, rows: int, **facts: Any) -> Arguments:
    return extend_at(make, [rows // 2, rows // 4, rows // 4], [0, 0, rows], **facts)


def _unwritten_slots(make: Tensors, facts: Mapping[str, Any]) -> Arguments:
    arguments = decode_at(make, [17, 0, 3], **facts)
    for cache in (arguments["k_cache"], arguments["v_cache"]):
        cache[0].copy_(torch.full(cache.shape[1:], torch.nan))
    return arguments


def _decode_faults(machine: Machine, facts: Mapping[str, Any]) -> Iterator[tuple[str, Build]]:
    yield "NaN in slot 0, empty request", partial(_unwritten_slots, facts=facts)


DECODE_EXAMPLES = Examples(_decode, prefill_rows=(), timed=True, faults=_decode_faults)
EXTEND_EXAMPLES = Examples(_extend, decode_rows=(), timed=True)

"""Attention, RoPE and the KV write in plain torch."""

import torch
import torch.nn.functional as F

from ..reference import wide
from .softmax import Scoring

# Bounds the score matrix of a long prompt.
_QUERIES_AT_ONCE = 256


def qk_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    neox: bool,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    eps: float,
    v: torch.Tensor | None,
    k_cache: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor | None,
    shift: float = 0.0,
    norm_v: bool = False,
    axes: torch.Tensor | None = None,
) -> None:
    rotated = cos_sin.shape[1]
    angles = cos_sin[positions] if axes is None else cos_sin.gather(0, positions[axes.repeat(2)].T.long())
    cos, sin = angles.unsqueeze(1).chunk(2, dim=-1)
    low, high = (
        (slice(rotated // 2), slice(rotated // 2, rotated)) if neox else (slice(0, rotated, 2), slice(1, rotated, 2))
    )
    for heads, weight in ((q, q_weight), (k, k_weight)):
        values = wide(heads)
        if weight is not None:
            values = F.rms_norm(values, weight.shape, weight.to(values.dtype) + shift, eps)
            heads[..., rotated:] = values[..., rotated:]
        first, second = values[..., low], values[..., high]
        heads[..., low], heads[..., high] = first * cos - second * sin, second * cos + first * sin
    if norm_v and v is not None:
        v.copy_(F.rms_norm(wide(v), v.shape[-1:], eps=eps))
    if slots is not None:
        assert v is not None and k_cache is not None and v_cache is not None
        store_kv(k, v, k_cache, v_cache, slots)


def store_kv(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    # Skipping a negative slot would need a host sync, so it goes to slot 0, which SGLang keeps for padding.
    slots = slots.clamp(min=0)
    k_cache[slots] = k
    v_cache[slots] = v


def gather(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """cache[slots], which torch does not implement for every FP8 format."""
    return cache.view(torch.uint8)[slots].view(cache.dtype) if cache.itemsize == 1 else cache[slots]


def _attend(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring, ancestors: torch.Tensor | None = None
) -> torch.Tensor:
    """The queries stand at the last positions of `keys`. In a tree, `ancestors` has a row for each, over all keys."""
    grouped = q.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scoring.scale
    if scoring.logit_cap:
        scores = torch.tanh(scores / scoring.logit_cap) * scoring.logit_cap
    positions = torch.arange(len(keys), device=q.device)
    age = positions[len(keys) - len(q) :, None] - positions
    if ancestors is not None:
        age = torch.where(ancestors & (age >= 0), ancestors.sum(1, keepdim=True) - ancestors.cumsum(1), -1)
    if scoring.causal:
        scores = scores.masked_fill((age < 0) | (age >= (scoring.window or len(keys))), -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.to(q.dtype).view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1, 2)


def _cached(
    k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor, scoring: Scoring, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    return gather(k_cache, slots).to(dtype) * scoring.k_scale, gather(v_cache, slots).to(dtype) * scoring.v_scale


def decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    bounds = indptr.tolist()
    for row, query in enumerate(wide(q)):
        slots = indices[bounds[row] : bounds[row + 1]]
        out[row] = (
            _attend(query[None], *_cached(k_cache, v_cache, slots, scoring, query.dtype), scoring)[0]
            if len(slots)
            else 0
        )


def extend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    indices: torch.Tensor,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    q = wide(q)
    tokens, bounds = qo_indptr.tolist(), kv_indptr.tolist()
    for request in range(len(tokens) - 1):
        begin, end = tokens[request : request + 2]
        keys, values = _cached(k_cache, v_cache, indices[bounds[request] : bounds[request + 1]], scoring, q.dtype)
        keys, values = torch.cat([keys, k[begin:end].to(q.dtype)]), torch.cat([values, v[begin:end].to(q.dtype)])
        # Largest first, so that the allocator can reuse its blocks. Growing ones filled 80 GB at 16,384 tokens.
        for start in reversed(range(begin, end, _QUERIES_AT_ONCE)):
            stop = min(start + _QUERIES_AT_ONCE, end)
            seen = len(keys) - (end - stop) * scoring.causal
            ancestors = None
            if tree := scoring.tree:
                rows = tree.mask[tree.indptr[request] : tree.indptr[request + 1]].view(end - begin, -1) != 0
                own = rows[start - begin : stop - begin, begin - end :]
                ancestors = F.pad(own, (len(keys) - (end - begin), 0), value=True)[:, :seen]
            out[start:stop] = _attend(q[start:stop], keys[:seen], values[:seen], scoring, ancestors)


def delta_step(
    qkv: torch.Tensor,
    z: torch.Tensor,
    x: torch.Tensor,
    ba_weight: torch.Tensor | None,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    gain: torch.Tensor,
    eps: float,
    states: torch.Tensor,
    slots: torch.Tensor,
    out: torch.Tensor,
) -> None:
    _, v_heads, value_head, head = states.shape
    k_width, is_live = (qkv.shape[1] - v_heads * value_head) // 2, slots >= 0
    b, a = (wide(x) if ba_weight is None else wide(x) @ wide(ba_weight).T).chunk(2, dim=1)
    decay = (-wide(a_log).exp() * F.softplus(a + dt_bias)).exp()

    q_and_k, v = wide(qkv).split([2 * k_width, v_heads * value_head], dim=1)
    q_and_k = q_and_k.unflatten(1, (-1, head))
    q_and_k = q_and_k * (q_and_k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = q_and_k.repeat_interleave(v_heads * head // k_width, dim=1).chunk(2, dim=1)

    state = wide(states[slots]) * decay[..., None, None]
    surprise = v.unflatten(1, (v_heads, -1)) - (state * k[:, :, None]).sum(-1)
    state += (b.sigmoid()[..., None] * surprise)[..., None] * k[:, :, None]
    states[slots[is_live]] = state[is_live].to(states.dtype)

    read = (state * q[:, :, None]).sum(-1) * head**-0.5
    normed = F.rms_norm(read, (value_head,), wide(gain), eps).flatten(1)
    out.copy_((normed * F.silu(wide(z))).where(is_live[:, None], 0))

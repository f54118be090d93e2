"""Plain torch twins of the kernels. They compute in float32, or in float64 when given it."""

import torch
import torch.nn.functional as F

from .attention.softmax import Scoring
from .norm import PLAIN, NormForm
from .quantization.integers import unpack

# Bounds the score matrix of a long prompt.
_QUERIES_AT_ONCE = 256


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None, form: NormForm = PLAIN
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    values = _wide(x) if residual is None else _wide(x) + _wide(residual)
    values = _wide(values.to(x.dtype)) if form.rounds_sum else values
    normed = values * torch.rsqrt(values[..., : form.measured or None].square().mean(-1, keepdim=True) + eps)
    normed = _wide(normed.to(x.dtype)) if form.rounds_before_gain else normed
    out = (normed * (_wide(weight) + form.shift)).to(x.dtype).contiguous()
    return out if residual is None else (out, values.to(x.dtype).contiguous())


def activated(gate: torch.Tensor, kind: str) -> torch.Tensor:
    return F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none")


def act_and_mul(x: torch.Tensor, kind: str, out: torch.Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    torch.mul(activated(gate, kind), up, out=out)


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
        values = _wide(heads)
        if weight is not None:
            values = F.rms_norm(values, weight.shape, weight.to(values.dtype) + shift, eps)
            heads[..., rotated:] = values[..., rotated:]
        first, second = values[..., low], values[..., high]
        heads[..., low], heads[..., high] = first * cos - second * sin, second * cos + first * sin
    if norm_v and v is not None:
        v.copy_(F.rms_norm(_wide(v), v.shape[-1:], eps=eps))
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


def dequantize(weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    rows, columns = (
        torch.arange(size, device=weight.device) // side for size, side in zip(weight.shape, block, strict=True)
    )
    return (weight.to(torch.promote_types(dtype, torch.float32)) * scale[rows][:, columns]).to(dtype)


def dequantize_integers(
    weight: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, bits: int, dtype: torch.dtype
) -> torch.Tensor:
    codes = unpack(weight, bits).unflatten(1, (len(scale), -1))
    codes -= 2 ** (bits - 1) if zero is None else zero.T[..., None]
    return codes.to(torch.promote_types(dtype, torch.float32)).mul_(scale.T[..., None]).flatten(1).to(dtype)


def gather(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """cache[slots], which torch does not implement for every FP8 format."""
    return cache.view(torch.uint8)[slots].view(cache.dtype) if cache.itemsize == 1 else cache[slots]


def _attend(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """The queries stand at the last positions of `keys`."""
    grouped = q.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scoring.scale
    if scoring.logit_cap:
        scores = torch.tanh(scores / scoring.logit_cap) * scoring.logit_cap
    positions = torch.arange(len(keys), device=q.device)
    age = positions[len(keys) - len(q) :, None] - positions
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
    for row, query in enumerate(_wide(q)):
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
    q = _wide(q)
    tokens, bounds = qo_indptr.tolist(), kv_indptr.tolist()
    for request in range(len(tokens) - 1):
        begin, end = tokens[request : request + 2]
        keys, values = _cached(k_cache, v_cache, indices[bounds[request] : bounds[request + 1]], scoring, q.dtype)
        keys, values = torch.cat([keys, k[begin:end].to(q.dtype)]), torch.cat([values, v[begin:end].to(q.dtype)])
        # Largest first, so that the allocator can reuse its blocks. Growing ones filled 80 GB at 16,384 tokens.
        for start in reversed(range(begin, end, _QUERIES_AT_ONCE)):
            stop = min(start + _QUERIES_AT_ONCE, end)
            seen = len(keys) - (end - stop) * scoring.causal
            out[start:stop] = _attend(q[start:stop], keys[:seen], values[:seen], scoring)

"""Rotary embedding in place, with the per-head q/k norm before it and the KV write after it, where asked."""

import torch
import triton
import triton.language as tl

_HEADS = 8


@triton.jit
def _rotate_heads(
    start: tl.tensor, head_offsets: tl.tensor, mask: tl.tensor, pairs: tl.tuple, live: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, eps: tl.tensor, HALF: tl.constexpr,
) -> tl.tuple:
    low_at, high_at = pairs
    low = tl.load(start + head_offsets + low_at, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(start + head_offsets + high_at, mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        low_gain = tl.load(weight + low_at, mask=live, other=0.0).to(tl.float32)
        high_gain = tl.load(weight + high_at, mask=live, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + eps)[:, None]
        low *= inverse_rms * low_gain
        high *= inverse_rms * high_gain
    new_low = low * cos - high * sin
    new_high = high * cos + low * sin
    tl.store(start + head_offsets + low_at, new_low, mask=mask)
    tl.store(start + head_offsets + high_at, new_high, mask=mask)
    return new_low, new_high


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _qk_rope(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    k_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache: tl.tensor, v_cache_strides: tl.tuple, slots: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, NEOX: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    q_blocks: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    blocks: tl.constexpr = q_blocks + (K_HEADS + HEADS - 1) // HEADS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    pair = tl.arange(0, PAIRS)[None, :]
    live = pair < HALF
    if NEOX:
        pairs = (pair, pair + HALF)
    else:
        pairs = (2 * pair, 2 * pair + 1)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pair
    cos = tl.load(angles, mask=live, other=0.0).to(tl.float32)
    sin = tl.load(angles + HALF, mask=live, other=0.0).to(tl.float32)

    if block < q_blocks:
        heads = (block * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
        mask = (heads < Q_HEADS) & live
        _rotate_heads(q + token * q_strides[0], heads * q_strides[1], mask, pairs, live, cos, sin, q_weight, eps, HALF)
    else:
        heads = ((block - q_blocks) * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
        mask = (heads < K_HEADS) & live
        if slots is not None:
            slot = tl.load(slots + token).to(tl.int64)
            values = v + token * v_strides[0] + heads * v_strides[1]
            low_values = tl.load(values + pairs[0], mask=mask)
            high_values = tl.load(values + pairs[1], mask=mask)
        keys = _rotate_heads(
            k + token * k_strides[0], heads * k_strides[1], mask, pairs, live, cos, sin, k_weight, eps, HALF
        )
        if slots is not None:
            mask &= slot >= 0
            key_slot = k_cache + slot * k_cache_strides[0] + heads * k_cache_strides[1]
            value_slot = v_cache + slot * v_cache_strides[0] + heads * v_cache_strides[1]
            tl.store(key_slot + pairs[0], keys[0], mask=mask)
            tl.store(key_slot + pairs[1], keys[1], mask=mask)
            tl.store(value_slot + pairs[0], low_values, mask=mask)
            tl.store(value_slot + pairs[1], high_values, mask=mask)


def _with_strides(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    return tensor, None if tensor is None else tensor.stride()[:2]


def launch_qk_rope(
    q: torch.Tensor, k: torch.Tensor, cos_sin: torch.Tensor, positions: torch.Tensor, neox: bool,
    q_weight: torch.Tensor | None, k_weight: torch.Tensor | None, eps: float,
    v: torch.Tensor | None, k_cache: torch.Tensor | None, v_cache: torch.Tensor | None, slots: torch.Tensor | None,
) -> None:
    """The norm and the KV write need the whole head to be rotated."""
    half = cos_sin.shape[1] // 2
    blocks = triton.cdiv(q.shape[1], _HEADS) + triton.cdiv(k.shape[1], _HEADS)
    _qk_rope[(len(q) * blocks,)](
        *_with_strides(q), *_with_strides(k), *_with_strides(v), q_weight, k_weight, eps, cos_sin, positions,
        *_with_strides(k_cache), *_with_strides(v_cache), slots,
        q.shape[1], k.shape[1], half, triton.next_power_of_2(half), neox, _HEADS, num_warps=1 if half <= 32 else 2,
    )

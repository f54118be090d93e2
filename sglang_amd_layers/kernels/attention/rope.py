"""Rotary embedding in place, with the per-head q/k norm before it and the KV write after it, where asked."""

import torch
import triton
import triton.language as tl

# A program takes up to eight heads, and fewer where they would not fit its registers.
_HEADS, _VALUES = 8, 1024


@triton.jit
def _load_heads(starts: tl.tensor, parts: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """The first and the second of each rotated pair, and the rest of the head."""
    low = tl.load(starts + parts[0], mask=masks[0], other=0.0).to(tl.float32)
    high = tl.load(starts + parts[1], mask=masks[0], other=0.0).to(tl.float32)
    return low, high, tl.load(starts + parts[2], mask=masks[1], other=0.0).to(tl.float32)


@triton.jit
def _store_heads(starts: tl.tensor, parts: tl.tuple, masks: tl.tuple, heads: tl.tuple) -> None:
    tl.store(starts + parts[0], heads[0], mask=masks[0])
    tl.store(starts + parts[1], heads[1], mask=masks[0])
    tl.store(starts + parts[2], heads[2], mask=masks[1])


@triton.jit
def _normed(heads: tl.tuple, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    low, high, rest = heads
    inverse_rms = tl.rsqrt((tl.sum(low * low + high * high, axis=1) + tl.sum(rest * rest, axis=1)) / HEAD + eps)
    return low * inverse_rms[:, None], high * inverse_rms[:, None], rest * inverse_rms[:, None]


@triton.jit
def _rotate_heads(
    starts: tl.tensor, parts: tl.tuple, live: tl.tuple, real: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    weight: tl.tensor, eps: tl.tensor, shift: tl.tensor, HEAD: tl.constexpr,
) -> tl.tuple:
    masks = real & live[0], real & live[1]
    low, high, rest = _load_heads(starts, parts, masks)
    if weight is not None:
        gains = _load_heads(weight, parts, live)
        low, high, rest = _normed((low, high, rest), eps, HEAD)
        low, high, rest = low * (gains[0] + shift), high * (gains[1] + shift), rest * (gains[2] + shift)
    turned = low * cos - high * sin, high * cos + low * sin, rest
    _store_heads(starts, parts, masks, turned)
    return turned


@triton.jit(do_not_specialize=["axis_stride"], do_not_specialize_on_alignment=["positions", "slots"])
def _qk_rope(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, shift: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, axis_stride: tl.tensor, axes: tl.tensor,
    k_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache: tl.tensor, v_cache_strides: tl.tuple, slots: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, NEOX: tl.constexpr, NORM_V: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:
    q_blocks: tl.constexpr = (Q_HEADS + BLOCK_H - 1) // BLOCK_H
    blocks: tl.constexpr = q_blocks + (K_HEADS + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    pair, rest = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, REST)[None, :]
    live = pair < HALF, (rest < HEAD) & (HEAD > 2 * HALF)
    parts = (pair, pair + HALF, rest) if NEOX else (2 * pair, 2 * pair + 1, rest)
    if axes is not None:
        positions += tl.load(axes + pair, mask=live[0], other=0) * axis_stride
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pair
    cos = tl.load(angles, mask=live[0], other=0.0).to(tl.float32)
    sin = tl.load(angles + HALF, mask=live[0], other=0.0).to(tl.float32)

    if block < q_blocks:
        heads = (block * BLOCK_H + tl.arange(0, BLOCK_H))[:, None].to(tl.int64)
        queries = q + token * q_strides[0] + heads * q_strides[1]
        _rotate_heads(queries, parts, live, heads < Q_HEADS, cos, sin, q_weight, eps, shift, HEAD)
    else:
        heads = ((block - q_blocks) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None].to(tl.int64)
        real = heads < K_HEADS
        masks = real & live[0], real & live[1]
        if slots is not None:
            slot = tl.load(slots + token).to(tl.int64)
        if v is not None:
            v_starts = v + token * v_strides[0] + heads * v_strides[1]
            values = _load_heads(v_starts, parts, masks)
        k_starts = k + token * k_strides[0] + heads * k_strides[1]
        keys = _rotate_heads(k_starts, parts, live, real, cos, sin, k_weight, eps, shift, HEAD)
        if NORM_V:
            values = _normed(values, eps, HEAD)
            _store_heads(v_starts, parts, masks, values)
        if slots is not None:
            masks = masks[0] & (slot >= 0), masks[1] & (slot >= 0)
            _store_heads(k_cache + slot * k_cache_strides[0] + heads * k_cache_strides[1], parts, masks, keys)
            _store_heads(v_cache + slot * v_cache_strides[0] + heads * v_cache_strides[1], parts, masks, values)


def _with_strides(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    return tensor, None if tensor is None else tensor.stride()[:2]


def launch_qk_rope(
    q: torch.Tensor, k: torch.Tensor, cos_sin: torch.Tensor, positions: torch.Tensor, neox: bool,
    q_weight: torch.Tensor | None, k_weight: torch.Tensor | None, eps: float,
    v: torch.Tensor | None, k_cache: torch.Tensor | None, v_cache: torch.Tensor | None, slots: torch.Tensor | None,
    shift: float = 0.0, norm_v: bool = False, axes: torch.Tensor | None = None,
) -> None:
    half = cos_sin.shape[1] // 2
    # RoPE alone leaves the rest of a head unread.
    head = 2 * half if q_weight is None and k_weight is None and v is None else q.shape[2]
    heads = max(1, min(_HEADS, _VALUES // triton.next_power_of_2(head)))
    blocks = triton.cdiv(q.shape[1], heads) + triton.cdiv(k.shape[1], heads)
    _qk_rope[(len(q) * blocks,)](
        *_with_strides(q), *_with_strides(k), *_with_strides(v), q_weight, k_weight, eps, shift, cos_sin,
        positions, positions.stride(0), axes, *_with_strides(k_cache), *_with_strides(v_cache), slots,
        Q_HEADS=q.shape[1], K_HEADS=k.shape[1], HEAD=head, HALF=half, PAIRS=triton.next_power_of_2(half),
        REST=triton.next_power_of_2(max(1, head - 2 * half)), NEOX=neox, NORM_V=norm_v, BLOCK_H=heads,
        num_warps=1 if head <= 64 else 2,
    )

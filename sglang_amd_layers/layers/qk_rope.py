"""Wrappers of the steps between the QKV projection and attention, which bypass the RMSNorm module."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers import layernorm
from sglang.srt.layers.attention import triton_backend, triton_backend_hip
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, compiler

from ..layout import dense_key
from ..machine import Machine
from ..ops.rope import QK_ROPE, qk_rope, stock_qk_rope_reason, store_kv
from .norm import special_option
from .planned import Planned, inputs, plan_call


def _can_fuse(q_norm: Any, k_norm: Any, rope: Any, head: int, positions: Tensor) -> bool:
    # Scaled variants such as YaRN differ only in their table of angles, and pass.
    plain_rope = all(
        getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_native")
    )
    return (
        plain_rope
        and rope.rotary_dim == head
        and positions.dim() == 1
        and all(
            type(norm) is layernorm.RMSNorm and norm.has_weight and not special_option(norm)
            for norm in (q_norm, k_norm)
        )
        and q_norm.variance_epsilon == k_norm.variance_epsilon
    )


def _fused(q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rope: Any, positions: Tensor, **kv_write: Any) -> None:
    heads = (tensor.unflatten(-1, (-1, rope.rotary_dim)) if tensor.dim() == 2 else tensor for tensor in (q, k))
    qk_rope(
        next(heads), next(heads), rope.cos_sin_cache, positions, neox=rope.is_neox_style,
        q_weight=q_norm.weight, k_weight=k_norm.weight, eps=q_norm.variance_epsilon, **kv_write,
    )  # fmt: skip


def apply_qk_norm_rope(
    stock: Callable[..., Any], q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rotary_emb: Any, positions: Tensor,
    head_dim: int, alt_stream: Any = None, use_jit: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    # Inductor fuses the unfused form well, while it would copy q and k to write them in place.
    if use_jit or compiler.is_compiling() or not _can_fuse(q_norm, k_norm, rotary_emb, head_dim, positions):
        return stock(q, k, q_norm, k_norm, rotary_emb, positions, head_dim, alt_stream, use_jit)
    _fused(q, k, q_norm, k_norm, rotary_emb, positions)
    return q, k


def apply_qk_norm(
    q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, head_dim: int, alt_stream: Any = None, allow_inplace: bool = True
) -> tuple[Tensor, Tensor]:
    """Replaces stock's, which copies the heads out of packed QKV or builds a kernel that is unproven on RDNA."""
    q_out, k_out = (
        norm(x.flatten(1).unflatten(1, (-1, head_dim))).view(x.shape) for norm, x in ((q_norm, q), (k_norm, k))
    )
    return q_out, k_out


def qwen3_attention(
    stock: Callable[..., Tensor], layer: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any
) -> Tensor:
    """In decode, one kernel takes packed QKV through the norms and RoPE into the KV pool."""
    parts = layer.q_norm, layer.k_norm, layer.rotary_emb
    target = None
    if (
        not compiler.is_compiling()
        and forward_batch.forward_mode.is_decode()
        and type(layer).__name__ == "Qwen3Attention"
    ):
        backend = get_attn_backend()
        if isinstance(backend, triton_backend.TritonAttnBackend) and _can_fuse(*parts, layer.head_dim, positions):
            target = triton_backend_hip.fused_kv_write_buffers(backend, layer.attn, forward_batch)
    if target is None or target[0].dtype != hidden_states.dtype or len(target[2]) != len(positions):
        return stock(layer, positions, hidden_states, forward_batch)
    qkv, _ = layer.qkv_proj(hidden_states)
    q, k, v = qkv.split([layer.q_size, layer.kv_size, layer.kv_size], dim=-1)
    k_cache, v_cache, slots = target
    _fused(q, k, *parts, positions, v=v.unflatten(-1, v_cache.shape[1:]), k_cache=k_cache, v_cache=v_cache, slots=slots)
    return layer.o_proj(layer.attn(q, None, None, forward_batch, save_kv_cache=False))[0]


def set_kv_buffer(
    stock: Callable[..., None],
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    indices: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    if k_cache.dim() != 3 or indices.dim() != 1 or compiler.is_compiling():
        return stock(k, v, k_cache, v_cache, indices, *args, **kwargs)
    store_kv(k.view(-1, *k_cache.shape[1:]), v.view(-1, *v_cache.shape[1:]), k_cache, v_cache, indices)


def plan(runner: Any) -> Iterator[Planned]:
    layer = next((module for module in runner.model.modules() if hasattr(module, "use_jit_qk_norm_rope")), None)
    if layer is None:
        return
    if (why := stock_qk_rope_reason(Machine.detect())) and (
        layer.use_jit_qk_norm_rope or not Machine.detect().target.is_amd
    ):
        yield Planned(QK_ROPE, "stock", why)
        return
    heads = next(inputs(runner, 1, layer.head_dim))
    yield plan_call(QK_ROPE, heads, heads, dense_key((1, layer.head_dim), *heads[2:4]), None)

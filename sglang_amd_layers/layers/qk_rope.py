"""Wrappers of the steps between the QKV projection and attention, which bypass the RMSNorm module."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.layers import layernorm
from sglang.srt.layers.attention import triton_backend, triton_backend_hip
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_exec, publish_role
from torch import Tensor, compiler

from ..layout import dtype_name
from ..machine import Machine
from ..ops.rope import QK_ROPE, STORE_KV, qk_rope, stock_qk_rope_reason, store_kv
from ..settings import settings
from ..sites import DECODE_PHASE, Site
from .override import AROUND, LAYERS, REPLACE, Built, Hook, Override

_OPTIONS = ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def special_option(norm: Any) -> str | None:
    """What makes this module differ from a plain float32 RMSNorm, if anything."""
    if publish_role() is not None and get_exec().deterministic.rl_on_policy_target:
        return "rl_on_policy_target"
    return next((option for option in _OPTIONS if getattr(norm, option)), None)


def _can_fuse(q_norm: Any, k_norm: Any, rope: Any, head: int) -> bool:
    # Scaled variants such as YaRN differ only in their table of angles, and pass.
    plain_rope = all(
        getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_native")
    )
    return (
        plain_rope
        and rope.rotary_dim == head
        and all(
            type(norm) is layernorm.RMSNorm and norm.has_weight and not special_option(norm)
            for norm in (q_norm, k_norm)
        )
        and q_norm.variance_epsilon == k_norm.variance_epsilon
    )


def _writes_kv(layer: Any) -> bool:
    return type(layer).__name__ == "Qwen3Attention"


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
    if (
        use_jit
        or compiler.is_compiling()
        or positions.dim() != 1
        or not _can_fuse(q_norm, k_norm, rotary_emb, head_dim)
    ):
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
        and positions.dim() == 1
        and _writes_kv(layer)
    ):
        backend = get_attn_backend()
        if isinstance(backend, triton_backend.TritonAttnBackend) and _can_fuse(*parts, layer.head_dim):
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


def _has_fused_step(layer: Any) -> bool:
    """Whether this attention module sends q and k through `apply_qk_norm_rope`, in a form that can be fused."""
    return hasattr(layer, "use_jit_qk_norm_rope") and _can_fuse(
        layer.q_norm, layer.k_norm, layer.rotary_emb, layer.head_dim
    )


def fuses_its_norms(layer: Any) -> bool:
    """Whether this attention module never calls its norm and RoPE modules."""
    return "qk_rope" in settings().hooks and not get_exec().graph.enable_torch_compile and _has_fused_step(layer)


def head_facts(attention: Any, built: Built) -> dict[str, Any]:
    heads = {"q_heads": attention.tp_q_head_num, "kv_heads": attention.tp_k_head_num, "head": attention.qk_head_dim}
    return {"dtype": built.dtype, **heads}


def _fused_sites(layer: Any, built: Built) -> Iterator[Site]:
    machine, rope = built.machine, layer.rotary_emb
    facts = head_facts(layer.attn, built) | {"rotated": rope.rotary_dim, "neox": rope.is_neox_style}
    facts |= {"normed": True, "table_dtype": dtype_name(rope.cos_sin_cache.dtype)}
    # SGLang's fused kernel needs hipcc, which a GPU that is only described is taken to have beside AITER.
    keeps_stock = layer.use_jit_qk_norm_rope or not machine.target.is_amd or not machine.device_name
    why_stock = stock_qk_rope_reason(machine)
    site = Site("q/k norm + RoPE", QK_ROPE.name, facts, stock=why_stock if keeps_stock else None, optional=True)
    yield site
    if not why_stock and _writes_kv(layer) and built.kv_dtype == built.config.dtype:
        yield replace(site, facts=facts | {"writes": True}, phases=(DECODE_PHASE,))


def sites(built: Built) -> Iterator[Site]:
    for placed in built.modules(RadixAttention):
        if _has_fused_step(placed.parent):
            yield from _fused_sites(placed.parent, built)
    for placed in () if built.is_mla else built.modules(RadixAttention):
        facts = head_facts(placed.module, built) | {"kv_dtype": dtype_name(built.kv_dtype)}
        yield Site("KV write", STORE_KV.name, facts, stock=stock_qk_rope_reason(built.machine), optional=True)


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.target.family != "NVIDIA":
        yield Hook(f"{LAYERS}.qk_norm.apply_qk_norm_rope", AROUND, apply_qk_norm_rope)
    if not stock_qk_rope_reason(machine):
        yield Hook(f"{LAYERS}.qk_norm.can_use_jit_qk_norm_rope", REPLACE, lambda *args, **kwargs: False)
        yield Hook(f"{LAYERS}.qk_norm.apply_qk_norm", REPLACE, apply_qk_norm)
        yield Hook("sglang.srt.models.qwen3.Qwen3Attention.forward", AROUND, qwen3_attention)
        yield Hook("sglang.srt.mem_cache.memory_pool._set_kv_buffer_impl", AROUND, set_kv_buffer)


OVERRIDE = Override("qk_rope", sites, hooks)

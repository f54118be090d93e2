"""Wrappers of the steps between the QKV projection and attention, which bypass the RMSNorm module."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec
from torch import Tensor, compiler

from ...hardware.machine import Machine
from ...models.sites import DECODE_PHASE, Site
from ...ops.attention.rope import QK_ROPE, STORE_KV, qk_rope, stock_qk_rope_reason, store_kv
from ...ops.gates import no_aiter
from ...settings import settings
from ...utils.layout import dtype_name
from ..base import AROUND, LAYERS, REPLACE, BuiltModel, Hook, Override
from .block import can_fuse, is_taken, norm_options, rotates_in_torch, take_blocks


def apply_qk_norm_rope(
    stock: Callable[..., Any], q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rotary_emb: Any, positions: Tensor,
    head_dim: int, alt_stream: Any = None, use_jit: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    # Inductor fuses the unfused form well, while it would copy q and k to write them in place.
    if use_jit or compiler.is_compiling() or positions.dim() != 1 or not can_fuse(q_norm, k_norm, rotary_emb):
        return stock(q, k, q_norm, k_norm, rotary_emb, positions, head_dim, alt_stream, use_jit)
    q_heads, k_heads = (x.unflatten(-1, (-1, head_dim)) if x.dim() == 2 else x for x in (q, k))
    norms = norm_options(q_norm, k_norm)
    qk_rope(q_heads, k_heads, rotary_emb.cos_sin_cache, positions, neox=rotary_emb.is_neox_style, **norms)
    return q, k


def apply_qk_norm(
    q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, head_dim: int, alt_stream: Any = None, allow_inplace: bool = True
) -> tuple[Tensor, Tensor]:
    """Replaces stock's, which copies the heads out of packed QKV or builds a kernel that is unproven on RDNA."""
    q_out, k_out = (
        norm(x.flatten(1).unflatten(1, (-1, head_dim))).view(x.shape) for norm, x in ((q_norm, q), (k_norm, k))
    )
    return q_out, k_out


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


def _has_fused_step(layer: Any, machine: Machine) -> bool:
    """Whether this attention module is one of `block`'s, or calls `apply_qk_norm_rope` in a fusable form."""
    asks = hasattr(layer, "use_jit_qk_norm_rope") and can_fuse(layer.q_norm, layer.k_norm, layer.rotary_emb)
    return asks or is_taken(layer, machine)


def fuses_its_norms(layer: Any, machine: Machine) -> bool:
    """Whether this attention module never calls its norm and RoPE modules."""
    if "qk_rope" not in settings().hooks or get_exec().graph.enable_torch_compile:
        return False
    # `apply_qk_norm_rope` leaves the positions of images to them.
    return is_taken(layer, machine) or (_has_fused_step(layer, machine) and not hasattr(layer.rotary_emb, "axis_map"))


def head_facts(attention: Any, built: BuiltModel) -> dict[str, Any]:
    heads = {"q_heads": attention.tp_q_head_num, "kv_heads": attention.tp_k_head_num, "head": attention.qk_head_dim}
    return {"dtype": built.dtype, **heads}


def _fused_sites(layer: Any, built: BuiltModel) -> Iterator[Site]:
    machine, rope = built.machine, layer.rotary_emb
    facts = head_facts(layer.attn, built) | {"rotated": rope.rotary_dim, "neox": rope.is_neox_style}
    table_dtype = built.dtype if rotates_in_torch(layer) else dtype_name(rope.cos_sin_cache.dtype)
    facts |= {"normed": True, "table_dtype": table_dtype}
    rarer = {"shift": norm_options(layer.q_norm, layer.k_norm)["shift"], "norm_v": hasattr(layer, "v_norm")}
    site = Site("q/k norm + RoPE", QK_ROPE.name, facts | {name: on for name, on in rarer.items() if on}, optional=True)
    if getattr(layer, "use_fused_qk_norm_rope", False) and not no_aiter(machine):
        in_decode = site.facts | {"table_dtype": built.dtype, "writes": True}
        why = stock_qk_rope_reason(machine)
        yield replace(site, facts=in_decode, stock=why, phases=(DECODE_PHASE,), calls_aiter=True)
    if not is_taken(layer, machine):
        # SGLang's fused kernel needs hipcc, which a GPU that is only described is taken to have beside AITER.
        keeps_stock = layer.use_jit_qk_norm_rope or not machine.target.is_amd or not machine.device_name
        yield replace(site, stock=stock_qk_rope_reason(machine) if keeps_stock else None)
        return
    # A vision-language model gives even text three positions.
    has_axes = getattr(rope, "axis_map", None) is not None
    for axes in ({}, {"axes": 3}) if has_axes else ({},):
        yield replace(site, facts=site.facts | axes)
        if built.kv_dtype == built.config.dtype:
            yield replace(site, facts=site.facts | axes | {"writes": True}, phases=(DECODE_PHASE,))


def sites(built: BuiltModel) -> Iterator[Site]:
    for named in built.modules(RadixAttention):
        if _has_fused_step(named.parent, built.machine):
            yield from _fused_sites(named.parent, built)
    for named in () if built.is_mla else built.modules(RadixAttention):
        facts = head_facts(named.module, built) | {"kv_dtype": dtype_name(built.kv_dtype)}
        yield Site("KV write", STORE_KV.name, facts, stock=stock_qk_rope_reason(built.machine), optional=True)


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.target.family != "NVIDIA":
        yield Hook(f"{LAYERS}.qk_norm.apply_qk_norm_rope", AROUND, apply_qk_norm_rope)
    if not stock_qk_rope_reason(machine):
        yield Hook(f"{LAYERS}.qk_norm.can_use_jit_qk_norm_rope", REPLACE, lambda *args, **kwargs: False)
        yield Hook(f"{LAYERS}.qk_norm.apply_qk_norm", REPLACE, apply_qk_norm)
        yield Hook("sglang.srt.mem_cache.memory_pool._set_kv_buffer_impl", AROUND, set_kv_buffer)


OVERRIDE = Override("qk_rope", sites, hooks, take_blocks)

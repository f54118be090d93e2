"""One forward for the attention block of many families, with a single launch between QKV and attention."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from sglang.kernels.ops.elementwise.elementwise import fused_sigmoid_mul
from sglang.srt.layers.attention import triton_backend, triton_backend_hip
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.norm import NormForm
from ...ops.attention.rope import qk_rope, stock_qk_rope_reason
from ..base import model_class
from ..norm_forms import eps_of, form_of, stock_option
from .drafts import is_their_step

# A class of SGLang's -> its method that does what `attend` does, and no more. Read it before adding one here.
BLOCKS = {
    "qwen3.Qwen3Attention": "forward",
    "qwen3_moe.Qwen3MoeAttention": "forward",
    "gemma3_causal.Gemma3Attention": "forward",
    "gemma4_causal.Gemma4Attention": "forward",
    "qwen3_5.Qwen3_5AttentionDecoderLayer": "self_attention",
    "qwen3_next.Qwen3HybridAttentionDecoderLayer": "self_attention",
}


def _turns_by_its_table(rope: Any) -> bool:
    """Scaled variants such as YaRN differ only in their table of angles."""
    return any(
        all(getattr(type(rope), name, None) is getattr(kind, name) for name in ("forward", "forward_native"))
        for kind in (RotaryEmbedding, MRotaryEmbedding)
    )


def _shift_of(norm: Any) -> float | None:
    """None for a norm that the fused kernel does not compute."""
    form = form_of(norm) if type(norm).__module__.endswith((".layers.layernorm", ".layers.norm")) else None
    is_plain = form and form._replace(shift=0.0, rounds_sum=False) == NormForm() and not stock_option(norm)
    return form.shift if form and is_plain else None


def can_fuse(q_norm: Any, k_norm: Any, rope: Any) -> bool:
    alike = _shift_of(q_norm) is not None and _shift_of(q_norm) == _shift_of(k_norm)
    return alike and eps_of(q_norm) == eps_of(k_norm) and _turns_by_its_table(rope)


def norm_options(q_norm: Any, k_norm: Any) -> dict[str, Any]:
    return {"q_weight": q_norm.weight, "k_weight": k_norm.weight, "eps": eps_of(q_norm), "shift": _shift_of(q_norm)}


def rotates_in_torch(layer: Any) -> bool:
    return "position_embeddings" in inspect.signature(type(layer).forward).parameters


def is_taken(layer: Any, machine: Machine) -> bool:
    if model_class(layer) not in BLOCKS or getattr(layer, "is_kv_shared_layer", False):
        return False
    has_rival = stock_qk_rope_reason(machine) and not rotates_in_torch(layer)
    return not has_rival and can_fuse(layer.q_norm, layer.k_norm, layer.rotary_emb)


@lru_cache(maxsize=2)
def _table_of_this_step(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Gemma 3 hands every layer one of two pairs of [1, tokens, head], in which each angle stands twice."""
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], -1), torch.arange(cos.shape[1], device=cos.device)


def _pool_to_write(layer: Any, k: Tensor, forward_batch: Any) -> dict[str, Any]:
    """Empty where the backend is to write the keys and values itself."""
    backend = getattr(get_attn_backend(), "full_attn_backend", get_attn_backend())
    mode = forward_batch.forward_mode
    if not (mode.is_decode() or is_their_step(mode)) or not isinstance(backend, triton_backend.TritonAttnBackend):
        return {}
    target = triton_backend_hip.fused_kv_write_buffers(backend, layer.attn, forward_batch)
    if target is None or target[0].dtype != k.dtype or len(target[2]) != len(k):
        return {}
    return dict(zip(("k_cache", "v_cache", "slots"), target, strict=True))


def attend(
    stock: Callable[..., Tensor], layer: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any, **more: Any
) -> Tensor:
    # Inductor fuses the unfused form well, while it would copy q and k to write them in place.
    # Gemma 4's drafter is told only after it is built that it reads the target's keys, and writes none.
    shares_keys = getattr(layer, "is_kv_shared_layer", False)
    if torch.compiler.is_compiling() or shares_keys or more.get("output_tensor") is not None or not len(hidden_states):
        return stock(layer, positions=positions, hidden_states=hidden_states, forward_batch=forward_batch, **more)
    rope, has_gate, norm_v = layer.rotary_emb, getattr(layer, "attn_output_gate", False), hasattr(layer, "v_norm")
    heads = layer.qkv_proj(hidden_states)[0].unflatten(-1, (-1, layer.head_dim))
    q, k, v = heads.split([layer.num_heads * (1 + has_gate), layer.num_kv_heads, layer.num_kv_heads], dim=1)
    q, gate = (q[:, 0::2], q[:, 1::2]) if has_gate else (q, None)

    angles = more.get("position_embeddings")
    table, positions = _table_of_this_step(*angles) if angles else (rope.cos_sin_cache, positions)
    pool = _pool_to_write(layer, k, forward_batch)
    qk_rope(
        q, k, table, positions, neox=bool(angles) or rope.is_neox_style, **norm_options(layer.q_norm, layer.k_norm),
        axes=rope.axis_map if positions.dim() == 2 else None, v=v if pool or norm_v else None, norm_v=norm_v, **pool,
    )  # fmt: skip

    out = layer.attn(q.flatten(1), k.flatten(1), v.flatten(1), forward_batch, save_kv_cache=not pool)
    return layer.o_proj(fused_sigmoid_mul(out, gate, inplace=True) if has_gate else out)[0]


def take_blocks(model: Any, machine: Machine) -> None:
    """On the built model and not by hooks, which would import every family's module into every server."""
    for layer in model.modules():
        if is_taken(layer, machine):
            method = BLOCKS[model_class(layer)]
            setattr(layer, method, partial(attend, getattr(type(layer), method), layer))

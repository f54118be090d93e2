"""A decode forward for Qwen3.5's gated delta net, with two launches between its projections where SGLang has five."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from sglang.srt.configs.mamba_utils import mamba2_state_dtype
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ...hardware.machine import Machine
from ...models.sites import DECODE_PHASE, Site
from ...ops.attention.delta_step import DELTA_STEP, select_delta_step
from ...routing.op import hand_over
from ...utils.layout import dtype_name
from ..base import QWEN3_5_DELTA_NET, BuiltModel, model_class
from ..linear import has_adapters, plain_weight


def is_taken(net: Any, machine: Machine) -> bool:
    """On NVIDIA, SGLang has fusions of its own. Qwen3-Next lays its projections out by groups of heads."""
    if model_class(net) != QWEN3_5_DELTA_NET or machine.target.family == "NVIDIA":
        return False
    return net.norm.activation in ("swish", "silu") and not get_exec().mamba.enable_linear_replayssm


def _ba_weight(net: Any) -> Tensor | None:
    """None where the projection must run as a layer."""
    return None if has_adapters() else plain_weight(net.in_proj_ba)


def _decoding_backend(hidden_states: Any, forward_batch: Any) -> Any:
    """None unless each row is one request's next token. AITER's fused all-reduce hands on a tuple."""
    modes = forward_batch.forward_mode, forward_batch.logical_forward_mode
    if torch.compiler.is_compiling() or not isinstance(hidden_states, Tensor) or not all(m.is_decode() for m in modes):
        return None
    backend = getattr(get_attn_backend(), "linear_attn_backend", None)
    has_its_rows = backend and 0 < len(hidden_states) == len(backend.forward_metadata.mamba_cache_indices)
    return backend if has_its_rows else None


def _forward(stock: Callable[..., Tensor], net: Any, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    if not (backend := _decoding_backend(hidden_states, forward_batch)):
        return stock(net, hidden_states, forward_batch)
    cache, slots = backend.state_layer_cache(net.attn.layer_id), backend.forward_metadata.mamba_cache_indices
    layer, norm, histories, states = net.attn, net.norm, cache.conv[0], cache.temporal
    step = select_delta_step(norm.weight, states, in_server=True)
    if step is hand_over:
        return stock(net, hidden_states, forward_batch)

    if (ba_weight := _ba_weight(net)) is None:
        qkvz, x = net._forward_input_proj(hidden_states)
    else:
        qkvz, x = net.in_proj_qkvz(hidden_states)[0], hidden_states.contiguous()
    qkv, z = qkvz[:, : -layer.v_dim], qkvz[:, -layer.v_dim :]
    qkv = causal_conv1d_update(qkv, histories, layer.conv_weights, None, layer.activation, conv_state_indices=slots)
    out = z.new_empty(z.shape)
    step(
        qkv.contiguous(), z, x, ba_weight, layer.A_log, layer.dt_bias, norm.weight, norm.eps, states,
        slots.contiguous(), out,
    )  # fmt: skip
    # It saves the states that the prefix cache keeps.
    backend._track_mamba_state_decode(forward_batch, histories, states, slots, layer.layer_id)
    return net.out_proj(out)[0]


def take(net: Any) -> None:
    net.forward = partial(_forward, type(net).forward, net)


def step_site(net: Any, heads: dict[str, int], built: BuiltModel) -> Site:
    state_dtype = dtype_name(mamba2_state_dtype(built.config.hf_config).temporal)
    facts = {"dtype": built.dtype, **heads, "state_dtype": state_dtype}
    if (weight := _ba_weight(net)) is not None:
        facts |= {"hidden": weight.shape[1], "padding": weight.stride(0) - weight.shape[1]}
    # With speculation, the model verifies drafts and never decodes.
    return Site(
        "delta net step", DELTA_STEP.name, facts, conditions={"in_server": True}, phases=(DECODE_PHASE,), optional=True
    )

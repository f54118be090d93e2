"""Holds AITER's attention backend against the loaded model and its KV pool, whose size is known only now."""

import logging
from typing import Any

import msgspec
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec

from ...errors import UserError
from ...hardware.machine import Machine
from ...ops.attention import aiter_attention
from ...utils.layout import Layout, dense_key, layout_key
from ..base import BuiltModel

logger = logging.getLogger(__name__)


def looks_ahead(model: Any, config: Any) -> bool:
    """Whether it embeds or classifies a prompt whose tokens also attend to the ones after them."""
    layers = BuiltModel(model, config, Machine.detect(), config.dtype).modules(RadixAttention)
    return not config.is_generation and any(
        one.module.attn_type.name != "DECODER" for one in layers if not one.in_tower
    )


def _refusal(runner: Any, is_asked: bool) -> str | None:
    machine = Machine.detect()
    if looks_ahead(runner.model, runner.model_config):
        return aiter_attention.IS_CAUSAL
    batch = get_exec().graph.cuda_graph_config.decode.max_bs or 1
    for layer in runner.model.modules():
        if not isinstance(layer, RadixAttention) or layer.attn_type.name != "DECODER":
            continue
        keys, values = runner.token_to_kv_pool.layer_router.read(layer.layer_id).kv()
        if keys.dim() != 3:
            continue  # The shuffled pool is opted into for other AITER kernels, and ours cannot read it.
        q = Layout(*dense_key((1, layer.tp_q_head_num, layer.qk_head_dim), runner.dtype, keys.device))
        k_cache, v_cache = (Layout(*layout_key(pool)) for pool in (keys, values))  # type: ignore[misc]
        window, sinks = max(0, layer.sliding_window_size), runner.model_config.has_attention_sinks
        why = (
            aiter_attention.contract_refusal(q, k_cache, v_cache, window, sinks, machine)
            or aiter_attention.backend_failure()
            or (None if is_asked else aiter_attention.backend_needs_check(k_cache))
            or aiter_attention.workspace_refusal(batch, q, runner.model_config.context_len)
        )
        if why:
            return why
    return None


def gate(resolved: Any, *, model_runner: Any) -> Any:
    """Follows `resolve_attention_backend_strs`."""
    names = {"prefill": resolved.prefill, "decode": resolved.decode}
    if "aiter" not in names.values() or model_runner.use_mla_backend or not Machine.detect().target.suits_aiter:
        return resolved
    flags = (f"{phase}attention_backend" for phase in ("", "prefill_", "decode_"))
    is_asked = "aiter" in (getattr(model_runner.server_args, flag) for flag in flags)
    if (why := _refusal(model_runner, is_asked)) is None:
        return resolved
    if is_asked:
        raise UserError(f"The aiter attention backend cannot serve this model: {why}. Leave the backend flag out.")
    logger.warning("Using this plugin's attention backend in place of AITER's: %s.", why)
    return msgspec.structs.replace(resolved, **{phase: "triton" for phase, name in names.items() if name == "aiter"})

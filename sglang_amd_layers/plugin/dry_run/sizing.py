"""Takes the measure of a model that a dry launch has built, for `preflight.memory` to judge."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.utils import get_available_gpu_memory

from ...errors import one_line
from ...layers.base import BuiltModel
from ...models.model import Model
from ...models.sites import Site
from ...preflight import memory
from ...preflight.description import Request
from ...routing.examples import HUGE_BYTES
from .. import gpus
from .meta import pool_tokens, sized_pool
from .weights import weights_of

# Each of these, unless at the value given, puts weights or KV where the estimate does not look.
_UNCOUNTED = {
    "cpu_offload_gb": 0, "offload_group_size": -1, "enable_paged_experts": False, "kt_weight_path": None,
    "weight_cache_mode": "off", "pp_size": 1, "speculative_draft_model_path": None, "enable_unified_memory": False,
    "enable_hisparse": False,
}  # fmt: skip


def _kv_row_bytes(site: Site) -> int:
    return site.facts["kv_heads"] * site.facts["head"] * getattr(torch, site.facts["kv_dtype"]).itemsize


def _attention_sites(model: Model) -> list[Site]:
    return [site for site in model.sites if site.op == "decode_attention"]


def _kv_bytes(site: Site) -> int:
    """A latent cache keeps no values of its own."""
    values = 0 if site.facts.get("latent") else site.facts.get("value_head", site.facts["head"])
    return site.count * _kv_row_bytes(site) * (site.facts["head"] + values) // site.facts["head"]


def _state_bytes(built: BuiltModel) -> int:
    layout = getattr(built.config.hf_text_config, "mamba2_cache_params", None)
    return layout.mamba_cache_per_req if layout else 0


def needs_of(built: BuiltModel, model: Model, tp_size: int) -> memory.Needs:
    config, weights = built.config, weights_of(built)
    return memory.Needs(
        weight_bytes=weights.weight_bytes,
        loading_bytes=weights.loading_bytes,
        linear_bytes=weights.linear_bytes,
        linear_elements=weights.linear_elements,
        passing_bytes=weights.copy_bytes + (memory.ENCODER_BYTES if config.is_multimodal else 0),
        token_bytes=memory.token_bytes(config.hidden_size, weights.widest, config.dtype.itemsize),
        kv_bytes=sum(map(_kv_bytes, _attention_sites(model))),
        has_experts=any(site.op == "experts" for site in model.sites),
        fp8_kv=built.kv_dtype.itemsize == 1,
        vocab=config.vocab_size,
        context=config.context_len,
        q_heads=config.num_attention_heads or 0,
        kv_heads=config.get_total_num_kv_heads() or 1,
        tp_size=tp_size,
        state_bytes=_state_bytes(built),
    )


def _given(given: Any, resolved: Any) -> memory.Given:
    graphs = resolving_view(resolved).cuda_graph_config.decode
    sets_graphs = given.cuda_graph_max_bs_decode or given.cuda_graph_bs_decode or given.cuda_graph_config
    # SGLang turns chunking off for models that cannot do with it.
    chunk = given.chunked_prefill_size or min(0, resolving_view(resolved).chunked_prefill_size)
    return memory.Given(
        fraction=given.mem_fraction_static, chunk=chunk or None, graph_batch=graphs.max_bs if sets_graphs else None,
        requests=given.max_running_requests, tokens=given.max_total_tokens,
    )  # fmt: skip


def has_huge_pool(model: Model, tokens: int) -> bool:
    # With a margin, since the server's pool may come out a little larger.
    return tokens * max(map(_kv_row_bytes, _attention_sites(model)), default=0) > 0.9 * HUGE_BYTES


def fit(
    request: Request,
    given: Any,
    built: BuiltModel,
    needs: memory.Needs,
    resolved_under: Callable[[dict[str, Any]], Any],
) -> memory.Fit:
    """`given` holds SGLang's arguments as typed, and `resolved_under` resolves them with some more."""
    if request.memory_gib is None:
        return memory.UNKNOWN
    if flag := next((name for name, default in _UNCOUNTED.items() if getattr(given, name) != default), None):
        return memory.UNKNOWN._replace(why=[f"Memory is not estimated with --{flag.replace('_', '-')}."])
    free = request.memory_gib * memory.GIB
    if request.measures_memory and torch.cuda.is_available():
        in_use = gpus.of_ranks(given) or [given.base_gpu_id]
        free = min(get_available_gpu_memory("cuda", gpu) for gpu in in_use) * memory.GIB

    def tokens_under(budget: dict[str, Any]) -> int:
        return pool_tokens(built, resolved_under(budget), free, needs.weight_bytes)

    try:
        result = memory.fit(needs, _given(given, resolved_under({})), free, tokens_under, request.machine.is_rocm)
        if result.fits and needs.state_bytes:
            pool = sized_pool(built, resolved_under(result.budget), free, needs.weight_bytes)
            result.why.append(memory.requests_at_once(needs, pool.max_running_requests))
    except Exception as error:
        traceback.print_exc()
        return memory.UNKNOWN._replace(why=[f"SGLang could not size this model's KV cache: {one_line(error)}."])
    if (taken := request.memory_gib - free / memory.GIB) > 1 and result.why:
        result.why.append(f"Other programs hold {taken:.1f} GiB of this GPU's memory now.")
    return result

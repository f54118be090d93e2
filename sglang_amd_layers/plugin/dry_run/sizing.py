"""Has `preflight.memory` judge a built model, with SGLang's own sizing of the KV pool."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.utils import get_available_gpu_memory

from ...errors import one_line
from ...layers.base import BuiltModel
from ...preflight import memory
from ...preflight.description import Request
from .. import gpus
from .meta import pool_tokens, sized_pool

# Each of these, unless at the value given, puts weights or KV where the estimate does not look.
_UNCOUNTED = {
    "cpu_offload_gb": 0, "offload_group_size": -1, "enable_paged_experts": False, "kt_weight_path": None,
    "weight_cache_mode": "off", "pp_size": 1, "enable_unified_memory": False, "enable_hisparse": False,
}  # fmt: skip


def _given(given: Any, resolved: Any) -> memory.Given:
    graphs = resolving_view(resolved).cuda_graph_config.decode
    sets_graphs = given.cuda_graph_max_bs_decode or given.cuda_graph_bs_decode or given.cuda_graph_config
    # SGLang turns chunking off for models that cannot do with it.
    chunk = given.chunked_prefill_size or min(0, resolving_view(resolved).chunked_prefill_size)
    return memory.Given(
        fraction=given.mem_fraction_static, chunk=chunk or None, graph_batch=graphs.max_bs if sets_graphs else None,
        requests=given.max_running_requests, tokens=given.max_total_tokens,
        sizes_states=bool(given.max_mamba_cache_size or given.disable_radix_cache or given.mamba_full_memory_ratio),
    )  # fmt: skip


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

"""Turns on SGLang's prefill graphs for short prompts, whose eager pass takes as long as its launches do.

On ROCm SGLang leaves them off. `replay` compares them with eager passes at each start.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from sglang.srt.arg_groups.cuda_graph_hook import apply_cuda_graph_compatibility
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.runtime_context import get_exec

from ..hardware.machine import Machine
from ..layers.base import AROUND, QWEN3_5_DELTA_NET, Hook, model_class
from ..server.defaults import PREFILL_GRAPH_TOKENS, prefill_graphs

logger = logging.getLogger(__name__)

# With another value of any of these flags, prefill graphs have not been tried, and a start cannot check them.
_PLAIN_FLAGS = {
    "tp_size": 1, "pp_size": 1, "dp_size": 1, "enable_lora": None, "lora_paths": None,
    "disaggregation_mode": "null", "enable_torch_compile": False, "enable_deterministic_inference": False,
    "enable_memory_saver": False, "enable_mixed_chunk": False, "enable_hierarchical_cache": False,
    "enable_unified_memory": False, "enable_paged_experts": False, "cpu_offload_gb": 0, "offload_group_size": -1,
    "dllm_algorithm": None, "is_embedding": False, "enable_return_hidden_states": False,
    "enable_return_routed_experts": False, "prefill_attention_backend": None, "model_impl": "auto",
}  # fmt: skip
_PLAIN_SPECULATION = ("", "NEXTN", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def has_plain_flags(args: Any) -> bool:
    if (args.speculative_algorithm or "").upper() not in _PLAIN_SPECULATION:
        return False
    return all((getattr(args, flag) or None) == (plain or None) for flag, plain in _PLAIN_FLAGS.items())


def choose(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Follows SGLang's own choice of graphs. Whatever the user has set stays."""
    previous(server_args)
    args, chosen = resolving_view(server_args), server_args._cuda_graph_config_locked
    has_graphs = args.cuda_graph_config.decode.backend != "disabled"
    if ("prefill", "backend") in chosen or not (Machine.detect().is_rocm and has_graphs and has_plain_flags(args)):
        return
    config = model_config_of(server_args)
    architecture = (config.hf_config.architectures or [""])[0]
    kind = prefill_graphs(Machine.detect(), architecture, args.attention_backend)
    if not kind or not config.is_generation:
        return
    changes: dict[str, Any] = {"backend": kind}
    if not chosen & {("prefill", "bs"), ("prefill", "max_bs")}:
        limits = config.context_len // 2, args.chunked_prefill_size or 0, (args.max_total_tokens or 0) // 2
        sizes = [size for size in PREFILL_GRAPH_TOKENS if all(size <= limit for limit in limits if limit > 0)]
        if not sizes:
            return
        changes |= {"bs": sizes, "max_bs": sizes[-1]}
    graphs = with_phase(args.cuda_graph_config, "prefill", **changes)
    declare_resolution(server_args, __package__, cuda_graph_config=graphs)
    apply_cuda_graph_compatibility(server_args)


def _capture_or_run_eagerly(stock: Callable[..., Any], *, model_runner: Any, eager_runner: Any, **more: Any) -> Any:
    """A server that would have started without them still does."""
    from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture

    try:
        return stock(model_runner=model_runner, eager_runner=eager_runner, **more)
    except Exception:
        if not has_plain_flags(model_runner.server_args):
            raise
        logger.warning("AMD layers: serving prompts eagerly, since their graphs could not be captured.", exc_info=True)
        return GraphCapture(runner=eager_runner, memory_phase="prefill", memory_usage_gb=0, capture_time=0)


def capture_the_delta_net(model: Any) -> None:
    """SGLang does so only on NVIDIA, though the kernels are the same. Each layer left out costs about a millisecond."""
    if not any(model_class(module) == QWEN3_5_DELTA_NET for module in model.modules()):
        return
    from sglang.srt.layers.attention.linear import gdn_backend

    def is_supported(backend: Any) -> bool:
        switch = envs.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND
        has_graphs = get_exec().graph.cuda_graph_config.prefill.backend == "breakable"
        if not has_graphs or backend.is_draft_worker or (switch.is_set() and not switch.get()):
            return False
        with patch.object(gdn_backend, "is_cuda", lambda: True):
            return has_plain_flags(backend._model_runner.server_args) and backend._prefill_graph_extend_supported()

    gdn_backend.GDNAttnBackend.supports_prefill_graph_extend = is_supported


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.is_rocm:
        setup = "sglang.srt.model_executor.model_runner_components.cuda_graph_setup"
        yield Hook(f"{setup}.capture_prefill_graph", AROUND, _capture_or_run_eagerly)

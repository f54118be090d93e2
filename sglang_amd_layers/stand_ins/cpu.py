"""Lets SGLang serve on a plain CPU, where stock needs sgl_kernel or vLLM. For trying and testing the plugin."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch import Tensor

from ..layers.base import AFTER, AROUND, REPLACE, Hook
from ..models.model import Model


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # Out of tree, so that SGLang's fused ops take their torch forms.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def get_torch_profiler_activity_str(self) -> str:
        """Without these two, /start_profile would stop the server."""
        return "CPU"

    def get_torch_profiler_activity(self) -> Any:
        return torch.profiler.ProfilerActivity.CPU

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        """Under Triton's interpreter. Without it, the launcher refuses."""
        return True

    def supports_speculative_draft_attention_backend(self, *args: str, **kwargs: str) -> bool:
        return True

    def support_mamba_cache_extra_buffer(self) -> bool:
        """So that a hybrid model gets as far as being built, and is then refused by name."""
        return True


def pack_read_stream(
    ids: Any, plan: Any, *, req_pool_indices: Tensor, seq_lens: Tensor, indptr: Tensor, out: Tensor,
    kv_start_idx: Tensor | None = None, token_mapping: Tensor | None = None, **_: Any,
) -> bool:  # fmt: skip
    """Lists each request's KV slots in torch. It is the one step that the Triton backend cannot do without Triton."""
    if ids.is_translating:
        raise NotImplementedError("The unified memory pool needs a GPU.")
    starts = [0] * len(seq_lens) if kv_start_idx is None else kv_start_idx.tolist()
    for row, start, length, at in zip(
        req_pool_indices.tolist(), starts, seq_lens.tolist(), indptr.tolist(), strict=False
    ):
        slots = ids.req_to_token[row, start : start + length]
        out[at : at + length] = slots if token_mapping is None else token_mapping[slots]
    return token_mapping is not None


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """SGLang's own torch form, in place of its CUDA kernel."""
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition

    return awq_dequantize_decomposition(qweight, scales, qzeros)


def murmur_hash32(seed: Tensor, positions: Tensor, col_indices: Tensor) -> Tensor:
    """The hash behind seeded sampling, from the torch steps that SGLang has for its watermark."""
    from sglang.srt.sampling.watermarking.gumbel.algorithm import _fmix32, _murmur3_mix

    seed = seed.long()[:, None]
    state = torch.zeros_like(seed)
    for word in (seed, seed >> 32, positions.long()[:, None], col_indices.long()):
        state = _murmur3_mix(state, word & 0xFFFFFFFF)
    return _fmix32(state ^ 16).to(torch.uint32)


def compile_only_if_asked(result: None, runner: Any) -> None:
    """SGLang compiles seeded sampling and penalties at their first request, which on a CPU takes a C++ compiler."""
    from sglang.srt.runtime_context import get_exec

    if not get_exec().graph.enable_torch_compile:
        torch.compiler.set_stance("force_eager")


def any_rope(stock: Callable[..., Any], *args: Any) -> Any:
    """For MLA on a CPU, SGLang has only DeepSeek's YaRN."""
    from sglang.srt.layers.rotary_embedding import get_rope

    *common, _device = args
    rope_scaling = common[5]
    return stock(*args) if rope_scaling else get_rope(*common)


def add_gated(hidden_states: Tensor, gate_weight: Tensor, shared_output: Tensor, final_hidden_states: Tensor) -> None:
    """Adds Qwen's shared expert, for which SGLang has only a Triton kernel."""
    final_hidden_states += (hidden_states @ gate_weight).sigmoid()[:, None] * shared_output


def speculate_in_triton() -> None:
    """SGLang picks the Triton forms of its tree and slot kernels on Intel GPUs. The interpreter can run them."""
    for module in ("spec_tree", "cache_locs"):
        vars(import_module(f"sglang.kernels.ops.speculative.{module}"))["_is_xpu"] = True


def needs_sglangs_attention(model: Model) -> bool:
    """Whether our backend would hand a call over to SGLang's Triton kernels, which have no torch form."""
    return any(site.stock for site in model.sites if site.op in ("decode_attention", "extend_attention"))


# SGLang would ask a GPU for its compute capability. `layers.schemes` judges each scheme instead.
ANY_SCHEME = Hook(
    "sglang.srt.layers.quantization.CompressedTensorsConfig._check_scheme_supported",
    REPLACE,
    lambda *args, **kwargs: True,
)
HOOKS = [
    # Under tensor parallelism SGLang would pad heads and MLPs to suit Intel's kernels, which are not used here.
    Hook("sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", REPLACE, lambda config, *rest: config),
    Hook("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", AROUND, any_rope),
    Hook("sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add", REPLACE, add_gated),
    Hook("sglang.kernels.ops.sampling.murmur_hash.murmur_hash32", REPLACE, murmur_hash32),
    Hook("sglang.srt.model_executor.model_runner.ModelRunner.load_model", AFTER, compile_only_if_asked),
    Hook("sglang.srt.mem_cache.kv.alloc.runner_ids.RunnerIds.pack_read_stream", REPLACE, pack_read_stream),
    Hook("sglang.srt.hardware_backend.gpu.quantization.awq_kernels.awq_dequantize", REPLACE, awq_dequantize),
]

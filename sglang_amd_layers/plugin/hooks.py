"""Everything that the plugin replaces or wraps in SGLang, and the proof that each replacement took."""

import pkgutil
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..checks import plan
from ..checks.environment import find_hipcc
from ..errors import UserError
from ..machine import Machine
from ..ops.rope import stock_qk_rope_reason
from ..routing import adopt
from ..settings import settings
from . import arguments, toolchain

_LAYERS = "sglang.srt.layers"
_TREE = "sglang.kernels.ops.speculative.tree"
REPLACE, AROUND, AFTER = HookType.REPLACE, HookType.AROUND, HookType.AFTER


class Hook(NamedTuple):
    target: str
    kind: Any
    replacement: Callable[..., Any]


def _layer_hooks(machine: Machine) -> dict[str, list[Hook]]:
    from ..layers import aiter_backend, attention, fp8, linear, norm, qk_rope

    fused = [Hook(f"{_LAYERS}.qk_norm.apply_qk_norm_rope", AROUND, qk_rope.apply_qk_norm_rope)]
    if not stock_qk_rope_reason(machine):
        fused += [
            Hook(f"{_LAYERS}.qk_norm.can_use_jit_qk_norm_rope", REPLACE, lambda *args, **kwargs: False),
            Hook(f"{_LAYERS}.qk_norm.apply_qk_norm", REPLACE, qk_rope.apply_qk_norm),
            Hook("sglang.srt.models.qwen3.Qwen3Attention.forward", AROUND, qk_rope.qwen3_attention),
            Hook("sglang.srt.mem_cache.memory_pool._set_kv_buffer_impl", AROUND, qk_rope.set_kv_buffer),
        ]
    backend_setup = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
    return {
        "norm": [Hook(f"{_LAYERS}.layernorm.RMSNorm", REPLACE, norm.RMSNorm)],
        "linear": [
            Hook(f"{_LAYERS}.quantization.unquant.UnquantizedLinearMethod", REPLACE, linear.UnquantizedLinearMethod)
        ],
        "lm_head": [
            Hook(f"{_LAYERS}.logits_processor.LogitsProcessor._compute_lm_head", AROUND, linear.compute_lm_head)
        ],
        "fp8": [
            Hook(f"{_LAYERS}.quantization.fp8.Fp8LinearMethod", REPLACE, fp8.Fp8LinearMethod),
            Hook(
                f"{_LAYERS}.quantization.compressed_tensors.schemes.CompressedTensorsW8A8Fp8",
                REPLACE,
                fp8.CompressedTensorsW8A8Fp8,
            ),
        ],
        "attention": [
            Hook(f"{_LAYERS}.attention.triton_backend.TritonAttnBackend", REPLACE, attention.TritonAttnBackend),
            Hook(f"{backend_setup}.resolve_attention_backend_strs", AFTER, aiter_backend.gate),
        ],
        "qk_rope": [] if machine.target.family == "NVIDIA" else fused,
    }


def _scheduler_hooks(machine: Machine) -> Iterator[Hook]:
    from . import report

    for name, hooks in _layer_hooks(machine).items():
        if name in settings().hooks:
            yield from hooks
    yield Hook("sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends", AFTER, report.announce)
    yield Hook("sglang.srt.managers.scheduler.Scheduler.get_internal_state", AFTER, report.add_routes)
    if not machine.hardware.is_gpu:
        from .cpu import pack_read_stream

        yield Hook("sglang.srt.mem_cache.kv.alloc.runner_ids.RunnerIds.pack_read_stream", REPLACE, pack_read_stream)
    elif machine.target.is_amd and not find_hipcc():
        yield Hook("sglang.kernels.jit.utils.compile.loader.load_jit", AROUND, toolchain.load_jit)
        yield Hook("sglang.kernels.fused_op.BaseFusedOp._auto_backend_candidates", AFTER, toolchain.without_jit)
        yield Hook(f"{_TREE}.build_tree_kernel_efficient", REPLACE, toolchain.build_tree)
        yield Hook(f"{_TREE}.verify_tree_greedy", REPLACE, toolchain.verify_tree_greedy)
        yield Hook(f"{_TREE}.reconstruct_indices_from_tree_mask", REPLACE, toolchain.reconstruct_tree)


def apply(hooks: list[Hook]) -> None:
    """Classes go first, so that the modules imported for later targets subclass ours."""
    for hook in sorted(hooks, key=lambda hook: not isinstance(hook.replacement, type)):
        try:
            before = pkgutil.resolve_name(hook.target)
        except (ImportError, AttributeError) as error:
            raise UserError(f"Cannot hook {hook.target}: {error}. Install a supported release of SGLang.") from error
        HookRegistry.register(hook.target, hook.replacement, hook.kind)
        HookRegistry.apply_hooks()
        after = pkgutil.resolve_name(hook.target)
        if after is before or (isinstance(hook.replacement, type) and after is not hook.replacement):
            raise UserError(f"The hook on {hook.target} did not take. Another plugin may have replaced it first.")


def install() -> None:
    register_resolution_hook("handle_missing_default_values")(arguments.resolve)
    machine = Machine.detect()
    hooks = []
    if machine.target.is_amd and not shutil.which("rocminfo"):
        hooks.append(Hook("sglang.srt.utils.device.get_amdgpu_memory_capacity", REPLACE, toolchain.memory_capacity_mib))
    # A process that has not imported the scheduler by now loads no model, and is spared importing the layers.
    if "sglang.srt.managers.scheduler" in sys.modules:
        adopt(plan.handed_down())
        hooks += _scheduler_hooks(machine)
    apply(hooks)

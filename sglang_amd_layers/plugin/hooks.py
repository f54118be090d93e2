"""Installs the overrides' hooks and the plugin's own, with proof that each one took."""

import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry

from ..checks import plan
from ..errors import UserError
from ..fixes import chat_template, models, quantization_methods
from ..fixes.architectures import configs, lengths
from ..fixes.requests import admission
from ..hardware.machine import Machine
from ..kernels.hashing import hash_kernels
from ..layers.base import AFTER, AROUND, REPLACE, Hook
from ..routing.op import adopt
from ..settings import DESCRIBING, settings
from ..stand_ins import cpu, toolchain
from . import arguments, gguf, gpus, metrics, prefill_graphs, speculate, warm_up
from .guard import guard


def model_hooks(machine: Machine) -> Iterator[Hook]:
    """Those that a process needs to build a model."""
    from ..fixes import kernel_configs
    from ..layers.checkpoint import choice
    from ..layers.gguf import loading as gguf_loading
    from ..layers.registry import OVERRIDES

    for override in OVERRIDES:
        if override.name in settings().hooks:
            yield from override.hooks(machine)
    yield from choice.hooks(machine)
    yield from gguf_loading.HOOKS
    yield from kernel_configs.hooks(machine)
    quantization_methods.admit(machine)
    if not machine.hardware.is_gpu:
        yield cpu.ANY_SCHEME
    if machine.is_rocm and toolchain.no_jit(machine):
        yield Hook("sglang.kernels.jit.utils.compile.loader.load_jit", AROUND, toolchain.load_jit)


def _build(stock: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """SGLang's registry takes one round of hooks for a target, so these share one."""
    from ..fixes import kv_cache, whole_images
    from ..fixes.architectures import modules
    from ..fixes.mla_scales import keep_both_scales
    from ..layers.attention.mla import absorb_rightly
    from ..layers.checkpoint import loading as checkpoint
    from ..layers.gguf.config import with_packed_tables
    from ..layers.moe.scaling import scale_once
    from ..layers.registry import OVERRIDES
    from ..layers.speculation.draft import without_tables
    from ..layers.stock_gemms import split_at_the_limit
    from . import report

    with without_tables(model_config), with_packed_tables(quant_config):
        model = stock(model_config, load_config, quant_config)
    modules.mend(model, model_config)
    whole_images.note(model)
    scale_once(model, Machine.detect())
    keep_both_scales(model)
    split_at_the_limit(model, Machine.detect())
    kv_cache.widen_an_unscaled_cache(model)
    absorb_rightly(model, Machine.detect())
    if Machine.detect().is_rocm:
        prefill_graphs.capture_the_delta_net(model)
    for override in OVERRIDES:
        if override.name in settings().hooks:
            override.adapt(model, Machine.detect())
    report.refuse_before_loading(model, model_config, load_config, quant_config)
    checkpoint.expect(model, model_config, load_config, quant_config)
    return model


def _scheduler_hooks(machine: Machine) -> Iterator[Hook]:
    from ..fixes import kv_cache, speculation, whole_images
    from ..layers.checkpoint import loading as checkpoint
    from ..layers.speculation import workers
    from . import replay, report, speculative_steps

    yield from model_hooks(machine)
    yield from models.HOOKS
    yield from (*models.ROCM_HOOKS, warm_up.NO_SMALL_COPY) if machine.is_rocm else ()
    yield from speculation.hooks(machine)
    yield from workers.hooks(machine)
    yield speculative_steps.HOOK
    yield from prefill_graphs.hooks(machine)
    yield from replay.hooks(machine)
    yield from whole_images.HOOKS
    yield from kv_cache.HOOKS
    yield from checkpoint.HOOKS
    yield Hook("sglang.srt.model_loader.loader._initialize_model", AROUND, _build)
    yield Hook("sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends", AFTER, report.announce)
    yield Hook("sglang.srt.managers.scheduler.Scheduler.get_internal_state", AFTER, report.add_routes)
    yield Hook("sglang.srt.managers.scheduler.Scheduler.init_metrics_reporter", AFTER, metrics.export)
    if not machine.hardware.is_gpu:
        cpu.speculate_in_triton()
        yield from cpu.HOOKS
    elif machine.target.is_amd and toolchain.no_jit(machine):
        yield from toolchain.HOOKS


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


def _read_config(cls: Any, json_file: str) -> Any:
    """From bytes, as our commands read it, so that a config saved with a byte-order mark also starts."""
    return configs.with_older_rope_keys(cls._decode_special_floats(json.loads(Path(json_file).read_bytes())))


def install() -> None:
    machine = Machine.detect()
    hooks = [Hook("transformers.configuration_utils.PreTrainedConfig._dict_from_json_file", REPLACE, _read_config)]
    hooks += [configs.HOOK, lengths.HOOK, gguf.HOOK, *speculate.HOOKS]
    register_resolution_hook("handle_model_specific_adjustments")(arguments.let_lfm2_have_triton)
    register_resolution_hook("handle_cuda_graph_config")(prefill_graphs.choose)
    if not os.environ.get(DESCRIBING):
        register_resolution_hook("handle_model_source_paths")(arguments.resolve)
        hooks += [*admission.hooks(machine), chat_template.HOOK]
    if machine.target.family != "NVIDIA":
        hooks.append(quantization_methods.HOOK)
    if machine.target.is_amd:
        hooks.append(Hook("sglang.srt.utils.device.get_amdgpu_memory_capacity", REPLACE, gpus.capacity_mib))
        hooks.append(Hook("sglang.srt.utils.device.get_available_gpu_memory", AROUND, gpus.available_gib))
    apply(hooks)
    # A process that has not imported the scheduler by now may load no model, and is spared importing the layers.
    if "sglang.srt.managers.scheduler" in sys.modules:
        install_for_a_model()


@cache
def install_for_a_model() -> None:
    adopt(plan.handed_down())
    models.keep_norms_off_vllm()
    apply(list(_scheduler_hooks(Machine.detect())))
    hash_kernels()
    guard().remove()

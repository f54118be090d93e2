"""Builds a model on the meta device as a scheduler would, and asks SGLang how large a KV pool it would get.

Only for the process that describes a model: it publishes arguments and replaces SGLang's queries of memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_execution import (
    ModelRole,
    model_role_scope,
    resolve_model_execution_configs,
)
from sglang.srt.layers.dp_attention import initialize_dp_attention_flags
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization import unquant
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components import layer_setup, load_model_utils, spec_aux_hidden_state
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import (
    SpawnRanks,
    get_context,
    get_exec,
    get_model,
    get_parallel,
    get_schedule,
    get_spec,
    install_model_execution_configs,
    publish,
)
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ...errors import UserError, one_line
from ...fixes.architectures import modules
from ...fixes.kv_cache import widen_an_unscaled_cache
from ...hardware.machine import Machine
from ...layers.base import BuiltModel
from ...layers.checkpoint.choice import INSTEAD
from ...layers.checkpoint.files import headers_of
from ...layers.checkpoint.names import TOWER, section_of
from ...layers.checkpoint.rules import bare
from ...layers.drafting import draft_config, has_cheap_draft
from ...layers.gguf.config import with_packed_tables
from ...layers.linear import is_unquantized
from ...layers.schemes import INSTEAD_FOR_EXPERTS
from ...layers.speculation.draft import make_cheap, without_tables
from ...ops.gemm.linear import row_padding

_GROUPS = ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp", "dcp")


@dataclass(frozen=True)
class _DeviceGroup:
    """torch's, inside one of SGLang's."""

    world_size: int

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return self.world_size


@dataclass(frozen=True)
class _Group:
    """The first rank's view of a process group. Building a model reads a group's size, and sends nothing."""

    world_size: int
    rank = rank_in_group = local_rank = 0
    is_first_rank = True
    cpu_group = ca_comm = pynccl_comm = torch_symm_mem_comm = None

    @property
    def device_group(self) -> Any:
        return _DeviceGroup(self.world_size)

    @property
    def is_last_rank(self) -> bool:
        return self.world_size == 1


def _become_first_rank(server_args: Any) -> None:
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    parallel = get_parallel()
    groups = {f"{name}_group": _Group(getattr(parallel, f"{name}_size")) for name in _GROUPS}
    parallel.override_permanently(world_group=_Group(parallel.tp_size * parallel.pp_size), **groups)
    initialize_dp_attention_flags(server_args)
    # For the tensors that a model puts on the serving device by name.
    get_context().override(__name__, device="meta")
    install_model_execution_configs(resolve_model_execution_configs(_configs(model_config_of(server_args))))


def _configs(target: Any) -> dict[Any, Any]:
    has_draft = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm).has_draft_model()
    return {ModelRole.TARGET: target} | ({ModelRole.DRAFT: draft_config()} if has_draft else {})


def _method_or_refusal(stock: Callable[..., Any], method: str, layer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(layer, *args, **kwargs)
    except UserError:
        raise
    except (NotImplementedError, TypeError, ValueError, RuntimeError, ImportError) as error:
        part, instead = ("layers", INSTEAD) if isinstance(layer, LinearBase) else ("experts", INSTEAD_FOR_EXPERTS)
        raise UserError(
            f"SGLang has no kernel here for these {method} {part} ({one_line(error)}). {instead}"
        ) from error


def _quant_config(config: Any, load_config: Any) -> Any:
    quant_config = loader._get_quantization_config(config, load_config)
    if quant_config is not None:
        quant_config.get_quant_method = partial(_method_or_refusal, quant_config.get_quant_method, config.quantization)
    return quant_config


def _pad_rows(model: Any, machine: Machine) -> None:
    """The one step after loading that changes a weight's layout for our ops."""
    plain = [layer for layer in model.modules() if isinstance(layer, LinearBase) and is_unquantized(layer)]
    for layer in [*plain, *unquant._unquantized_lm_heads(model)]:
        weight = getattr(layer, "weight", None)
        if weight is not None and weight.dim() == 2 and weight.is_contiguous():
            n, k = weight.shape
            weight.data = weight.new_empty(n, k + row_padding(k, weight.dtype, machine))[:, :k]


def _on_meta(target: Any, role: Any, machine: Machine) -> tuple[Any, Any]:
    """The model and its quantization config."""
    config, load_config = _configs(target)[role], load_model_utils.build_model_selection_load_config(None)
    if config.is_draft_model and get_spec().speculative_draft_load_format:
        load_config = LoadConfig(load_format=get_spec().speculative_draft_load_format)
    quant_config = _quant_config(config, load_config)
    with (
        model_role_scope(role),
        set_default_torch_dtype(config.dtype),
        torch.device("meta"),
        without_tables(config),
        with_packed_tables(quant_config),
    ):
        model = loader._initialize_model(config, load_config, quant_config)
    modules.mend(model, config)
    _pad_rows(model, machine)
    widen_an_unscaled_cache(model)
    return model, quant_config


def build(server_args: Any, machine: Machine) -> BuiltModel:
    """`server_args` are resolved."""
    _become_first_rank(server_args)
    config = model_config_of(server_args)
    initialize_moe_config()
    model, quant_config = _on_meta(config, ModelRole.TARGET, machine)
    # Not `enable_batch_invariant_mode`, which also installs kernels and so needs a GPU.
    batch_invariant_ops._batch_invariant_MODE = get_exec().deterministic.enable_deterministic_inference
    _, kv_dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=get_model().kv_cache_dtype, quant_config=quant_config, model_dtype=config.dtype,
        is_draft_worker=False, is_dflash=False, speculative_draft_attention_backend=None, model_config=config,
    )  # fmt: skip
    return BuiltModel(model, config, machine, machine.pool_dtype(kv_dtype))


def build_draft(target: BuiltModel) -> BuiltModel | None:
    """Follows `build`. None where drafts come from no model."""
    if (config := _configs(target.config).get(ModelRole.DRAFT)) is None:
        return None
    model, _ = _on_meta(target.config, ModelRole.DRAFT, target.machine)
    if has_cheap_draft():
        make_cheap(model, target.model, target.config.vocab_size, target.machine)
    return BuiltModel(model, config, target.machine, target.kv_dtype)


def lacks_its_tower(built: BuiltModel) -> bool:
    """Many quantizers drop the tower's tensors, and leave its config."""
    names = [name for name, _ in built.model.named_parameters()]
    if TOWER not in map(section_of, names):
        return False
    headers = headers_of(built.config, load_model_utils.build_model_selection_load_config(None))
    # By what is there, since a tower may be stored under any name.
    of_the_text = {"lm_head", "mtp", *(bare(name).partition(".")[0] for name in names if section_of(name) != TOWER)}
    return headers is not None and all(bare(layer).partition(".")[0] in of_the_text for layer in headers.layers)


def sized_pool(built: BuiltModel, server_args: Any, free_bytes: float, weight_bytes: float) -> Any:
    """SGLang's MemoryPoolConfig."""
    _become_first_rank(server_args)
    kv_cache_configurator.get_available_gpu_memory = lambda *args, **kwargs: (free_bytes - weight_bytes) / 2**30
    config, model = built.config, built.model
    speculation = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    draft_layout = spec_aux_hidden_state.resolve_spec_aux_hidden_state_config(
        server_args=server_args, model_config=config, spec_algorithm=speculation, is_draft_worker=False
    )
    with model_role_scope(ModelRole.TARGET):
        sizing = kv_cache_configurator.KVCacheConfigurator(
            device="cuda", gpu_id=0, attn_dp_size=get_parallel().attn_dp_size, pp_size=1,
            pp_group=get_parallel().pp_group, model=model, model_config=config, server_args=server_args,
            kv_cache_dtype=built.kv_dtype, model_dtype=config.dtype, page_size=get_schedule().page_size,
            sliding_window_size=load_model_utils.resolve_sliding_window_size(model, config),
            spec_algorithm=speculation, is_draft_worker=False, post_capture_kv_active=False,
            spec_aux_config=draft_layout, is_hybrid_swa=config.is_hybrid_swa,
            is_hybrid_swa_compress=config.is_hybrid_swa_compress, use_mla_backend=built.is_mla,
            layer_info=layer_setup.resolve_layer_indices(model=model, model_config=config, is_draft_worker=False),
            forward_stream=None, req_to_token_pool=None, sampling_params_pool=None, token_to_kv_pool_allocator=None,
            memory_pool_config=None,
        )  # fmt: skip
        pool, _ = sizing._resolve_memory_pool_config(free_bytes / 2**30)
    return pool


def pool_tokens(built: BuiltModel, server_args: Any, free_bytes: float, weight_bytes: float) -> int:
    """SGLang's own sizing, which knows windows, MLA and recurrent state. 0 if it would refuse for want of room."""
    # On a GPU that is smaller than SGLang's own reserve, its default is negative.
    if resolving_view(server_args).mem_fraction_static <= 0:
        return 0
    try:
        return sized_pool(built, server_args, free_bytes, weight_bytes).max_total_num_tokens
    except (ValueError, RuntimeError, AssertionError):
        # If room is not the cause, this raises as well.
        sized_pool(built, server_args, 2**42, 0)
        return 0

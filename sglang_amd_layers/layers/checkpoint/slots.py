"""The places of a model that a checkpoint must fill: each parameter, and each shard and expert of one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ..int_weights import int_scheme
from . import names
from .ledger import Load
from .shapes import shards_in, shards_of

_CODES = ("weight", "qweight", "weight_packed")
_SCALES = ("scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")


class Slot(NamedTuple):
    owner: str
    """The path of `layer`."""
    name: str
    tensor: Tensor
    layer: Any
    parent: Any
    is_buffer: bool

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}".lstrip(".")

    @property
    def part(self) -> str:
        """What a checkpoint calls it."""
        return self.name.removeprefix("w13_").removeprefix("w2_") if isinstance(self.layer, FusedMoE) else self.name


def slots_of(model: Any) -> list[Slot]:
    """A tensor that has several names comes once."""
    modules, found = dict(model.named_modules()), {}
    for owner, layer in modules.items():
        saved = {name: one for name, one in layer._buffers.items() if name not in layer._non_persistent_buffers_set}
        for name, tensor in (layer._parameters | saved).items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = Slot(owner, name, tensor, layer, modules[owner.rpartition(".")[0]], name in saved)
    return list(found.values())


def is_needed(slot: Slot, has_quantized_codes: bool) -> bool | None:
    """None where a model makes room for something that only some checkpoints have."""
    if slot.is_buffer or isinstance(slot.layer, RadixAttention):
        return None
    method = getattr(slot.layer, "quant_method", None)
    if scheme := int_scheme(slot.layer) or int_scheme(
        getattr(method, "probes", {}).get(slot.name.partition("_")[0].replace("w13", "w1"))
    ):
        return slot.part in (*scheme.needed_names, "bias")
    if method is None or slot.part in (*_CODES, "bias", "weight_bias"):
        return True
    # A layer that is quantized as it loads makes its own scales.
    return has_quantized_codes if slot.part in _SCALES else None


def is_codes(slot: Slot) -> bool:
    return slot.part in _CODES


def _missing_shards(slot: Slot, loads: list[Load]) -> Iterator[tuple[str, Any]]:
    loaded = {shard for load in loads for shard in shards_in(load, slot.layer)}
    shards, parts = shards_of(slot.layer), names.parts_of(slot.owner, {})
    if len(parts) == 2 < len(shards):  # The delta net's q, k and v are stored as one.
        parts = [parts[0]] * (len(shards) - 1) + [parts[1]]
    for index, shard in enumerate(shards):
        if shard not in loaded:
            yield f"{parts[index] if len(parts) == len(shards) else slot.owner}.{slot.name}", shard


def _missing_experts(slot: Slot, loads: list[Load]) -> Iterator[tuple[str, Any]]:
    layer, loaded = slot.layer, {(load.expert, load.shard) for load in loads}
    if any(load.expert is None for load in loads):
        return
    shards = ["w2"] if slot.name.startswith("w2") else ["w1", "w3"] if layer.moe_runner_config.is_gated else ["w1"]
    count = layer._num_global_routed - get_exec().moe.ep_num_redundant_experts + layer.num_fused_shared_experts
    for expert in range(count):
        for shard in shards:
            if (expert, shard) in loaded or (expert, "w13") in loaded:
                continue
            if list(layer._weight_loader_expert_ids(slot.tensor, expert)):
                yield f"{names.expert_names(slot.owner, expert + 1)[shard][expert]}.{slot.part}", shard


def missing(slot: Slot, loads: list[Load]) -> Iterator[tuple[str, Any]]:
    """(a name for the tensor that did not come, its shard)"""
    if isinstance(slot.layer, FusedMoE) and slot.name.startswith(("w13_", "w2_")):
        if loads or not (slot.layer.with_bias and slot.tensor.dim() > 1):
            yield from _missing_experts(slot, loads)
        else:  # gpt-oss stacks its experts.
            yield f"{slot.owner}.{'down_proj' if slot.name.startswith('w2') else 'gate_up_proj'} ({slot.part})", None
    elif isinstance(slot.layer, LinearBase):
        yield from _missing_shards(slot, loads)
    elif not loads:
        yield slot.path, None

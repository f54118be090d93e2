"""The places of a model that a checkpoint must fill: each parameter, and each shard and expert of one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ..quantization.int_weights import IntScheme, int_scheme
from . import names
from .ledger import Load

_CODES = ("weight", "qweight", "weight_packed")
_BIASES = ("bias", "weight_bias")
_SCALES = ("scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")

Missing = Iterator[tuple[str, Any]]
"""(a name for a tensor that did not come, its shard)"""


def shards_of(layer: Any) -> tuple[Any, ...]:
    """The ids under which a linear layer's parts are loaded."""
    if isinstance(layer, linear.QKVParallelLinear):
        return "q", "k", "v"
    if isinstance(layer, linear.MergedColumnParallelRepeatedLinear):
        return tuple(range(len(layer.output_partition_sizes)))
    return tuple(range(len(layer.output_sizes))) if isinstance(layer, linear.MergedColumnParallelLinear) else (None,)


@dataclass(frozen=True, eq=False)
class Slot:
    owner: str
    """The path of `layer`."""
    name: str
    tensor: Any
    shape: tuple[int, ...]
    """As it was built. Repacking empties the tensor."""
    layer: Any
    parent: Any
    is_buffer: bool

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}".lstrip(".")

    @property
    def holds_experts(self) -> bool:
        return isinstance(self.layer, FusedMoE) and self.name.startswith(("w13_", "w2_"))

    @property
    def is_down(self) -> bool:
        return self.name.startswith("w2_")

    @property
    def part(self) -> str:
        """What a checkpoint calls it."""
        return self.name.partition("_")[2] if self.holds_experts else self.name

    @property
    def is_codes(self) -> bool:
        """Whether it is the weight itself, in any format."""
        return self.part in _CODES

    @property
    def shards(self) -> tuple[Any, ...]:
        if not self.holds_experts:
            return shards_of(self.layer)
        return ("w2",) if self.is_down else ("w1", "w3") if self.layer.moe_runner_config.is_gated else ("w1",)

    def shards_in(self, load: Load) -> tuple[Any, ...]:
        if load.shard is None or load.shard == "w13":
            return self.shards
        return load.shard if isinstance(load.shard, tuple) else (load.shard,)

    def _int_scheme(self) -> IntScheme | None:
        linears = getattr(getattr(self.layer, "quant_method", None), "linears", None)
        return int_scheme(linears["w2" if self.is_down else "w1"] if linears else self.layer)

    def is_needed(self, has_quantized_codes: bool, is_filled_elsewhere: bool) -> bool:
        """A model makes room for some things that not every checkpoint has. If one layer has them, all must."""
        if self.is_buffer or isinstance(self.layer, RadixAttention):
            return is_filled_elsewhere
        if getattr(getattr(self.layer, "quant_method", None), "loads_itself", False):
            return self.name == "bias"
        if scheme := self._int_scheme():
            return self.part in (*scheme.needed_names, *_BIASES)
        if 0 in self.shape:
            return False
        if getattr(self.layer, "quant_method", None) is None or self.is_codes or self.part in _BIASES:
            return True
        # A layer that is quantized as it loads makes its own scales.
        return has_quantized_codes if self.part in _SCALES else is_filled_elsewhere

    def _missing_shards(self, loads: list[Load]) -> Missing:
        loaded, parts = {shard for load in loads for shard in self.shards_in(load)}, names.parts_of(self.owner, {})
        if getattr(self.layer, "total_num_heads", None) == 0:  # Cross-attention has a layer for k and v alone.
            loaded.add("q")
        # The delta net's q, k and v are stored as one.
        parts = parts[:1] * (len(self.shards) - len(parts)) + parts
        if len(parts) > len(self.shards):  # The model joins them before it loads them.
            parts = [f"{parts[0]} with {parts[-1].rpartition('.')[2]}"]
        for shard, part in zip(self.shards, parts, strict=True):
            if shard not in loaded:
                yield f"{part}.{self.name}", shard

    def _missing_experts(self, loads: list[Load]) -> Missing:
        layer, loaded = self.layer, {(load.expert, shard) for load in loads for shard in self.shards_in(load)}
        count = layer._num_global_routed - get_exec().moe.ep_num_redundant_experts + layer.num_fused_shared_experts
        for shard in self.shards:
            # A load that names no expert holds them all.
            absent = [] if (None, shard) in loaded else [one for one in range(count) if (one, shard) not in loaded]
            stored = names.expert_names(self.owner, count)[shard] if absent else []
            for expert in absent:
                if list(layer._weight_loader_expert_ids(self.tensor, expert)):
                    yield f"{stored[expert]}.{self.part}", shard

    def missing(self, loads: list[Load]) -> Missing:
        if self.holds_experts and (loads or not self.layer.with_bias):
            yield from self._missing_experts(loads)
        elif self.holds_experts:  # gpt-oss stacks its experts.
            yield f"{self.owner}.{'down_proj' if self.is_down else 'gate_up_proj'} ({self.part})", None
        elif isinstance(self.layer, linear.LinearBase):
            yield from self._missing_shards(loads)
        elif not loads:
            yield self.path, None


def slots_of(model: Any) -> list[Slot]:
    """A tensor that has several names comes once."""
    modules, found = dict(model.named_modules()), dict[int, Slot]()
    for owner, layer in modules.items():
        unsaved = layer._non_persistent_buffers_set
        buffers: dict[str, Tensor] = {name: one for name, one in layer._buffers.items() if name not in unsaved}
        for name, tensor in (layer._parameters | buffers).items():
            if tensor is not None and id(tensor) not in found:
                parent = modules[owner.rpartition(".")[0]]
                found[id(tensor)] = Slot(owner, name, tensor, tuple(tensor.shape), layer, parent, name in buffers)
    return list(found.values())

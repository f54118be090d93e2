"""Loads quantized experts. Each tensor goes into our op's layout as it is read, so no second copy is ever held."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe import MoeRunner, MoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from torch import Tensor

from ...errors import UserError
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.packing import K_MULTIPLE
from ...kernels.quantization.weight import Weight
from ...settings import STOCK
from .methods import RoutedExperts, gating_of


class Part(NamedTuple):
    """Where one projection of one expert goes."""

    name: str
    expert: int
    kept: Weight
    """Of all the layer's experts."""
    half: int | None
    """0 for the gate and 1 for the up projection, which are kept as one."""
    is_interleaved: bool
    rows: range
    columns: range
    """This rank's part of the checkpoint's weight."""

    def _own_rows(self, both: Tensor) -> Tensor:
        if self.half is None:
            return both
        return both[self.half :: 2] if self.is_interleaved else both.chunk(2)[self.half]

    @property
    def weight(self) -> Tensor:
        return self._own_rows(self.kept.codes.data[self.expert])

    def table(self, of_all: Tensor | None) -> Tensor:
        """Its scales or zero points, as [N, groups]."""
        assert of_all is not None
        return self._own_rows(of_all.data[self.expert].T)


def add_parameter(
    layer: Any, name: str, loader: Callable[..., None], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    param = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    vars(param)["weight_loader"] = loader
    layer.register_parameter(name, param)
    return param


class QuantizedExperts(RoutedExperts, FusedMoEMethodBase):
    names: tuple[str, str, str]
    """What the checkpoint calls the tensors of a `Weight`."""
    formats: dict[str, WeightFormat]
    """Of w13 and w2."""
    in_blocks = False
    """Whether they are FP8 with a scale for each block."""

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        # Never run. SGLang asks it how tokens are dispatched.
        self.runner = MoeRunner(MoeRunnerBackend.TRITON, moe_runner_config)
        self.gating = gating_of(moe_runner_config)

    def weight(self, layer: Any, name: str) -> Weight:
        return Weight(self.formats[name], *(getattr(layer, f"{name}_{part}") if part else None for part in self.names))

    def get_triton_quant_info(self, layer: Any) -> Any:
        raise UserError(
            "LoRA cannot adapt quantized experts. Name --lora-target-modules without the MLP's projections, or leave "
            f"the experts to SGLang where it reads them: {STOCK}=experts."
        )


class LinearExperts(QuantizedExperts):
    """Those that a checkpoint stores as linear layers. `linears` are such layers, by shard, on the meta device."""

    interleaves = False

    def __init__(self, linears: dict[str, Any]) -> None:
        self.linears, self.is_gated = linears, "w3" in linears
        self.formats = {}

    def format_for(self, linear: Any, n: int, k: int) -> WeightFormat:
        """Of this rank's [n, k] part of a projection."""
        raise NotImplementedError

    @property
    def loaders(self) -> tuple[Callable[..., None], ...]:
        """For each of `names`, the method that loads it into a `Part`."""
        raise NotImplementedError

    def add_tensor(
        self, layer: Any, name: str, load: Callable[..., None], shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        return add_parameter(layer, name, partial(self._load, layer, load), shape, dtype)

    def create_tensors(self, layer: Any, prefix: str, linear: Any, experts: int, n: int, k: int) -> None:
        format = self.formats[prefix] = self.format_for(linear, n, k)
        for name, load, (shape, dtype) in zip(self.names, self.loaders, format.tensors(n, k).values(), strict=False):
            self.add_tensor(layer, f"{prefix}_{name}", load, (experts, *shape), dtype)

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **more: Any) -> None:
        width = more["intermediate_size_per_partition"]
        if width % K_MULTIPLE or hidden_size % K_MULTIPLE:
            fix = "a smaller --tp-size, or --ep-size with it" if layer.moe_tp_size > 1 else "a 16-bit checkpoint"
            raise UserError(
                f"Quantized experts of {hidden_size} x {width} on each GPU cannot run here: our kernels need multiples "
                f"of {K_MULTIPLE}. Use {fix}."
            )
        rows = 2 * width if self.is_gated else width
        for prefix, shard, n, k in (("w13", "w1", rows, hidden_size), ("w2", "w2", hidden_size, width)):
            self.create_tensors(layer, prefix, self.linears[shard], num_experts, n, k)
            for name, _ in self.linears[shard].named_parameters():
                if not hasattr(layer, f"{prefix}_{name}"):
                    # The model's loader looks for each of the checkpoint's tensors, such as an input's scale.
                    add_parameter(layer, f"{prefix}_{name}", partial(self._load_unused, name), (0,), torch.uint8)

    def check_unused(self, linear: Any, name: str, loaded: Tensor) -> None:
        """Raises UserError if a tensor that is not kept would have changed the weight."""

    def _load_unused(
        self, name: str, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        self.check_unused(self.linears[shard_id], name, loaded_weight)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        super().create_moe_runner(layer, moe_runner_config)
        self.gating = self.gating._replace(interleaved=self.interleaves and self.is_gated)

    def part(self, layer: Any, shard: str, expert: int) -> Part:
        width, rank = layer.intermediate_size_per_partition, 0 if layer.use_presharded_weights else layer.moe_tp_rank
        own, hidden = range(rank * width, (rank + 1) * width), range(layer.hidden_size)
        if shard == "w2":
            return Part("w2", expert, self.weight(layer, "w2"), None, False, hidden, own)
        half = int(shard == "w3") if self.is_gated else None
        return Part("w13", expert, self.weight(layer, "w13"), half, self.interleaves, own, hidden)

    def _load(
        self, layer: Any, load: Callable[..., None], param: Tensor, loaded_weight: Tensor, weight_name: str,
        shard_id: str, expert_id: int,
    ) -> None:  # fmt: skip
        for expert in layer._weight_loader_expert_ids(param, expert_id):
            load(self.part(layer, shard_id, expert), self.linears[shard_id], loaded_weight.to(param.device))


def kept_group(k: int, group: int, whole_k: int) -> int:
    """A rank's part of the inputs may end inside a group. Smaller groups then repeat its scale."""
    return 0 if group >= whole_k else math.gcd(k, group)


def fill_table(of_all: Tensor | None, part: Part, stored: Tensor, block: tuple[int, int]) -> None:
    """`stored` is [rows, groups], and each of its entries covers `block` of the whole weight."""
    table = part.table(of_all)
    for dim, (shard, kept, side) in enumerate(zip((part.rows, part.columns), table.shape, block, strict=True)):
        step = len(shard) // kept
        # In the usual cases, the whole table or a view of it saves several launches for each expert.
        if kept == stored.shape[dim] and step == side:
            continue
        if kept == 1 or (step == side and shard.start % side == 0):
            stored = stored.narrow(dim, shard.start // side, kept)
        else:
            stored = stored.index_select(dim, torch.arange(shard.start, shard.stop, step, device=table.device) // side)
    table.copy_(stored)


def shard_of(weight: Tensor, part: Part) -> Tensor:
    return weight[part.rows.start : part.rows.stop, part.columns.start : part.columns.stop]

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
from ...kernels.moe.experts import Matrices
from ...ops.quantization.int_linear import K_MULTIPLE
from ...settings import STOCK
from .methods import RoutedExperts, gating_of


class Part(NamedTuple):
    """Where one projection of one expert goes."""

    name: str
    expert: int
    kept: Matrices
    """Of all the layer's experts."""
    half: int | None
    """0 for the gate and 1 for the up projection, which are kept as one."""
    is_interleaved: bool
    rows: range
    columns: range
    """This rank's share of the checkpoint's weight."""

    def _own_rows(self, both: Tensor) -> Tensor:
        if self.half is None:
            return both
        return both[self.half :: 2] if self.is_interleaved else both.chunk(2)[self.half]

    @property
    def weight(self) -> Tensor:
        return self._own_rows(self.kept.weight.data[self.expert])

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
    names: tuple[str, str, str, str]
    """What the checkpoint calls the fields of `Matrices`."""
    in_blocks = False
    """Whether they are FP8 with a scale for each block."""

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        # Never run. SGLang asks it how tokens are dispatched.
        self.runner = MoeRunner(MoeRunnerBackend.TRITON, moe_runner_config)
        self.gating = gating_of(moe_runner_config)

    def matrices(self, layer: Any, name: str) -> Matrices:
        return Matrices._make(getattr(layer, f"{name}_{part}") if part else None for part in self.names)

    def get_triton_quant_info(self, layer: Any) -> Any:
        raise UserError(
            "LoRA cannot adapt quantized experts. Name --lora-target-modules without the MLP's projections, or leave "
            f"the experts to SGLang where it reads them: {STOCK}=experts."
        )


class LinearExperts(QuantizedExperts):
    """Those that a checkpoint stores as linear layers. `probes` are such layers, by shard, on the meta device."""

    interleaves = False

    def __init__(self, probes: dict[str, Any]) -> None:
        self.probes, self.is_gated = probes, "w3" in probes

    def create_matrices(self, add: Callable[..., Tensor], probe: Any, n: int, k: int) -> None:
        """Calls `add(name, a method that loads it into a Part, its shape for one expert, dtype)` for each tensor."""
        raise NotImplementedError

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **more: Any) -> None:
        def add(prefix: str, name: str, load: Callable[..., None], *shape: int, dtype: torch.dtype) -> Tensor:
            loader = partial(self._load, layer, load)
            return add_parameter(layer, f"{prefix}_{name}", loader, (num_experts, *shape), dtype)

        width = more["intermediate_size_per_partition"]
        if width % K_MULTIPLE or hidden_size % K_MULTIPLE:
            fix = "a smaller --tp-size, or --ep-size with it" if layer.moe_tp_size > 1 else "a 16-bit checkpoint"
            raise UserError(
                f"Quantized experts of {hidden_size} x {width} on each GPU cannot run here: our kernels need multiples "
                f"of {K_MULTIPLE}. Use {fix}."
            )
        rows = 2 * width if self.is_gated else width
        for prefix, probe, n, k in (("w13", "w1", rows, hidden_size), ("w2", "w2", hidden_size, width)):
            self.create_matrices(partial(add, prefix), self.probes[probe], n, k)
            for name, _ in self.probes[probe].named_parameters():
                if not hasattr(layer, f"{prefix}_{name}"):
                    # The model's loader looks for each of the checkpoint's tensors, such as an input's scale.
                    add_parameter(layer, f"{prefix}_{name}", partial(self._load_unused, name), (0,), torch.uint8)

    def check_unused(self, probe: Any, name: str, loaded: Tensor) -> None:
        """Raises UserError if a tensor that is not kept would have changed the weight."""

    def _load_unused(
        self, name: str, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        self.check_unused(self.probes[shard_id], name, loaded_weight)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        super().create_moe_runner(layer, moe_runner_config)
        self.gating = self.gating._replace(interleaved=self.interleaves and self.is_gated)

    def part(self, layer: Any, shard: str, expert: int) -> Part:
        width, rank = layer.intermediate_size_per_partition, 0 if layer.use_presharded_weights else layer.moe_tp_rank
        own, hidden = range(rank * width, (rank + 1) * width), range(layer.hidden_size)
        if shard == "w2":
            return Part("w2", expert, self.matrices(layer, "w2"), None, False, hidden, own)
        half = int(shard == "w3") if self.is_gated else None
        return Part("w13", expert, self.matrices(layer, "w13"), half, self.interleaves, own, hidden)

    def _load(
        self, layer: Any, load: Callable[..., None], param: Tensor, loaded_weight: Tensor, weight_name: str,
        shard_id: str, expert_id: int,
    ) -> None:  # fmt: skip
        for expert in layer._weight_loader_expert_ids(param, expert_id):
            load(self.part(layer, shard_id, expert), self.probes[shard_id], loaded_weight.to(param.device))


def kept_groups(k: int, group: int, whole_k: int) -> int:
    """A rank's share of the inputs may end inside a group. Smaller groups then repeat its scale."""
    return 1 if group >= whole_k else k // math.gcd(k, group)


def fill_table(of_all: Tensor | None, part: Part, stored: Tensor, block: tuple[int, int]) -> None:
    """`stored` is [rows, groups], and each of its entries covers `block` of the whole weight."""
    table = part.table(of_all)
    for dim, (share, kept, side) in enumerate(zip((part.rows, part.columns), table.shape, block, strict=True)):
        step = len(share) // kept
        # In the usual cases, the whole table or a view of it saves several launches for each expert.
        if kept == stored.shape[dim] and step == side:
            continue
        if kept == 1 or (step == side and share.start % side == 0):
            stored = stored.narrow(dim, share.start // side, kept)
        else:
            stored = stored.index_select(dim, torch.arange(share.start, share.stop, step, device=table.device) // side)
    table.copy_(stored)


def share_of(weight: Tensor, part: Part) -> Tensor:
    return weight[part.rows.start : part.rows.stop, part.columns.start : part.columns.stop]

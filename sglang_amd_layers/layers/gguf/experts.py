"""A layer's experts, as a GGUF file has them: one stack for each projection."""

from typing import Any

import numpy as np
import torch

from ...errors import UserError
from ...gguf_file.tensors import Source
from ...gguf_file.types import FLOATS
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.weight import Weight
from ..moe.loading import QuantizedExperts
from ..moe.methods import unsupported
from .linear import NO_UPDATES, misshapen, own_columns, packed_format

# SGLang's name -> the projections that it holds. Each gate row lies beside its up row.
_STACKS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
_NAMES = {"codes": "weight", "scale": "weight_scale", "bias": "weight_bias"}


class GgufExperts(QuantizedExperts):
    loads_itself = True

    def __init__(self, config: Any, sources: dict[str, Source]) -> None:
        """`sources` go by the last word of their names."""
        self.quant_config, self.sources, self.is_loaded = config, sources, False
        self.formats = {}

    def _check_shapes(self, layer: Any, hidden: int, width: int) -> None:
        file, experts = self.quant_config.file.contents.name, self.quant_config.expert_count
        if layer.num_fused_shared_experts:
            raise UserError(f"The shared experts of {file} run apart. Leave --enforce-shared-experts-fusion out.")
        for name, source in self.sources.items():
            n, k = (hidden, width) if name.startswith("down") else (width, hidden)
            expected = (experts, n) if name.endswith("bias") else (experts, n, k)
            if source.shape != expected:
                raise misshapen([source], expected, file)

    def _columns(self, layer: Any, name: str) -> Any:
        down, width = self.sources["down_proj"], layer.intermediate_size_per_partition
        return own_columns(down, layer.moe_tp_rank, width) if name == "w2" else None

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **more: Any) -> None:
        width, dtype = more["intermediate_size_per_partition"], more["params_dtype"]
        self._check_shapes(layer, hidden_size, width * layer.moe_tp_size)
        for name, n, k in (("w13", 2 * width, hidden_size), ("w2", hidden_size, width)):
            first, *others = (self.sources[projection] for projection in _STACKS[name])
            # One launch reads the gate and the up rows, so where their types differ both become floats.
            is_plain = first.stored.type in FLOATS or any(other.stored.type != first.stored.type for other in others)
            format = WeightFormat.plain(dtype) if is_plain else packed_format(first, self._columns(layer, name))
            tensors: dict[str, Any] = {"codes": ((n, k), dtype)} if is_plain else format.tensors(n, k)
            if "down_proj_bias" in self.sources:
                tensors["bias"] = (n,), torch.float32
            for part, (shape, own_dtype) in tensors.items():
                tensor = torch.zeros(num_experts, *shape, dtype=own_dtype)
                layer.register_parameter(f"{name}_{_NAMES[part]}", torch.nn.Parameter(tensor, requires_grad=False))
            self.formats[name] = format
        layer._derived_weight_cache_error = NO_UPDATES

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if why := unsupported(vars(moe_runner_config)):
            raise UserError(f"Experts in GGUF cannot run here: {why}. Leave that flag out.")
        super().create_moe_runner(layer, moe_runner_config)
        self.gating = self.gating._replace(interleaved=True)

    def weight(self, layer: Any, name: str) -> Weight:
        return Weight(
            self.formats[name], getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_weight_scale", None)
        )

    def _load(self, layer: Any, name: str, half: int, theirs: Any, ours: torch.Tensor) -> None:
        """`theirs` are the file's numbers of the experts that this rank has, and `ours` their places here."""
        file, projection, kept = self.quant_config.file, _STACKS[name][half], self.weight(layer, name)
        source, places = self.sources[projection], slice(half, None, len(_STACKS[name]))
        n = kept.n // len(_STACKS[name])
        first = layer.moe_tp_rank * n if name == "w13" else 0
        rows = (theirs[:, None] * source.stored.shape[1] + source.row_numbers()[first : first + n]).ravel()
        format = kept.format if kept.format.scale else None
        for part, weight in file.pieces(source, rows, self._columns(layer, name), format, ours.device, unit=n):
            experts = ours[part.start // n : part.stop // n]
            kept.codes.data[experts, places] = weight.codes.unflatten(0, (-1, n)).to(kept.codes.dtype)
            if weight.scale is not None:
                kept.scale.data[experts, :, places] = weight.scale.unflatten(1, (-1, n)).transpose(0, 1)
        # Of the ranks that share the width, one adds the second bias.
        if (bias := self.bias(layer, name)) is not None and (name == "w13" or layer.moe_tp_rank == 0):
            stored = file.floats(self.sources[f"{projection}_bias"], torch.float32, ours.device)
            bias.data[ours, places] = stored[theirs, first : first + n].to(ours.device)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_loaded:
            return
        experts = range(self.quant_config.expert_count)
        pairs = [(one, place) for one in experts for place in layer._weight_loader_expert_ids(layer.w2_weight, one)]
        theirs, ours = np.array(pairs, np.int64).reshape(-1, 2).T
        for name, projections in _STACKS.items():
            for half in range(len(projections)):
                self._load(layer, name, half, theirs, torch.as_tensor(ours, device=layer.w2_weight.device))
        self.is_loaded = True

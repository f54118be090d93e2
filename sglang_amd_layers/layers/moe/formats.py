"""How each quantized format stores its experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ...kernels.quantization import mxfp4
from ...kernels.quantization.format import FP8_BLOCK, MXFP4, WeightFormat
from ...kernels.quantization.packing import pack, unpack
from ..base import scheme_of
from ..quantization.fp8 import CHECKPOINT_FORMAT, quantized_by_rows
from ..quantization.int_formats import unpack_fields
from ..quantization.int_weights import NO_UPDATES, input_order
from .loading import LinearExperts, Part, QuantizedExperts, add_parameter, fill_table, kept_group, shard_of


class Mxfp4Experts(QuantizedExperts):
    """gpt-oss's. Its loader hands over this rank's part of all experts at once."""

    names = "weight", "weight_scale", ""

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **more: Any) -> None:
        self.formats = {"w13": MXFP4, "w2": MXFP4}
        # Ranks split the width in whole groups, and the last one's spare rows stay zero.
        width = math.ceil(more["intermediate_size_per_partition"] / MXFP4.group) * MXFP4.group
        loaders = {"weight": self._load_codes, "weight_scale": self._load_scales, "weight_bias": self._load_bias}
        for name, n, k in (("w13", 2 * width, hidden_size), ("w2", hidden_size, width)):
            tensors = *MXFP4.tensors(n, k).values(), ((n,), torch.float32)
            for (part, load), (shape, dtype) in zip(loaders.items(), tensors, strict=True):
                add_parameter(layer, f"{name}_{part}", load, (num_experts, *shape), dtype)

    def _load_codes(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        for kept, octets in zip(param.data, loaded, strict=True):
            kept[: len(octets), : octets.shape[1] // 4] = mxfp4.pack(unpack_fields(octets, 4))

    def _load_scales(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        param.data[:, : loaded.shape[2], : loaded.shape[1]] = loaded.mT

    def _load_bias(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        param.data[:, : loaded.shape[1]] = loaded


class Fp8Experts(LinearExperts):
    """The activations stay in 16 bits, and each projection keeps its own scales."""

    def __init__(self, linears: dict[str, Any], in_blocks: bool) -> None:
        super().__init__(linears)
        self.in_blocks = in_blocks
        scale_name = "weight_scale_inv" if hasattr(linears["w2"], "weight_scale_inv") else "weight_scale"
        self.names = "weight", scale_name, ""

    def format_for(self, linear: Any, n: int, k: int) -> WeightFormat:
        group = kept_group(k, FP8_BLOCK, linear.input_size) if self.in_blocks else 0
        rows = n // 2 if self.is_gated and linear is self.linears["w1"] else n
        # Otherwise this rank's rows may start inside a block, so each keeps a scale of its own.
        is_whole = self.in_blocks and rows % FP8_BLOCK == 0 and k % FP8_BLOCK == 0
        return WeightFormat("fp", 8, group, FP8_BLOCK if is_whole else 1, "float32")

    @property
    def loaders(self) -> tuple[Callable[..., None], ...]:
        return self._load_weight, self._load_scales

    def _load_weight(self, part: Part, linear: Any, loaded: Tensor) -> None:
        if linear.weight.dtype != CHECKPOINT_FORMAT:
            loaded, scale = quantized_by_rows(loaded)
            self._load_scales(part, linear, scale)
        elif loaded.dtype != CHECKPOINT_FORMAT:
            raise UserError(f"It is in {loaded.dtype}, not FP8. Check that config.json belongs to these weights.")
        part.weight.copy_(shard_of(loaded, part))

    def _load_scales(self, part: Part, linear: Any, loaded: Tensor) -> None:
        n, k = linear.weight.shape
        stored = loaded if self.in_blocks else loaded.reshape(-1, 1)
        shapes = [(math.ceil(n / FP8_BLOCK), math.ceil(k / FP8_BLOCK))] if self.in_blocks else [(1, 1), (n, 1)]
        if not loaded.is_floating_point():
            raise UserError(f"It is in {loaded.dtype}, and a scale is a float. Download the checkpoint again.")
        if stored.shape not in shapes:
            raise UserError(
                f"It has the shape {tuple(loaded.shape)}, where a weight of {(n, k)} needs {shapes[-1]}. Check that "
                "config.json belongs to these weights."
            )
        fill_table(part.kept.scale, part, stored, (FP8_BLOCK, FP8_BLOCK) if self.in_blocks else (n // len(stored), k))


class IntExperts(LinearExperts):
    """The dense layers' schemes read each format."""

    # A gate row beside its up row lets a kernel load their scales together.
    interleaves = True
    is_in_act_order = False

    def __init__(self, linears: dict[str, Any]) -> None:
        super().__init__(linears)
        scheme = scheme_of(linears["w2"])
        self.bits, self.index_name = scheme.bits, scheme.index_name
        self.names = scheme.codes_name, scheme.scale_name, scheme.zero_name if scheme.has_zeros else ""

    def format_for(self, linear: Any, n: int, k: int) -> WeightFormat:
        packing = scheme_of(linear).packing
        return replace(packing.format, group=kept_group(k, packing.group, packing.k))

    @property
    def loaders(self) -> tuple[Callable[..., None], ...]:
        return self._load_codes, self._load_scales, self._load_zeros

    def create_tensors(self, layer: Any, prefix: str, linear: Any, experts: int, n: int, k: int) -> None:
        super().create_tensors(layer, prefix, linear, experts, n, k)
        if hasattr(linear, self.index_name):
            shape = experts, k if self.is_in_act_order else 0
            index = self.add_tensor(layer, f"{prefix}_{self.index_name}", self._load_index, shape, torch.int32)
            # Dummy weights leave integers as they find them.
            index.data[:] = torch.arange(shape[1], device=index.device) // scheme_of(linear).packing.group

    def _load_codes(self, part: Part, linear: Any, loaded: Tensor) -> None:
        scheme = scheme_of(linear)
        codes = scheme.codes(scheme.as_layer(linear, self.names[0], loaded), slice(0, linear.output_size))
        part.weight.copy_(part.kept.format.decoder.pack(shard_of(codes, part), self.bits))

    def _load_scales(self, part: Part, linear: Any, loaded: Tensor) -> None:
        scales = scheme_of(linear).scales(scheme_of(linear).as_layer(linear, self.names[1], loaded))
        fill_table(part.kept.scale, part, scales.T, (1, scheme_of(linear).packing.group))

    def _load_zeros(self, part: Part, linear: Any, loaded: Tensor) -> None:
        zeros = scheme_of(linear).zeros(scheme_of(linear).as_layer(linear, self.names[2], loaded))
        fill_table(part.kept.offset, part, zeros.T, (1, scheme_of(linear).packing.group))

    def _load_index(self, part: Part, linear: Any, loaded: Tensor) -> None:
        self.check_unused(linear, self.index_name, loaded)

    def check_unused(self, linear: Any, name: str, loaded: Tensor) -> None:
        scheme_of(linear).check_unused(name, loaded)


class ActOrderExperts(IntExperts):
    """Each expert has its own order of inputs, so a token becomes one row for each of its experts."""

    is_in_act_order = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.indices = {name: getattr(layer, f"{name}_{self.index_name}") for name in ("w13", "w2")}
        self.indexed: set[tuple[str, int]] = set()
        self.is_sorted = False

    def _load_index(self, part: Part, linear: Any, loaded: Tensor) -> None:
        index = self.indices[part.name].data[part.expert]
        scheme_of(linear).as_layer(linear, self.index_name, loaded.int())
        if (part.name, part.expert) in self.indexed and not torch.equal(index, loaded.int()):
            raise UserError(
                f"An expert's gate and up projections differ in {self.index_name}, so they cannot run as one. Use a "
                "checkpoint without act-order."
            )
        self.indexed.add((part.name, part.expert))
        index.copy_(loaded)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        for expert in () if self.is_sorted else range(layer.num_local_experts):
            for name, shard in (("w13", "w1"), ("w2", "w2")):
                index, weight = self.indices[name].data[expert], self.weight(layer, name).codes.data[expert]
                index.copy_(input_order(index, scheme_of(self.linears[shard])))
                weight.copy_(pack(unpack(weight, self.bits)[:, index], self.bits))
            # The first GEMM then gives its outputs in the order that the second wants.
            order = self.indices["w2"].data[expert]
            rows = torch.stack([2 * order, 2 * order + 1], 1).flatten() if self.is_gated else order
            weight, *tables = (
                tensor.data[expert] for tensor in self.weight(layer, "w13").tensors if tensor is not None
            )
            for by_rows in (weight, *(table.T for table in tables)):
                by_rows.copy_(by_rows[rows])
        self.is_sorted, layer._derived_weight_cache_error = True, NO_UPDATES

    def compute(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor | None:
        rows = x.gather(1, self.indices["w13"][topk_ids].flatten(1).long()).view(topk_ids.numel(), -1)
        results = super().compute(layer, rows, topk_weights.reshape(-1, 1), topk_ids.reshape(-1, 1))
        assert results is not None
        return results.unflatten(0, topk_ids.shape).sum(1)

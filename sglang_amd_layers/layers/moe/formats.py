"""How each quantized format stores its experts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ...kernels.quantization import integers
from ...ops.moe.experts import pack_mxfp4_weight
from ...ops.quantization.fp8_linear import BLOCK
from ...ops.quantization.int_linear import K_MULTIPLE
from ..quantization.fp8 import CHECKPOINT_FORMAT, quantized_by_rows
from ..quantization.int_formats import unpack_fields
from ..quantization.int_weights import NO_UPDATES, IntScheme, input_order, int_scheme
from .loading import LinearExperts, Part, QuantizedExperts, add_parameter, fill_table, kept_groups, share_of


class Mxfp4Experts(QuantizedExperts):
    """gpt-oss's. Its loader hands over this rank's share of all experts at once."""

    weights = "mxfp4"
    names = "weight", "weight_scale", "", "weight_bias"

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **more: Any) -> None:
        # Ranks split the width in whole groups, and the last one's spare rows stay zero.
        width = math.ceil(more["intermediate_size_per_partition"] / K_MULTIPLE) * K_MULTIPLE
        for name, n, k in (("w13", 2 * width, hidden_size), ("w2", hidden_size, width)):
            for part, load, shape, dtype in (
                ("weight", self._load_codes, (n, k // 8), torch.int32),
                ("weight_scale", self._load_scales, (k // K_MULTIPLE, n), torch.uint8),
                ("weight_bias", self._load_bias, (n,), torch.float32),
            ):
                add_parameter(layer, f"{name}_{part}", load, (num_experts, *shape), dtype)

    def _load_codes(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        for kept, octets in zip(param.data, loaded, strict=True):
            kept[: len(octets), : octets.shape[1] // 4] = pack_mxfp4_weight(unpack_fields(octets, 4))

    def _load_scales(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        param.data[:, : loaded.shape[2], : loaded.shape[1]] = loaded.mT

    def _load_bias(self, param: Tensor, loaded: Tensor, **_: Any) -> None:
        param.data[:, : loaded.shape[1]] = loaded


class Fp8Experts(LinearExperts):
    """The activations stay in 16 bits, and each projection keeps its own scales."""

    weights = "fp8"

    def __init__(self, probes: dict[str, Any], in_blocks: bool) -> None:
        super().__init__(probes)
        self.in_blocks = in_blocks
        scale_name = "weight_scale_inv" if hasattr(probes["w2"], "weight_scale_inv") else "weight_scale"
        self.names = "weight", scale_name, "", ""

    def create_matrices(self, add: Callable[..., Tensor], probe: Any, n: int, k: int) -> None:
        groups = kept_groups(k, BLOCK, probe.input_size) if self.in_blocks else 1
        rows = n // 2 if self.is_gated and probe is self.probes["w1"] else n
        # Otherwise this rank's rows may start inside a block, so each keeps a scale of its own.
        is_whole = self.in_blocks and rows % BLOCK == 0 and k % BLOCK == 0
        add("weight", self._load_weight, n, k, dtype=CHECKPOINT_FORMAT)
        add(self.names[1], self._load_scales, groups, n // BLOCK if is_whole else n, dtype=torch.float32)

    def _load_weight(self, part: Part, probe: Any, loaded: Tensor) -> None:
        if probe.weight.dtype != CHECKPOINT_FORMAT:
            loaded, scale = quantized_by_rows(loaded)
            self._load_scales(part, probe, scale)
        elif loaded.dtype != CHECKPOINT_FORMAT:
            raise UserError(f"It is in {loaded.dtype}, not FP8. Check that config.json belongs to these weights.")
        part.weight.copy_(share_of(loaded, part))

    def _load_scales(self, part: Part, probe: Any, loaded: Tensor) -> None:
        n, k = probe.weight.shape
        stored = loaded if self.in_blocks else loaded.reshape(-1, 1)
        shapes = [(math.ceil(n / BLOCK), math.ceil(k / BLOCK))] if self.in_blocks else [(1, 1), (n, 1)]
        if not loaded.is_floating_point():
            raise UserError(f"It is in {loaded.dtype}, and a scale is a float. Download the checkpoint again.")
        if stored.shape not in shapes:
            raise UserError(
                f"It has the shape {tuple(loaded.shape)}, where a weight of {(n, k)} needs {shapes[-1]}. Check that "
                "config.json belongs to these weights."
            )
        fill_table(part.kept.scale, part, stored, (BLOCK, BLOCK) if self.in_blocks else (n // len(stored), k))


def _scheme(probe: Any) -> IntScheme:
    scheme = int_scheme(probe)
    assert scheme
    return scheme


class IntExperts(LinearExperts):
    """The dense layers' schemes read each format."""

    # A gate row beside its up row lets a kernel load their scales together.
    interleaves = True
    is_in_act_order = False

    def __init__(self, probes: dict[str, Any]) -> None:
        super().__init__(probes)
        scheme = _scheme(probes["w2"])
        self.bits, self.weights, self.index_name = scheme.bits, f"int{scheme.bits}", scheme.index_name
        self.names = scheme.codes_name, scheme.scale_name, scheme.zero_name if scheme.packing.zeros else "", ""

    def create_matrices(self, add: Callable[..., Tensor], probe: Any, n: int, k: int) -> None:
        packing = _scheme(probe).packing
        groups = kept_groups(k, packing.group, packing.k)
        add(self.names[0], self._load_codes, n, k * self.bits // 32, dtype=torch.int32)
        add(self.names[1], self._load_scales, groups, n, dtype=packing.scale_dtype)
        if packing.zeros:
            add(self.names[2], self._load_zeros, groups, n, dtype=torch.uint8)
        if hasattr(probe, self.index_name):
            index = add(self.index_name, self._load_index, k if self.is_in_act_order else 0, dtype=torch.int32)
            # Dummy weights leave integers as they find them.
            index.data[:] = torch.arange(index.shape[1], device=index.device) // packing.group

    def _load_codes(self, part: Part, probe: Any, loaded: Tensor) -> None:
        codes = _scheme(probe).codes(_scheme(probe).as_layer(probe, self.names[0], loaded), slice(0, probe.output_size))
        part.weight.copy_(integers.pack(share_of(codes, part), self.bits))

    def _load_scales(self, part: Part, probe: Any, loaded: Tensor) -> None:
        scales = _scheme(probe).scales(_scheme(probe).as_layer(probe, self.names[1], loaded))
        fill_table(part.kept.scale, part, scales.T, (1, _scheme(probe).packing.group))

    def _load_zeros(self, part: Part, probe: Any, loaded: Tensor) -> None:
        zeros = _scheme(probe).zeros(_scheme(probe).as_layer(probe, self.names[2], loaded))
        fill_table(part.kept.zero, part, zeros.T, (1, _scheme(probe).packing.group))

    def _load_index(self, part: Part, probe: Any, loaded: Tensor) -> None:
        self.check_unused(probe, self.index_name, loaded)

    def check_unused(self, probe: Any, name: str, loaded: Tensor) -> None:
        _scheme(probe).check_unused(name, loaded)


class ActOrderExperts(IntExperts):
    """Each expert has its own order of inputs, so a token becomes one row for each of its experts."""

    is_in_act_order = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.indices = {name: getattr(layer, f"{name}_{self.index_name}") for name in ("w13", "w2")}
        self.indexed: set[tuple[str, int]] = set()
        self.is_sorted = False

    def _load_index(self, part: Part, probe: Any, loaded: Tensor) -> None:
        index = self.indices[part.name].data[part.expert]
        _scheme(probe).as_layer(probe, self.index_name, loaded.int())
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
            for name, probe in (("w13", "w1"), ("w2", "w2")):
                index, weight = self.indices[name].data[expert], self.matrices(layer, name).weight.data[expert]
                index.copy_(input_order(index, _scheme(self.probes[probe])))
                weight.copy_(integers.pack(integers.unpack(weight, self.bits)[:, index], self.bits))
            # The first GEMM then gives its outputs in the order that the second wants.
            order = self.indices["w2"].data[expert]
            rows = torch.stack([2 * order, 2 * order + 1], 1).flatten() if self.is_gated else order
            weight, *tables = (tensor.data[expert] for tensor in self.matrices(layer, "w13") if tensor is not None)
            for by_rows in (weight, *(table.T for table in tables)):
                by_rows.copy_(by_rows[rows])
        self.is_sorted, layer._derived_weight_cache_error = True, NO_UPDATES

    def compute(self, layer: Any, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor | None:
        rows = x.gather(1, self.indices["w13"][ids].flatten(1).long()).view(ids.numel(), -1)
        results = super().compute(layer, rows, shares.reshape(-1, 1), ids.reshape(-1, 1))
        assert results is not None
        return results.unflatten(0, ids.shape).sum(1)

"""Counts the memory that a built model's weights take."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

from ...layers.attention.mla import absorbing
from ...layers.base import BuiltModel
from ...layers.linear import is_unquantized
from ...layers.quantization.int_weights import int_scheme
from ...layers.schemes import is_left_unloaded
from ...ops.quantization.copying import COPY_BYTES


class Weights(NamedTuple):
    """Named as in `preflight.memory.Needs`."""

    weight_bytes: int
    loading_bytes: int
    linear_bytes: int
    linear_elements: int
    copy_bytes: int
    """The largest 16-bit copy that a quantized layer may make for one call."""
    widest: int


def _bytes(modules: Iterable[Any]) -> int:
    """A tied or shared tensor counts once."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return sum({tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _repacking_adds(layers: Iterable[Any]) -> int:
    """Zero points widen to a byte each, and those of a symmetric checkpoint are dropped."""
    schemes = [(layer, scheme) for layer in layers if (scheme := int_scheme(layer))]
    return sum(scheme.packing.nbytes - sum(part.nbytes for part in scheme.stored(layer)) for layer, scheme in schemes)


def _copy_bytes(layer: Any, itemsize: int) -> int:
    if scheme := int_scheme(layer):
        return min(scheme.packing.n * scheme.packing.k * itemsize, COPY_BYTES)
    is_quantized = isinstance(layer, LinearBase) and not is_unquantized(layer)
    return torch.Size(_shape(layer)).numel() * itemsize if is_quantized else 0


def _shape(layer: Any) -> tuple[int, int]:
    """(N, K) on this rank, however the weight is packed. Experts count as one wide layer."""
    if isinstance(layer, FusedMoE):
        projections = 3 if layer.moe_runner_config.is_gated else 2
        return projections * layer.num_local_experts * layer.intermediate_size_per_partition, layer.hidden_size
    n = getattr(layer, "output_size_per_partition", layer.output_size)
    return n, getattr(layer, "input_size_per_partition", layer.input_size)


def _outputs(layer: Any) -> int:
    """Of one token. Each of its experts leaves a result, and what lies between its two GEMMs."""
    if isinstance(layer, FusedMoE):
        return (layer.top_k or 1) * (layer.hidden_size + layer.intermediate_size_per_partition)
    return _shape(layer)[0]


def _quantized_at_load(layer: Any) -> bool:
    config = getattr(layer.quant_method, "quant_config", None)
    return getattr(config, "is_checkpoint_fp8_serialized", None) is False


def weights_of(built: BuiltModel) -> Weights:
    layers = [named.module for named in built.modules(LinearBase | FusedMoE) if not named.in_tower]
    dense = [layer for layer in layers if isinstance(layer, LinearBase)]
    elements = {layer: torch.Size(_shape(layer)).numel() for layer in layers}
    itemsize, loading = built.config.dtype.itemsize, _bytes([built.model]) + _repacking_adds(built.model.modules())
    loading += itemsize * sum(torch.Size(_shape(mla.kv_b_proj)).numel() for mla in absorbing(built.model))
    saved = sum(elements[layer] * (itemsize - 1) for layer in layers if _quantized_at_load(layer))
    # Counted as the checkpoint has them, in half a byte.
    unfilled = sum(elements[layer] * (2 * itemsize - 1) // 2 for layer in layers if is_left_unloaded(layer, built))
    return Weights(
        weight_bytes=loading - unfilled - saved,
        loading_bytes=loading - unfilled,
        linear_bytes=_bytes(layers) + _repacking_adds(dense) - unfilled - saved,
        linear_elements=sum(elements.values()),
        copy_bytes=max(
            (_copy_bytes(named.module, itemsize) for named in built.modules() if not named.in_tower), default=0
        ),
        widest=max(map(_outputs, layers), default=0),
    )

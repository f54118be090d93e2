"""SGLang runs MLA's q_a_proj and kv_a_proj_with_mqa as one layer, with room for one per-tensor scale.

It keeps the first half's and silently applies it to both. Here each keeps its own, as in any other fused projection.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from ..layers.attention.mla import JOINED
from ..layers.quantization.int_weights import int_scheme

_SCALES = ("weight_scale", "input_scale")
_STORED_SCALES = tuple(f".{half}.{scale}" for half in ("q_a_proj", "kv_a_proj_with_mqa") for scale in _SCALES)


def _load_weights(stock: Callable[..., Any], weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
    """SGLang joins two vectors, but of two scalars it takes the first."""
    as_vectors = (
        (name, tensor.reshape(1) if name.endswith(_STORED_SCALES) and tensor.dim() == 0 else tensor)
        for name, tensor in weights
    )
    return stock(as_vectors, *args, **kwargs)


def _per_tensor_scales(layer: Any) -> list[Tensor]:
    return [param for name, param in layer.named_parameters() if name in _SCALES and param.shape == (1,)]


def keep_both_scales(model: Any) -> None:
    joined = [(part, layer) for part in model.modules() if (layer := getattr(part, JOINED, None)) is not None]
    affected = [(attention, layer) for attention, layer in joined if _per_tensor_scales(layer)]
    for attention, layer in affected:
        for scale in _per_tensor_scales(layer):
            scale.data = scale.data.repeat(2)
        layer.logical_widths = [attention.q_lora_rank, layer.output_size - attention.q_lora_rank]
        if scheme := int_scheme(layer):
            scheme.widths = layer.logical_widths
    if affected:
        model.load_weights = partial(_load_weights, model.load_weights)

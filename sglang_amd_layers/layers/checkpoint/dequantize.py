"""Loads quantized tensors into the layers that are built in 16 bits.

Such are routers, embeddings, layers that a model never quantizes, and fused projections whose parts differ in format.
"""

import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase, ReplicatedLinear
from torch import Tensor

from ...errors import UserError
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.weight import Weight
from ..quantization.fp8 import CHECKPOINT_FORMAT, fp8_method
from ..quantization.int_weights import int_scheme
from .choice import formats_in, headers_in, stored_format, stored_layers
from .harmless import is_for_activations
from .headers import is_quantized

Weights = Iterable[tuple[str, Tensor]]


def _is_wide(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and weight.is_floating_point() and weight.itemsize > 1


def _to_dequantize(model: Any, config: Any) -> set[str]:
    headers = headers_in(config)
    if headers is None or formats_in(config) is None:
        return set()
    wide, packed = set[str](), set[str]()
    for path, module in model.named_modules():
        if _is_wide(module):
            wide.update(getattr(module, "stored_layers", None) or stored_layers(config, path))
        else:
            packed.update(getattr(module, "stored_layers", ()))
    return {name for name in wide - packed if is_quantized(headers.layers.get(name, {}))}


def _from_fp8(tensors: dict[str, Tensor], block: list[int] | None, dtype: torch.dtype) -> Tensor:
    weight, scale = (
        tensors.pop("weight"),
        tensors.pop("weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"),
    )
    n, k = weight.shape
    rows, columns = block or (n if scale.numel() == 1 else 1, k)
    table = math.ceil(n / rows), math.ceil(k / columns)
    if weight.dtype != CHECKPOINT_FORMAT or scale.squeeze().shape != torch.empty(table, device="meta").squeeze().shape:
        raise ValueError(f"a weight of {(n, k)} in {weight.dtype} has scales of {tuple(scale.shape)}")
    return Weight(WeightFormat("fp", 8, columns, rows, "float32"), weight, scale.float().reshape(table).T).dequantize(
        dtype
    )


def _dense(name: str, tensors: dict[str, Tensor], config: Any, dtype: torch.dtype) -> Tensor:
    """Takes from `tensors` those that it reads."""
    outline = LinearBase(1, 1)
    outline.quant_method = config.layer_formats.method(stored_format(config, name), outline)
    if scheme := int_scheme(outline):
        unread = SimpleNamespace(**{scheme.codes_name: tensors[scheme.codes_name].to("meta")})
        n, k = scheme.codes(unread, slice(0, 2**31)).shape
        with torch.device("meta"):
            meta_layer = ReplicatedLinear(
                k, n, bias=False, params_dtype=torch.float32, quant_config=config, prefix=name
            )
        return meta_layer.scheme.dequantized(meta_layer, tensors, dtype)
    if method := fp8_method(outline):
        return _from_fp8(tensors, method.weight_block_size, dtype)
    raise ValueError("its format has no reader here")


def _dequantized(name: str, tensors: dict[str, Tensor], config: Any, dtype: torch.dtype) -> Weights:
    fix = "Download the checkpoint again, or use one that has this layer in 16 bits."
    try:
        weight = _dense(name, tensors, config, dtype)
    except KeyError as error:
        raise UserError(f"The checkpoint has no {name}.{error.args[0]}. {fix}") from error
    except (ValueError, IndexError, RuntimeError, NotImplementedError) as error:
        raise UserError(f"{name} cannot be dequantized: {str(error).rstrip('.')}. {fix}") from error
    if not bool(torch.stack(weight.aminmax()).isfinite().all()):
        raise UserError(f"{name} has scales that are not finite. {fix}")
    yield f"{name}.weight", weight
    yield from ((f"{name}.{part}", one) for part, one in tensors.items() if not is_for_activations(f".{part}"))


def dequantizing(weights: Weights, model: Any, config: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """`config` is the quantization config. A layer is held back until all its tensors have come."""
    pending: dict[str, dict[str, Tensor]] = {name: {} for name in _to_dequantize(model, config)}
    for name, tensor in weights:
        layer, _, part = name.rpartition(".")
        if layer not in pending:
            yield name, tensor
            continue
        # A streaming loader reuses its buffer.
        pending[layer][part] = tensor.to("cpu", copy=True)
        if pending[layer].keys() == config.stored_headers.layers[layer].keys():
            yield from _dequantized(layer, pending.pop(layer), config, dtype)

"""Rounds a draft's 16-bit weights to 4 bits. The target verifies every token, so only acceptance can suffer."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor

from ...kernels.quantization import packing
from ...kernels.quantization.format import WeightFormat
from ...settings import STOCK
from ..quantization.int_weights import IntScheme, Packing

GROUP = 128
_TOP_CODE = 15
# Rounding takes a few copies of them in float32, so this is some tens of MB of scratch.
ROWS_AT_ONCE = 1024
_NO_UPDATES = (
    f"The draft was rounded to 4 bits, and cannot be updated. Start the server with {STOCK}=draft to allow it."
)


def rounded(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[N, K] -> packed codes, and scales and zero points of [groups, N]."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    # The least positive float16, so that a group of zeros divides.
    scale = ((high - low) / _TOP_CODE).clamp(min=2**-24).half()
    zero = (-low / scale).round().clamp(0, _TOP_CODE)
    codes = (groups / scale + zero).round().clamp(0, _TOP_CODE).flatten(1)
    return packing.pack(codes, 4), scale[..., 0].T, zero[..., 0].T.to(torch.uint8)


class FourBits(IntScheme, LinearMethodBase):
    """A layer's method, as if it had been loaded from an AWQ checkpoint and repacked."""

    format_name, codes_name, bits = "The draft's 4-bit copy", "qweight", 4
    padding, is_repacked = 0, True

    def __init__(self, layer: Any, n: int, k: int, device: torch.device) -> None:
        format = WeightFormat("int", 4, GROUP if k > GROUP else 0, scale="float16", offset="zero_point")
        self.packing, self.weight_formats = Packing(format, n, k, act_order=False, splits_k=False), [format]
        tensors = {
            "qweight": torch.empty(n, k // 8, dtype=torch.int32, device=device),
            "int_scale": torch.empty(k // GROUP, n, dtype=torch.float16, device=device),
            "int_zero": torch.empty(k // GROUP, n, dtype=torch.uint8, device=device),
        }
        self.stored_names = list(tensors)
        for name, tensor in tensors.items():
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        layer.int_order, layer._derived_weight_cache_error = None, _NO_UPDATES

    def write(self, layer: Any, rows: Tensor | slice, weight: Tensor) -> None:
        layer.qweight.data[rows], layer.int_scale.data[:, rows], layer.int_zero.data[:, rows] = rounded(weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_weights(layer, x, bias)


def round_in_place(layer: Any) -> None:
    weight = layer.weight.data
    del layer.weight
    layer.quant_method = FourBits(layer, weight.shape[0], weight.shape[1], weight.device)
    for start in () if weight.is_meta else range(0, len(weight), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        layer.quant_method.write(layer, rows, weight[rows])

"""SGLang's own FP8 linear layers, loaded and called as a server does, so that `doctor` can check them."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...kernels.quantization.format import FP8_BLOCK, FP8_BLOCKS, FP8_CHANNELS
from ...kernels.quantization.weight import Weight
from .kernels import set_up_sglang

# A wider layer follows an activation, not a norm.
_WIDEST_NORM = 8192


def _after_a_fused_norm(multiply: Callable[[Any, None], Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
    """In decode, the norm before a layer quantizes for it, and hands over its scales in a layout of their own."""
    from sglang.srt.layers.layer_boundary.residual.add_norm import NormQuantReadout

    norm = SimpleNamespace(weight=x.new_ones(x.shape[1]), variance_epsilon=0.0)
    quantized, _ = NormQuantReadout().read(x, norm, "fp8")
    undone = multiply(quantized, None) * x.float().square().mean(-1, keepdim=True).sqrt()
    return (undone if bias is None else undone + bias).to(x.dtype)


def per_channel_config() -> Any:
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    tokens = fp8 | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": fp8 | {"strategy": "channel"}, "input_activations": tokens}
    return CompressedTensorsConfig.from_config({"format": "float-quantized", "config_groups": {"all": group}})


def _loaded(weight: Weight, dtype: torch.dtype) -> Any:
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    n, k, in_blocks = weight.n, weight.k, weight.format == FP8_BLOCKS
    config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[FP8_BLOCK] * 2 if in_blocks else None)
    layer = torch.nn.Module()
    outline = LinearBase(
        k, n, quant_config=per_channel_config() if weight.format == FP8_CHANNELS else config, prefix="layer"
    )
    vars(layer).update(quant_method=outline.quant_method, scheme=getattr(outline, "scheme", None))
    with weight.codes.device:
        outline.quant_method.create_weights(layer, k, [n], k, n, dtype, skip_block_quant_check=True, weight_loader=None)
    layer.get_parameter("weight").data.copy_(weight.codes)
    kept = layer.get_parameter("weight_scale_inv" if in_blocks else "weight_scale").data
    kept.copy_(weight.scale.T.reshape(kept.shape))
    outline.quant_method.process_weights_after_loading(layer)
    return layer


def calls(x: Tensor, weight: Weight, bias: Tensor | None) -> list[Callable[[], Tensor]]:
    """Each way that a server feeds the layer. Loading may shuffle the weight, and SGLang then picks the kernel."""
    set_up_sglang()
    from sglang.srt.layers.quantization.fp8_activation import aiter_takes_fp8_group_input

    layer = _loaded(weight, x.dtype)
    multiply = partial(layer.quant_method.apply, layer)
    is_fed_by_a_norm = aiter_takes_fp8_group_input(layer) and x.dtype == torch.bfloat16 and x.shape[1] <= _WIDEST_NORM
    return [
        partial(multiply, x, bias),
        *([partial(_after_a_fused_norm, multiply, x, bias)] if is_fed_by_a_norm else []),
    ]

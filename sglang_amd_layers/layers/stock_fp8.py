"""SGLang's own block-FP8 linear layer, loaded and called as a server does, so that `doctor` can check it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..ops.fp8_linear import BLOCK

# A wider layer follows an activation, not a norm.
_WIDEST_NORM = 8192


def _after_a_fused_norm(multiply: Callable[[Any, None], Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
    """In decode, the norm before a layer quantizes for it, and hands over its scales in a layout of their own."""
    from sglang.srt.layers.layer_boundary.residual.add_norm import NormQuantReadout

    norm = SimpleNamespace(weight=x.new_ones(x.shape[1]), variance_epsilon=0.0)
    quantized, _ = NormQuantReadout().read(x, norm, "fp8")
    undone = multiply(quantized, None) * x.float().square().mean(-1, keepdim=True).sqrt()
    return (undone if bias is None else undone + bias).to(x.dtype)


def calls(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> list[Callable[[], Tensor]]:
    """Each way that a server feeds the layer. Loading may shuffle the weight, and SGLang then picks the kernel."""
    # The first use of its platform is when the plugin settles SGLANG_USE_AITER, and stands in for sgl_kernel.
    from sglang.srt.platforms import current_platform  # noqa: F401, I001
    from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
    from sglang.srt.layers.quantization.fp8_activation import aiter_takes_fp8_group_input

    method = Fp8LinearMethod(Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[BLOCK, BLOCK]))
    layer, (n, k) = torch.nn.Module(), weight.shape
    with x.device:
        method.create_weights(layer, k, [n], k, n, x.dtype, skip_block_quant_check=True)
    layer.get_parameter("weight").data.copy_(weight)
    layer.get_parameter("weight_scale_inv").data.copy_(scale)
    method.process_weights_after_loading(layer)
    vars(layer)["quant_method"], multiply = method, partial(method.apply, layer)
    is_fed_by_a_norm = aiter_takes_fp8_group_input(layer) and x.dtype == torch.bfloat16 and k <= _WIDEST_NORM
    return [
        partial(multiply, x, bias),
        *([partial(_after_a_fused_norm, multiply, x, bias)] if is_fed_by_a_norm else []),
    ]

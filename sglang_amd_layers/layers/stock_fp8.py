"""SGLang's own block-FP8 linear layer, loaded and called as a server does, so that `doctor` can check it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..ops.fp8_linear import BLOCK


def prepare(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Callable[[], Tensor]:
    """Loading may convert the weight and shuffle it for AITER. Which kernel then runs is SGLang's choice."""
    # The first use of its platform is when the plugin settles SGLANG_USE_AITER, and stands in for sgl_kernel.
    from sglang.srt.platforms import current_platform  # noqa: F401, I001
    from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

    method = Fp8LinearMethod(Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[BLOCK, BLOCK]))
    layer, (n, k) = torch.nn.Module(), weight.shape
    with x.device:
        method.create_weights(layer, k, [n], k, n, x.dtype, skip_block_quant_check=True)
    layer.get_parameter("weight").data.copy_(weight)
    layer.get_parameter("weight_scale_inv").data.copy_(scale)
    method.process_weights_after_loading(layer)
    return partial(method.apply, layer, x, bias)

"""Other ways to multiply by `int_linear`'s weight. Each packs the same codes as its own kernel wants them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sglang_amd_layers.checks.candidates import Run
from sglang_amd_layers.kernels.quantization.packing import unpack
from sglang_amd_layers.routing.examples import Arguments

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _nibbles(codes: Tensor, order: Sequence[int] = range(8)) -> Tensor:
    """[rows, columns] -> int32 [rows, columns / 8]"""
    ordered = codes.to(torch.uint8).unflatten(1, (-1, 8))[..., list(order)]
    return (ordered[..., ::2] | ordered[..., 1::2] << 4).flatten(1).contiguous().view(torch.int32)


def stock_awq(arguments: Arguments) -> Run:
    """What SGLang runs on ROCm, as is `stock_gptq`."""
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_triton

    weight = arguments["weight"]
    codes, zeros = _nibbles(unpack(weight.codes, 4).T, _AWQ_ORDER), _nibbles(weight.offset, _AWQ_ORDER)
    return lambda: arguments["x"] @ awq_dequantize_triton(codes, weight.scale, zeros)


def stock_gptq(arguments: Arguments) -> Run:
    from sglang.kernels.ops.quantization.gptq_triton import gptq_w4a16_skinny_gemm, repack_gptq_w4_to_skinny

    weight = arguments["weight"]
    x = arguments["x"]
    codes = repack_gptq_w4_to_skinny(_nibbles(unpack(weight.codes, 4)).T.contiguous(), x.shape[1])
    scales, zeros = weight.scale.T.contiguous(), _nibbles(weight.offset).T.contiguous()
    return partial(gptq_w4a16_skinny_gemm, x, codes, scales, weight.format.group, zeros)


def torch_int4(arguments: Arguments) -> Run:
    """It takes only bfloat16, and adds an offset to (code - 8) * scale."""
    weight = arguments["weight"]
    codes, scale = unpack(weight.codes, 4).to(torch.uint8), weight.scale.float()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.stack([scale, (8 - weight.offset.float()) * scale], dim=-1).bfloat16()
    return partial(torch._weight_int4pack_mm, arguments["x"].bfloat16(), packed, weight.format.group, table)

"""Other ways to multiply by `int_linear`'s weight. Each packs the same codes as its own kernel wants them."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_amd_layers.checks.candidates import Run
from sglang_amd_layers.kernels.quantization.integers import unpack
from sglang_amd_layers.kernels.reference import dequantize_integers
from sglang_amd_layers.routing.examples import Arguments

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _nibbles(codes: Tensor, order: Sequence[int] = range(8)) -> Tensor:
    """[rows, columns] -> int32 [rows, columns / 8]"""
    ordered = codes.to(torch.uint8).unflatten(1, (-1, 8))[..., list(order)]
    return (ordered[..., ::2] | ordered[..., 1::2] << 4).flatten(1).contiguous().view(torch.int32)


def _group(arguments: Arguments) -> int:
    return arguments["x"].shape[1] // len(arguments["scale"])


def sixteen_bit_gemm(arguments: Arguments) -> Run:
    x, weight = arguments["x"], arguments["weight"]
    bits = 32 * weight.shape[1] // x.shape[1]
    return partial(F.linear, x, dequantize_integers(weight, arguments["scale"], arguments["zero"], bits, x.dtype))


def stock_awq(arguments: Arguments) -> Run:
    """What SGLang runs on ROCm, as is `stock_gptq`."""
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_triton

    codes, zeros = _nibbles(unpack(arguments["weight"], 4).T, _AWQ_ORDER), _nibbles(arguments["zero"], _AWQ_ORDER)
    return lambda: arguments["x"] @ awq_dequantize_triton(codes, arguments["scale"], zeros)


def stock_gptq(arguments: Arguments) -> Run:
    from sglang.kernels.ops.quantization.gptq_triton import gptq_w4a16_skinny_gemm, repack_gptq_w4_to_skinny

    x = arguments["x"]
    codes = repack_gptq_w4_to_skinny(_nibbles(unpack(arguments["weight"], 4)).T.contiguous(), x.shape[1])
    scales, zeros = arguments["scale"].T.contiguous(), _nibbles(arguments["zero"]).T.contiguous()
    return partial(gptq_w4a16_skinny_gemm, x, codes, scales, _group(arguments), zeros)


def torch_int4(arguments: Arguments) -> Run:
    """It takes only bfloat16, and adds an offset to (code - 8) * scale."""
    codes, scale = unpack(arguments["weight"], 4).to(torch.uint8), arguments["scale"].float()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.stack([scale, (8 - arguments["zero"].float()) * scale], dim=-1).bfloat16()
    return partial(torch._weight_int4pack_mm, arguments["x"].bfloat16(), packed, _group(arguments), table)

"""SGLang's own kernels for experts and their router, as ROCm runs them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from sglang_amd_layers.kernels.quantization.packing import unpack
from sglang_amd_layers.layers.baselines.kernels import set_up_sglang
from sglang_amd_layers.routing.examples import Arguments

# The calls of one timing share their weights, and so their repacked copies.
_repacked: dict[str, tuple[Tensor, tuple[Tensor, Tensor, Tensor]]] = {}


def _in_stock_layout(arguments: Arguments, name: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The weight, its scales and its zero points. Two codes, or the zero points of two rows, share a byte."""
    _, weight, scale, offset = arguments[name]
    if scale is None:
        return weight, None, None
    if _repacked.get(name, [None])[0] is not weight:
        codes, zeros = unpack(weight, 4).byte(), offset.mT
        stored = (
            codes[..., ::2] | codes[..., 1::2] << 4,
            scale.mT,
            zeros[:, ::2] | zeros[:, 1::2] << 4,
        )
        _repacked[name] = weight, (stored[0].contiguous(), stored[1].contiguous(), stored[2].contiguous())
    return _repacked[name][1]


def stock_gemms(arguments: Arguments) -> Callable[[], Tensor]:
    """Only the two launches are timed, with their default tiles. The sort, the activation and the sum are done once."""
    set_up_sglang()
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import invoke_fused_moe_kernel
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config import get_default_config
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    x, weights, ids = arguments["x"], arguments["topk_weights"], arguments["topk_ids"]
    (experts, rows, _), (tokens, top_k) = arguments["gate_up"].codes.shape, ids.shape
    config = get_default_config(tokens, experts, rows // 2, x.shape[1], top_k, None, False)
    aligned = moe_align_block_size(ids, config["BLOCK_SIZE_M"], experts)

    def launcher(name: str, inputs: Tensor, out: Tensor) -> Callable[[], None]:
        weight, scale, zero = _in_stock_layout(arguments, name)
        return partial(
            invoke_fused_moe_kernel, inputs, weight, None, out, None, scale, zero, weights, ids, *aligned,
            name == "down", 1 if name == "down" else top_k, config, compute_type=tl.bfloat16, use_fp8_w8a8=False,
            use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=scale is not None, per_channel_quant=False,
            block_shape=None if scale is None else [0, inputs.shape[1] // scale.shape[2]], filter_expert=False,
        )  # fmt: skip

    both, results = x.new_empty(ids.numel(), rows), x.new_empty(tokens, top_k, x.shape[1])
    first = launcher("gate_up", x, both)
    first()
    gate, up = (
        both.float().unflatten(1, (-1, 2)).unbind(2) if arguments["gating"].interleaved else both.float().chunk(2, 1)
    )
    second = launcher("down", (F.silu(gate) * up).to(x.dtype), results)
    second()
    total = results.sum(1)

    def run() -> Tensor:
        first()
        second()
        return total

    return run


def stock_router(arguments: Arguments) -> Callable[[], Any]:
    set_up_sglang()
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    return partial(moe_fused_gate, arguments["logits"], None, arguments["top_k"], scoring_func="softmax")

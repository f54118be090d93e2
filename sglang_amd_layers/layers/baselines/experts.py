"""SGLang's own experts and router, loaded and called as a server does, so that their calls to AITER can be checked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Gating
from ...kernels.quantization import mxfp4
from ...kernels.quantization.format import FP8_BLOCK, MXFP4, WeightFormat
from ...kernels.quantization.weight import Weight
from .fp8 import per_channel_config
from .kernels import set_up_sglang


def _quant_config(format: WeightFormat) -> Any:
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    if not format.scale:
        return None
    if format == MXFP4:
        return Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
    if format.scale_rows == FP8_BLOCK:
        return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[FP8_BLOCK, FP8_BLOCK])
    # One scale for a tensor is repeated for each channel, and goes to the same kernel.
    return per_channel_config()


def _as_stored(format: WeightFormat, codes: Tensor) -> Tensor:
    """A checkpoint has MXFP4's codes in order, two in a byte."""
    if format != MXFP4:
        return codes
    codes = mxfp4.unpack(codes).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _fill(param: Tensor, values: Tensor) -> None:
    """The rest of the parameter is padding."""
    param.data[tuple(map(slice, values.shape))] = values


def _load(layer: Any, name: str, weight: Weight, bias: Tensor | None) -> None:
    for param, matrix in zip(layer.get_parameter(f"{name}_weight"), weight.codes, strict=True):
        _fill(param, _as_stored(weight.format, matrix))
    if (scale := weight.scale) is not None:
        is_inverse = hasattr(layer, f"{name}_weight_scale_inv")
        _fill(layer.get_parameter(f"{name}_weight_scale_inv" if is_inverse else f"{name}_weight_scale"), scale.mT)
    if bias is not None:
        _fill(layer.get_parameter(f"{name}_weight_bias"), bias)


def prepare_experts(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Weight, down: Weight, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, gating: Gating,
) -> Callable[[], Tensor]:  # fmt: skip
    """Takes the arguments of `routed_experts`."""
    set_up_sglang()
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.runtime_context import get_parallel

    count, hidden, ids = len(down.codes), x.shape[1], topk_ids
    clamped = {
        "gemm1_alpha": gating.alpha,
        "gemm1_clamp_limit": gating.limit,
        "gate_up_interleaved": gating.interleaved,
    }
    with x.device, get_parallel().override(moe_ep_rank=0, moe_tp_rank=0):
        layer = FusedMoE(
            count, hidden, down.k, layer_id=0, top_k=ids.shape[1], params_dtype=x.dtype,
            quant_config=_quant_config(gate_up.format), prefix="experts", with_bias=down_bias is not None,
            **clamped if gating.kind == "clamped" else {"activation": gating.kind},
        )  # fmt: skip
    if not layer.runner_backend.is_aiter():
        raise ValueError("SGLang does not give these experts to AITER")
    _load(layer, "w13", gate_up, gate_up_bias)
    _load(layer, "w2", down, down_bias)
    layer.quant_method.process_weights_after_loading(layer)
    if (ids < 0).any():
        # AITER is given the ids of other ranks' experts too, with a mask of those that are here.
        layer.dispatcher.expert_mask_gpu = (torch.arange(2 * count, device=x.device) < count).int()
        ids = ids.where(ids >= 0, count + torch.arange(ids.shape[1], device=x.device).int() % count)
    # A server's have a fresh tensor's strides, even for one token.
    chosen = StandardTopKOutput(topk_weights, ids.clone(memory_format=torch.contiguous_format), None)

    def run() -> Tensor:
        out = layer.quant_method.apply(layer, StandardDispatchOutput(x.clone(), None, chosen)).hidden_states
        return out[:, :hidden]

    return run


def prepare_router(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None, groups: int, kept_groups: int
) -> Callable[[], tuple[Tensor, Tensor]]:
    """Takes the arguments of our `choose_experts`, and puts the best first as that does."""
    set_up_sglang()
    from sglang.srt.layers.moe import topk

    # DeepSeek and GLM ask for groups even if they have only one.
    is_grouped = groups > 1 or (scoring == "sigmoid" and bias is not None)
    config = topk.TopKConfig(
        top_k=top_k, scoring_func=scoring, renormalize=renormalize, correction_bias=bias, use_grouped_topk=is_grouped,
        num_expert_group=groups, topk_group=kept_groups,
    )  # fmt: skip
    scores = logits.double().softmax(1) if scoring == "softmax" else logits.double().sigmoid()
    merits = scores if bias is None else scores + bias

    def run() -> tuple[Tensor, Tensor]:
        weights, ids, *_ = topk.select_experts(torch.zeros_like(logits), logits.clone(), config)
        order = merits.gather(1, ids.long()).argsort(descending=True)
        return weights.gather(1, order), ids.gather(1, order)

    return run

"""AITER's experts and routers. Every expert runs on every token, so that nothing syncs under graph capture."""

import torch
import torch.nn.functional as F

from . import FP8, HALF, _in_fp8, finish, require, require_dense, shuffle_weight

# From this many tokens, MXFP4 weights meet FP8 activations.
_FP8_FROM = 256


def shuffle_weight_a16w4(src, NLane, gate_up):
    return shuffle_weight(src.data)


def shuffle_scale_a16w4(src, experts_cnt, gate_up):
    return src.flip(1)


def _through_fp8(values, group):
    groups = values.unflatten(1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
    return (_in_fp8(groups / scale).float() * scale).flatten(1)


def _from_mxfp4(octets, scale):
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(1).long()
    exponent, half = codes // 2 % 4, codes % 2 / 2
    values = torch.where(exponent > 0, (1 + half) * 2.0 ** (exponent - 1), half) * (1 - 2 * (codes // 8))
    return values * (2.0 ** (scale.flip(1).float() - 127)).repeat_interleave(32, 1)


def _product(kind, x, weights, scales, biases, expert):
    weight = shuffle_weight(weights[expert].view(torch.uint8) if kind == "per_1x32" else weights[expert])
    if kind == "per_1x32":
        weight = _from_mxfp4(weight, scales.view(len(weights), len(weight), -1)[expert])
        x = _through_fp8(x, 32) if len(x) >= _FP8_FROM else x
    elif kind == "per_128x128":
        weight = weight.float() * scales[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
        x = _through_fp8(x, 128)
    elif kind == "per_Token":
        weight, x = weight.float() * scales[expert].view(-1, 1), _through_fp8(x, x.shape[1])
    return F.linear(x, weight.float(), None if biases is None else biases[expert])


def _gated(activation, both, limit):
    gate, up = both.chunk(2, 1)
    if activation != "Swiglu":
        return {"Silu": F.silu, "Gelu": F.gelu}[activation](gate) * up
    gate = gate.clamp(max=limit)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=None, quant_type=None,
    doweight_stage1=False, w1_scale=None, w2_scale=None, a1_scale=None, a2_scale=None, moe_sorting_dispatch_policy=0,
    hidden_pad=0, intermediate_pad=0, bias1=None, bias2=None, swiglu_limit=None, gate_mode=None,
):  # fmt: skip
    kind, activation = (member.__name__.rpartition(".")[2] for member in (quant_type, activation))
    require_dense(hidden_states, w1, w2, topk_weight, topk_ids)
    require(hidden_states.dtype in HALF and not doweight_stage1, "16-bit tokens, weighted at the end")
    require((topk_weight.dtype, topk_ids.dtype) == (torch.float32, torch.int32), "float32 weights and int32 ids")
    require(getattr(w1, "is_shuffled", False), "weights that are marked as shuffled")
    require(w1.dtype == {"No": hidden_states.dtype, "per_1x32": torch.float4_e2m1fn_x2}.get(kind, FP8), "weight dtype")
    require(w1.shape[1] % 256 == 0, "a width that is a multiple of 128")
    ids = topk_ids.long()
    if expert_mask is not None:
        ids = (expert_mask.cumsum(0) - 1).where(expert_mask > 0, -1)[ids]
    out = torch.zeros_like(hidden_states)
    for expert in range(len(w1)):
        between = _gated(activation, _product(kind, hidden_states.float(), w1, w1_scale, bias1, expert), swiglu_limit)
        result = _product(kind, between.to(out.dtype).float(), w2, w2_scale, bias2, expert)
        out += (result * (topk_weight * (ids == expert)).sum(1, keepdim=True)).to(out.dtype)
    return finish("experts", out)


def _choose(scores, merits, weights, ids, renormalize, factor=1.0):
    """Worst first, since the real ones promise no order."""
    ids.copy_(merits.topk(ids.shape[1]).indices.flip(1))
    chosen = scores.gather(1, ids.long())
    weights.copy_(finish("router", factor * chosen / (chosen.sum(1, keepdim=True) if renormalize else 1)))
    return weights, ids


def fused_topk(hidden_states, gating_output, topk, renormalize, topk_ids=None, topk_weights=None):
    scores = gating_output.float().softmax(1)
    return _choose(scores, scores, topk_weights, topk_ids, renormalize)


def topk_gating(
    topk_weights, topk_indices, gating_output, correction_bias=None, need_renorm=True, routed_scaling_factor=1.0,
    score_func="sqrtsoftplus",
):  # fmt: skip
    require(score_func == "softmax" and correction_bias is None, "a plain softmax")
    scores = gating_output.float().softmax(1)
    _choose(scores, scores, topk_weights, topk_indices, need_renorm, routed_scaling_factor)


def biased_grouped_topk(
    gating_output, correction_bias, topk_weights, topk_ids, num_expert_group, topk_group, need_renorm,
    routed_scaling_factor=1.0,
):  # fmt: skip
    require(gating_output.dtype == correction_bias.dtype, "a bias in the dtype of the logits")
    scores = gating_output.float().sigmoid()
    groups = (scores + correction_bias).unflatten(1, (num_expert_group, -1))
    merits = groups.topk(2).values.sum(2)
    is_kept = merits >= merits.topk(topk_group).values[:, -1:]
    merits = groups.where(is_kept[..., None], -torch.inf).flatten(1)
    _choose(scores, merits, topk_weights, topk_ids, need_renorm, routed_scaling_factor)

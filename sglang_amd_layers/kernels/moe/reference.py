"""The router and the experts in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..gemm.epilogue import Gating
from ..quantization.weight import Weight


def choose_experts(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None, groups: int, kept_groups: int
) -> tuple[Tensor, Tensor]:
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    choice = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    if kept_groups < groups:
        merit = choice.topk(1 if bias is None else 2).values.sum(-1)
        dropped = merit.argsort(descending=True, stable=True)[:, kept_groups:, None]
        choice = choice.scatter(1, dropped.expand(-1, -1, choice.shape[2]), -torch.inf)
    topk_ids = choice.flatten(1).argsort(descending=True, stable=True)[:, :top_k]
    topk_weights = scores.gather(1, topk_ids)
    if renormalize:
        topk_weights /= topk_weights.sum(-1, keepdim=True) + 1e-20
    return topk_weights, topk_ids.int()


def _project(x: Tensor, weight: Weight, bias: Tensor | None, expert: int) -> Tensor:
    """In float32."""
    values = weight.expert(expert).dequantize(torch.float32) if weight.format.scale else weight.codes[expert]
    product = F.linear(x.to(values.dtype), values).float()
    return product if bias is None else product + bias[expert]


def _gated(both: Tensor, gating: Gating) -> Tensor:
    if gating.kind == "relu2":
        return both.relu().square()
    gate, up = (both[:, ::2], both[:, 1::2]) if gating.interleaved else both.chunk(2, 1)
    if gating.kind == "clamped":
        gate = gate.clamp(max=gating.limit)
        return gate * (gating.alpha * gate).sigmoid() * (up.clamp(-gating.limit, gating.limit) + 1)
    return reference.activated(gate, gating.kind) * up


def experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gating: Gating,
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
    # A graph cannot ask which tokens an expert has, so there each expert works on all of them.
    in_graph = x.is_cuda and torch.cuda.is_current_stream_capturing()
    everyone = torch.arange(len(x), device=x.device)
    for expert in range(len(down.codes)) if in_graph else topk_ids.unique().tolist():
        if 0 <= expert < len(down.codes):
            chosen = topk_ids == expert
            tokens = everyone if in_graph else everyone[chosen.any(1)]
            between = _gated(_project(x[tokens], gate_up, gate_up_bias, expert), gating)
            result = _project(between, down, down_bias, expert)
            weight = topk_weights.where(chosen, 0).sum(1, keepdim=True)
            total[tokens] += (result * weight[tokens]).where(chosen[tokens].any(1, keepdim=True), 0)
    return total.to(x.dtype)

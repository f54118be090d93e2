"""Plain torch twins of the router's and the experts' kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..quantization.integers import unpack
from ..quantization.mxfp4 import trade_back
from .experts import Gating, Matrices


def choose_experts(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None, groups: int, kept_groups: int
) -> tuple[Tensor, Tensor]:
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    choice = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    if kept_groups < groups:
        merit = choice.topk(1 if bias is None else 2).values.sum(-1)
        dropped = merit.argsort(descending=True, stable=True)[:, kept_groups:, None]
        choice = choice.scatter(1, dropped.expand(-1, -1, choice.shape[2]), -torch.inf)
    ids = choice.flatten(1).argsort(descending=True, stable=True)[:, :top_k]
    shares = scores.gather(1, ids)
    return shares / (shares.sum(-1, keepdim=True) + 1e-20) if renormalize else shares, ids.int()


def _dequantize_mxfp4(weight: Tensor, scale: Tensor) -> Tensor:
    codes = unpack(trade_back(weight), 4).unflatten(1, (len(scale), -1))
    tiny = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16)
    return (tiny.float() * 2.0**14 * (scale.T[..., None].float() - 127).exp2()).flatten(1)


def _project(x: Tensor, matrices: Matrices, expert: int) -> Tensor:
    """In float32."""
    weight, scale, zero, bias = (None if tensor is None else tensor[expert] for tensor in matrices)
    assert weight is not None
    if scale is not None and scale.dtype == torch.uint8:
        weight = _dequantize_mxfp4(weight, scale)
    elif scale is not None and weight.is_floating_point():
        block = len(weight) // scale.shape[1], x.shape[1] // len(scale)
        weight = reference.dequantize(weight, scale.T, block, torch.float32)
    elif scale is not None:
        weight = reference.dequantize_integers(weight, scale, zero, 32 * weight.shape[1] // x.shape[1], torch.float32)
    product = F.linear(x.to(weight.dtype), weight).float()
    return product if bias is None else product + bias


def _gated(both: Tensor, gating: Gating) -> Tensor:
    if gating.kind == "relu2":
        return both.relu().square()
    gate, up = (both[:, ::2], both[:, 1::2]) if gating.interleaved else both.chunk(2, 1)
    if gating.kind == "clamped":
        gate = gate.clamp(max=gating.limit)
        return gate * (gating.alpha * gate).sigmoid() * (up.clamp(-gating.limit, gating.limit) + 1)
    return reference.activated(gate, str(gating.kind)) * up


def experts(x: Tensor, shares: Tensor, ids: Tensor, gate_up: Matrices, down: Matrices, gating: Gating) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
    # A graph cannot ask which tokens an expert has, so there each expert works on all of them.
    in_graph = x.is_cuda and torch.cuda.is_current_stream_capturing()
    everyone = torch.arange(len(x), device=x.device)
    for expert in range(len(down.weight)) if in_graph else ids.unique().tolist():
        if 0 <= expert < len(down.weight):
            chosen = ids == expert
            tokens = everyone if in_graph else everyone[chosen.any(1)]
            result = _project(_gated(_project(x[tokens], gate_up, expert), gating), down, expert)
            share = shares.where(chosen, 0).sum(1, keepdim=True)
            total[tokens] += (result * share[tokens]).where(chosen[tokens].any(1, keepdim=True), 0)
    return total.to(x.dtype)

"""Sees that a model's `routed_scaling_factor` is applied once. Off NVIDIA, SGLang's models disagree on who does it."""

import copy
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

from ...errors import UserError, one_line
from ...hardware.machine import Machine
from ..base import child_of

# These give the factor to their experts, and then scale the result themselves unless the router has.
SCALING_THEMSELVES = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock", "MiniCPM5Moe")


def own_factor(block: Any) -> float:
    """What the block makes of a 1 from its experts. With no tokens, it needs neither weights nor other ranks."""
    linear, experts, router = map(copy.copy, (block, block.experts, block.topk))
    experts.forward = lambda *args, **kwargs: torch.ones(1, 1, dtype=torch.float64, device="cpu")
    router.empty_topk_output = lambda *args, **kwargs: None
    vars(linear).update(
        _modules=block._modules | {"experts": experts, "topk": router}, reduce_results=False,
        _fuse_shared_experts_inside_sbo=False,
    )  # fmt: skip
    no_tokens = torch.empty(0, 1, device="cpu")
    try:
        out = linear.forward_normal(no_tokens) if hasattr(linear, "forward_normal") else linear.forward(no_tokens, None)
        return out.item()
    except Exception as error:
        raise UserError(
            f"Cannot tell whether SGLang's {type(block).__name__} applies routed_scaling_factor itself "
            f"({one_line(error)}). Install a supported release of SGLang."
        ) from error


def is_scaled_elsewhere(block: Any) -> bool:
    """`block` holds the experts and their router."""
    router = child_of(block, topk.TopK)
    if router is not None and topk.is_routed_scaling_factor_fused_in_topk(router.topk_config):
        return True
    is_listed = any(cls.__name__ in SCALING_THEMSELVES for cls in type(block).__mro__)
    # Once SGLang has mended a block, to take the factor from its experts would lose it.
    return is_listed and Machine.detect().target.family != "NVIDIA" and own_factor(block) != 1


def scale_once(model: Any, machine: Machine) -> None:
    """Takes the factor from the experts that must not apply it, whether our kernels run them or SGLang's."""
    for block in () if machine.target.family == "NVIDIA" else model.modules():
        for experts in block.children():
            factor = experts.moe_runner_config.routed_scaling_factor if isinstance(experts, FusedMoE) else None
            if factor not in (None, 1) and is_scaled_elsewhere(block):
                experts.moe_runner_config.routed_scaling_factor = None

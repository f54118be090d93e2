"""Sees that a model's `routed_scaling_factor` is applied once. Off NVIDIA, SGLang's models disagree on who does it."""

from typing import Any

from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

from ..machine import Machine
from .override import child_of

# These give the factor to their experts, and then scale the result themselves unless the router has.
SCALING_THEMSELVES = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock", "MiniCPM5Moe")


def is_scaled_elsewhere(block: Any) -> bool:
    """`block` holds the experts and their router."""
    if any(cls.__name__ in SCALING_THEMSELVES for cls in type(block).__mro__):
        return True
    router = child_of(block, topk.TopK)
    return router is not None and topk.is_routed_scaling_factor_fused_in_topk(router.topk_config)


def scale_once(model: Any, machine: Machine) -> None:
    """Takes the factor from the experts that must not apply it, whether our kernels run them or SGLang's."""
    for block in () if machine.target.family == "NVIDIA" else model.modules():
        for experts in block.children():
            if isinstance(experts, FusedMoE) and is_scaled_elsewhere(block):
                experts.moe_runner_config.routed_scaling_factor = None

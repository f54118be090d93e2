"""What every method of ours for SGLang's `FusedMoE` shares, and the one for 16-bit experts."""

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import unquant
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.gemm.epilogue import Gating
from ...kernels.quantization.weight import Weight
from ...ops.activation import KINDS
from ...ops.gates import aiter_failure, no_aiter
from ...ops.moe.experts import EXPERTS, routed_experts

ON_AITER = "AITER runs them"
_OTHER_FORMS = ("no_combine", "no_combine_rows", "apply_router_weight_on_input", "swiglu_limit")


def unsupported(options: Mapping[str, Any]) -> str | None:
    """Why our op cannot compute a layer. `options` are `FusedMoE`'s arguments, or its runner's copy of them."""
    if not get_moe_a2a_backend().is_none():
        return "--moe-a2a-backend sends tokens between GPUs in a form of its own"
    if (backend := get_moe_runner_backend().value) not in ("auto", "triton", "aiter"):
        return f"--moe-runner-backend is {backend}"
    if name := next((name for name in _OTHER_FORMS if options[name]), None):
        return f"our kernels have no {name}"
    activation, clamps = options["activation"], [options["gemm1_alpha"], options["gemm1_clamp_limit"]]
    is_gpt_oss = activation == "silu" and None not in clamps and options["gemm1_beta"] in (None, 1)
    kinds = KINDS if options["is_gated"] else ("relu2",)
    if (is_gpt_oss and options["is_gated"]) or (activation in kinds and clamps == [None, None]):
        return None
    form = "clamped" if clamps != [None, None] else "gated" if options["is_gated"] else "ungated"
    return f"our kernels lack this model's {form} {activation}"


def gating_of(config: Any) -> Gating:
    if config.gemm1_alpha is None:
        return Gating(config.activation)
    # The flag is set for every model, and means something only for these.
    return Gating("clamped", float(config.gemm1_alpha), float(config.gemm1_clamp_limit), config.gate_up_interleaved)


class RoutedExperts:
    """Goes before one of SGLang's classes of expert method."""

    stock_reason: str | None = None
    has_stock = False
    gating: Gating

    def weight(self, layer: Any, name: str) -> Weight:
        """`name` is SGLang's: w13 for the gate and up projections, and w2 for the down one."""
        raise NotImplementedError

    def bias(self, layer: Any, name: str) -> Tensor | None:
        return getattr(layer, f"{name}_weight_bias", None)

    def compute(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor | None:
        """None leaves the call to SGLang."""
        return routed_experts(
            x, topk_weights, topk_ids, self.weight(layer, "w13"), self.weight(layer, "w2"), self.bias(layer, "w13"),
            self.bias(layer, "w2"), self.gating, is_batch_invariant_mode_enabled(), self.has_stock,
        )  # fmt: skip

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.stock_reason:
            EXPERTS.count_stock(self.stock_reason)
            return super().apply(layer, dispatch_output)  # type: ignore[misc]
        if not len(x):
            return StandardCombineInput(torch.empty_like(x))
        topk_weights, factor = chosen.topk_weights.float(), layer.moe_runner_config.routed_scaling_factor
        out = self.compute(
            layer, x, topk_weights if factor in (None, 1) else topk_weights * factor, chosen.topk_ids.int()
        )
        return super().apply(layer, dispatch_output) if out is None else StandardCombineInput(out)  # type: ignore[misc]


class UnquantizedFusedMoEMethod(RoutedExperts, unquant.UnquantizedFusedMoEMethod):
    def suits_aiter(self, layer: Any) -> bool:
        """Whether SGLang gives AITER the layer, where no check has disabled it."""
        machine, config = Machine.detect(), layer.moe_runner_config
        if no_aiter(machine) or not config.is_gated or super()._aiter_ck_moe_unsupported_reason(layer):
            return False
        if machine.device_name:
            return unquant.aiter_unquantized_moe_preshuffle_enabled()
        # SGLang does not know the GPU that is being described, so this is what it would find there.
        return get_moe_runner_backend().value != "triton" and config.gemm1_alpha is None

    def _aiter_ck_moe_unsupported_reason(self, layer: Any) -> str | None:
        """With a reason, SGLang neither shuffles the weights for AITER nor gives it the layer."""
        if not layer.moe_runner_config.is_gated and not unsupported(vars(layer.moe_runner_config)):
            return "no check covers AITER's experts without a gate"
        failure = None if unsupported(vars(layer.moe_runner_config)) else aiter_failure(EXPERTS.name, Machine.detect())
        return super()._aiter_ck_moe_unsupported_reason(layer) or (
            failure and f"disabled by a check on this machine: {failure}"
        )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        super().create_moe_runner(layer, moe_runner_config)
        on_aiter = self._aiter_runner is not None if Machine.detect().device_name else self.suits_aiter(layer)
        why_not_ours = unsupported(vars(moe_runner_config))
        self.stock_reason = ON_AITER if on_aiter else why_not_ours
        # Beside AITER, SGLang's Triton kernels would drop the factor.
        keeps_the_factor = not unquant._use_aiter or moe_runner_config.routed_scaling_factor in (None, 1)
        self.has_stock = keeps_the_factor and moe_runner_config.is_gated
        if not why_not_ours:
            self.gating = gating_of(moe_runner_config)

    def weight(self, layer: Any, name: str) -> Weight:
        return Weight.plain(getattr(layer, f"{name}_weight"))

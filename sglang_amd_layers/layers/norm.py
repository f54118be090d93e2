"""SGLang's RMSNorm, routed."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import layernorm
from sglang.srt.runtime_context import get_exec, publish_role
from torch import Tensor, compiler

from ..layout import layout_key
from ..ops.norm import RMS_NORM, Normed, routed_norm
from .planned import Planned, inputs, plan_call

_OPTIONS = ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def special_option(norm: Any) -> str | None:
    """What makes this module differ from a plain float32 RMSNorm, if anything."""
    if publish_role() is not None and get_exec().deterministic.rl_on_policy_target:
        return "rl_on_policy_target"
    return next((option for option in _OPTIONS if getattr(norm, option)), None)


class RMSNorm(layernorm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, var_hidden_size: int | None = None,
        cast_x_before_out_mul: bool = False, fp32_residual: bool = False, has_weight: bool = True,
        weight_dtype: Any = None, override_orig_dtype: Any = None, x_pad_to_multiple: int = 0,
        force_native: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            hidden_size, eps, var_hidden_size, cast_x_before_out_mul, fp32_residual, has_weight, weight_dtype,
            override_orig_dtype, x_pad_to_multiple, force_native,
        )  # fmt: skip
        self.stock_option = "force_native" if force_native else special_option(self)
        if x_pad_to_multiple:
            self.stock_option = "x_pad_to_multiple"
        # Stock pins its AITER method here. Only that one can pad, so padded norms keep it.
        if not (x_pad_to_multiple and getattr(self, "_fused_pad_kernel", None)):
            self._forward_method = self.forward_routed

    def forward_routed(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Normed:
        has_addition = residual is not None and post_residual_addition is not None
        if option := "post_residual_addition" if has_addition else self.stock_option:
            if not compiler.is_compiling():
                RMS_NORM.count_stock(f"uses {option}")
            return self.forward_native(x, residual, post_residual_addition)
        return routed_norm(x, self.weight, self.variance_epsilon, residual, is_batch_invariant_mode_enabled())

    # Stock's version calls vLLM's kernel with the wrong arguments.
    forward_hip = forward_routed

    def _torch_compile_forward(self, num_tokens: int) -> Callable[..., Any]:
        return self.forward_routed


def plan(runner: Any) -> Iterator[Planned]:
    norms = [module for module in runner.model.modules() if isinstance(module, RMSNorm)]
    for norm in {(norm.stock_option, layout_key(norm.weight)): norm for norm in norms}.values():
        if norm.stock_option:
            yield Planned(RMS_NORM, "stock", f"uses {norm.stock_option}")
            continue
        for x in inputs(runner, norm.hidden_size):
            for residual in (None, x):
                yield plan_call(RMS_NORM, x, layout_key(norm.weight), residual, is_batch_invariant_mode_enabled())

"""What each of SGLang's RMSNorm classes computes, whether or not ours has taken its place."""

from typing import Any

from sglang.srt.runtime_context import get_exec, publish_role

from ..kernels.norm import NormForm

# Each keeps a result in another dtype than its input's.
_WIDENING = ("fp32_residual", "override_orig_dtype")
_GEMMA = NormForm(shift=1.0, rounds_sum=True)


def _plain_form(norm: Any) -> NormForm:
    return NormForm(rounds_before_gain=bool(norm.cast_x_before_out_mul), measured=norm.variance_size_override or 0)


_FORMS = {
    "RMSNorm": _plain_form,
    "GemmaRMSNorm": lambda norm: _GEMMA,
    "Gemma3RMSNorm": lambda norm: _GEMMA,
    # With no scale its weight is ones, until a router folds its own scale into it.
    "Gemma4RMSNorm": lambda norm: NormForm(shift=float(norm.scale_shift * norm.with_scale)),
}


def form_of(norm: Any) -> NormForm | None:
    """None for a module that is none of those classes."""
    known = (kind.__name__ for kind in type(norm).__mro__ if kind.__module__ == "sglang.srt.layers.layernorm")
    return next((_FORMS[name](norm) for name in known if name in _FORMS), None)


def eps_of(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def stock_option(norm: Any) -> str | None:
    """The option that our kernel does not compute, if the module has one."""
    if publish_role() is not None and get_exec().deterministic.rl_on_policy_target:
        return "rl_on_policy_target"
    return next((option for option in _WIDENING if getattr(norm, option, None)), None)

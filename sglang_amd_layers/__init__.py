"""RMSNorm, linear, expert and attention ops that pick a safe kernel for each tensor layout and GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .machine import Machine
    from .ops.attention import decode_attention, extend_attention
    from .ops.experts import experts, pack_mxfp4_weight
    from .ops.fp8_linear import fp8_linear
    from .ops.int_linear import int_linear, pack_int_weight
    from .ops.linear import linear
    from .ops.norm import rms_norm
    from .ops.router import choose_experts
    from .routing import Decision, explain

__all__ = [
    "Decision",
    "Machine",
    "choose_experts",
    "decode_attention",
    "experts",
    "explain",
    "extend_attention",
    "fp8_linear",
    "int_linear",
    "linear",
    "pack_int_weight",
    "pack_mxfp4_weight",
    "rms_norm",
]

# Resolved on first use: every SGLang process and `sglang-amd --help` import this package, and torch takes seconds.
_HOMES = {
    "Decision": "routing",
    "Machine": "machine",
    "choose_experts": "ops.router",
    "decode_attention": "ops.attention",
    "experts": "ops.experts",
    "explain": "routing",
    "extend_attention": "ops.attention",
    "fp8_linear": "ops.fp8_linear",
    "int_linear": "ops.int_linear",
    "linear": "ops.linear",
    "pack_int_weight": "ops.int_linear",
    "pack_mxfp4_weight": "ops.experts",
    "rms_norm": "ops.norm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

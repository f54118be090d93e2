"""RMSNorm, linear, expert and attention ops that pick a safe kernel for each tensor layout and GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hardware.machine import Machine as Machine
    from .ops.attention.attention import decode_attention as decode_attention
    from .ops.attention.attention import extend_attention as extend_attention
    from .ops.gemm.linear import linear as linear
    from .ops.moe.public import experts as experts
    from .ops.moe.router import choose_experts as choose_experts
    from .ops.norm import rms_norm as rms_norm
    from .ops.quantization.public import fp8_linear as fp8_linear
    from .ops.quantization.public import int_linear as int_linear
    from .ops.quantization.public import pack_int_weight as pack_int_weight
    from .ops.quantization.public import pack_mxfp4_weight as pack_mxfp4_weight
    from .routing.op import Decision as Decision
    from .routing.op import explain as explain

# Resolved on first use: every SGLang process and `sglang-amd --help` import this package, and torch takes seconds.
_HOMES = {
    "Decision": "routing.op",
    "Machine": "hardware.machine",
    "choose_experts": "ops.moe.router",
    "decode_attention": "ops.attention.attention",
    "experts": "ops.moe.public",
    "explain": "routing.op",
    "extend_attention": "ops.attention.attention",
    "fp8_linear": "ops.quantization.public",
    "int_linear": "ops.quantization.public",
    "linear": "ops.gemm.linear",
    "pack_int_weight": "ops.quantization.public",
    "pack_mxfp4_weight": "ops.quantization.public",
    "rms_norm": "ops.norm",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

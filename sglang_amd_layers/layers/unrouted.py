"""The sites that no override takes. SGLang's own code runs them, or cannot, in which case the model is refused."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.vision import VisionAttention
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from ..layout import dtype_name
from ..ops.gates import no_aiter
from ..sites import Site
from .fp8 import fp8_method
from .int_weights import int_scheme
from .linear import is_unquantized
from .override import Built
from .schemes import INSTEAD, INSTEAD_FOR_EXPERTS, scheme_refusal


def _left(name: str, op: str, refusal: str | None = None) -> Site:
    return Site(name, op, stock=f"this plugin leaves {name} to SGLang", refusal=refusal)


def _mla_refusal(attention: Any, built: Built) -> str | None:
    """SGLang's code for MLA reads the weights of these projections itself."""
    if any(map(int_scheme, attention.modules())):
        return f"MLA attention with 4-bit or 8-bit integer projections cannot run here. {INSTEAD_FOR_EXPERTS}"
    output, machine = getattr(attention, "o_proj", None), built.machine
    if not machine.hardware.is_gpu and not machine.interpreted:
        return "SGLang's attention for a CPU fails on MLA. Serve it on a GPU."
    if not machine.is_rocm or output is None:
        return None
    if not hasattr(output, "weight"):
        return f"MLA attention with 4-bit projections cannot run on ROCm. {INSTEAD_FOR_EXPERTS}"
    if built.config.dtype == torch.float16 and no_aiter(machine):
        return "SGLang's MLA attention on ROCm gives bfloat16 whatever the model's dtype. Pass --dtype bfloat16."
    in_blocks = getattr(fp8_method(output), "weight_block_size", None) is not None
    has_kernel = machine.target.family == "CDNA3" or not no_aiter(machine)
    if in_blocks and not has_kernel:
        return "MLA attention with block FP8 weights needs gfx942, or gfx950 with AITER. Use a 16-bit checkpoint."
    return None


def _linear_attention_refusal(built: Built) -> str | None:
    return None if built.machine.hardware.is_gpu else "SGLang has no linear attention for a CPU. Serve it on a GPU."


def _dtype_refusal(built: Built) -> str | None:
    stored = built.config.hf_config.dtype
    if built.config.hf_config.model_type != "gpt_oss" or stored in (None, built.config.dtype):
        return None
    name = dtype_name(stored)
    return f"SGLang builds gpt-oss's router and attention in {name}, whatever --dtype says. Use --dtype {name}."


def sites(built: Built) -> Iterator[Site]:
    if why := _dtype_refusal(built):
        yield _left("layers of another dtype", "mixed_dtypes", why)
    for placed in built.modules():
        layer = placed.module
        if isinstance(layer, RadixLinearAttention):
            yield _left("linear attention", "linear_attention", _linear_attention_refusal(built))
        elif isinstance(layer, VisionAttention):
            yield _left("encoder attention", "encoder_attention")
        elif isinstance(layer, RadixAttention) and built.is_mla:
            if why := _mla_refusal(placed.parent, built):
                yield _left("MLA attention", "mla", why)
        elif isinstance(layer, LinearBase) and not (is_unquantized(layer) or fp8_method(layer) or int_scheme(layer)):
            why = scheme_refusal(layer, built)
            yield _left(f"{built.config.quantization} projections", "quantized_linear", why and f"{why} {INSTEAD}")

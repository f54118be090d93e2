"""The sites that no override takes. SGLang's own code runs them, or cannot, in which case the model is refused."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from ..models.sites import Site
from ..ops.gates import no_aiter
from ..settings import USE_AITER, switch
from ..utils.layout import dtype_name
from .attention.mla import JOINED, loaders_of, reads_fp8_back
from .base import BuiltModel, formats_of, is_packed
from .checkpoint.choice import INSTEAD
from .quantization.fp8 import fp8_method
from .quantization.int_formats import QuarkW4A16Int4
from .quantization.int_weights import int_scheme
from .schemes import INSTEAD_FOR_EXPERTS, scheme_refusal
from .stock_gemms import is_stock_quantized, size_refusal


def _left(name: str, op: str, refusal: str | None = None) -> Site:
    return Site(name, op, stock=f"this plugin leaves {name} to SGLang", refusal=refusal)


def _mla_refusal(attention: Any, built: BuiltModel) -> str | None:
    """SGLang's code for MLA reads the weights of these projections itself."""
    output, machine = getattr(attention, "o_proj", None), built.machine
    if any(map(is_packed, attention.modules())):
        if not loaders_of(built.model):
            return f"This model's MLA attention cannot run with integer projections. {INSTEAD_FOR_EXPERTS}"
        if isinstance(int_scheme(getattr(attention, JOINED, None)), QuarkW4A16Int4):
            return (
                "SGLang joins this model's q_a_proj and kv_a_proj_with_mqa, which it cannot do in Quark INT4. "
                "Use an AWQ, GPTQ or compressed-tensors checkpoint of the model."
            )
        if machine.target.family == "CDNA4" and not no_aiter(machine) and switch(USE_AITER) is not False:
            return f"With AITER on {machine.target.name}, MLA cannot have integer projections. Set {USE_AITER}=0."
        return None
    if not machine.is_rocm or output is None or (formats_of(output) and not reads_fp8_back(built)):
        return None
    if not hasattr(output, "weight"):
        return f"MLA attention with 4-bit projections cannot run on ROCm. {INSTEAD_FOR_EXPERTS}"
    in_blocks = getattr(fp8_method(output), "weight_block_size", None) is not None
    has_kernel = machine.target.family == "CDNA3" or not no_aiter(machine)
    if in_blocks and not has_kernel:
        return "SGLang's own block FP8 layers for MLA need gfx942, or gfx950 with AITER. Use a 16-bit checkpoint."
    return None


def _dtype_refusal(built: BuiltModel) -> str | None:
    stored = built.config.hf_config.dtype
    if built.config.hf_config.model_type != "gpt_oss" or stored in (None, built.config.dtype):
        return None
    name = dtype_name(stored)
    return f"SGLang builds gpt-oss's router and attention in {name}, whatever --dtype says. Use --dtype {name}."


def sites(built: BuiltModel) -> Iterator[Site]:
    if why := _dtype_refusal(built):
        yield _left("layers of another dtype", "mixed_dtypes", why)
    for named in built.modules():
        layer = named.module
        if isinstance(layer, RadixAttention) and built.is_mla:
            if why := _mla_refusal(named.parent, built):
                yield _left("MLA attention", "mla", why)
        elif is_stock_quantized(layer):
            why = scheme_refusal(layer, built)
            refusal = f"{why} {INSTEAD}" if why else size_refusal(layer, built.machine)
            yield _left(f"{built.config.quantization} projections", "quantized_linear", refusal)

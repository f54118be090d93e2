"""The sites that no override takes. SGLang's own code runs them, or cannot, in which case the model is refused."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.attention.vision import VisionAttention
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from ..libraries import HOW_TO_INSTALL
from ..ops.gates import no_aiter
from ..sites import Site
from .fp8 import fp8_method
from .int_weights import int_scheme
from .linear import is_unquantized
from .override import Built, Placed
from .schemes import INSTEAD, INSTEAD_FOR_EXPERTS, is_left_unloaded, scheme_of, scheme_refusal

# On ROCm without AITER, these scale their experts' sum by a factor that SGLang's Triton runner has already applied.
_SCALING_AGAIN = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock")


def _left(name: str, op: str, refusal: str | None = None) -> Site:
    return Site(name, op, stock=f"this plugin leaves {name} to SGLang", refusal=refusal)


def _experts_refusal(placed: Placed, built: Built) -> str | None:
    experts, machine = placed.module, built.machine
    instead = "Use a dense model." if machine.needs_stand_ins else INSTEAD_FOR_EXPERTS
    if is_left_unloaded(experts, built):
        return f"AWQ experts cannot run here: SGLang would leave them unloaded, and answer wrongly. {instead}"
    if why := scheme_refusal(experts, built):
        return f"Experts in {why} {instead}"
    in_aiter = not no_aiter(machine) and "WNA16" not in type(scheme_of(experts)).__name__
    if machine.needs_stand_ins and not in_aiter:
        fix = f", or {HOW_TO_INSTALL['sgl_kernel']}" if machine.target.suits_aiter else ""
        return f"Mixture-of-experts layers need sgl_kernel, which is missing here. Use a dense model{fix}."
    factor = experts.moe_runner_config.routed_scaling_factor
    scales_again = any(cls.__name__ in _SCALING_AGAIN for cls in type(placed.parent).__mro__)
    if machine.is_rocm and scales_again and factor not in (None, 1) and (why := no_aiter(machine)):
        return (
            f"Without AITER, SGLang applies this model's routed_scaling_factor of {factor:g} twice, and answers "
            f"wrongly ({why}). Serve it with AITER on gfx942 or gfx950."
        )
    return None


def _mla_refusal(attention: Any, built: Built) -> str | None:
    """SGLang's code for MLA reads the weights of these projections itself."""
    if any(map(int_scheme, attention.modules())):
        return f"MLA attention with 4-bit or 8-bit integer projections cannot run here. {INSTEAD_FOR_EXPERTS}"
    output, machine = getattr(attention, "o_proj", None), built.machine
    if not machine.is_rocm or output is None:
        return None
    if not hasattr(output, "weight"):
        return f"MLA attention with 4-bit projections cannot run on ROCm. {INSTEAD_FOR_EXPERTS}"
    in_blocks = getattr(fp8_method(output), "weight_block_size", None) is not None
    has_kernel = machine.target.family == "CDNA3" or not no_aiter(machine)
    if in_blocks and not has_kernel:
        return "MLA attention with block FP8 weights needs gfx942, or gfx950 with AITER. Use a 16-bit checkpoint."
    return None


def _linear_attention_refusal(built: Built) -> str | None:
    return None if built.machine.hardware.is_gpu else "SGLang has no linear attention for a CPU. Serve it on a GPU."


def sites(built: Built) -> Iterator[Site]:
    for placed in built.modules():
        layer = placed.module
        if isinstance(layer, FusedMoE):
            yield _left("MoE experts", "experts", _experts_refusal(placed, built))
        elif isinstance(layer, RadixLinearAttention):
            yield _left("linear attention", "linear_attention", _linear_attention_refusal(built))
        elif isinstance(layer, VisionAttention):
            yield _left("encoder attention", "encoder_attention")
        elif isinstance(layer, RadixAttention) and built.is_mla:
            if why := _mla_refusal(placed.parent, built):
                yield _left("MLA attention", "mla", why)
        elif isinstance(layer, LinearBase) and not (is_unquantized(layer) or fp8_method(layer) or int_scheme(layer)):
            why = scheme_refusal(layer, built)
            yield _left(f"{built.config.quantization} projections", "quantized_linear", why and f"{why} {INSTEAD}")

"""Which of SGLang's own quantization schemes and expert methods run rightly on a machine. Read from its source."""

from collections.abc import Callable
from typing import Any

from ..hardware.libraries import how_to_get
from .base import BuiltModel, scheme_of
from .checkpoint.choice import expert_layers, formats_in, stored_format
from .quantization.stored_config import stored_problem

INSTEAD_FOR_EXPERTS = "Use a 16-bit or FP8 checkpoint of the model."
Rule = Callable[[Any, BuiltModel], str | None]


def is_left_unloaded(layer: Any, built: BuiltModel) -> bool:
    """For AWQ experts SGLang builds 16-bit ones, which the checkpoint cannot fill."""
    unquantized = type(scheme_of(layer)).__name__ == "UnquantizedFusedMoEMethod"
    if not unquantized or built.config.quantization != "awq" or built.machine.target.family == "NVIDIA":
        return False
    config = layer.quant_config
    return bool(
        formats_in(config)
        and stored_format(config, expert_layers(config, layer.layer_name, 1, layer.moe_runner_config.is_gated)["w2"])
    )


def _nvidia_only(scheme: Any, built: BuiltModel) -> str:
    return "its kernel is for NVIDIA GPUs only"


def _on_rocm(scheme: Any, built: BuiltModel) -> str | None:
    return None if built.machine.is_rocm else "it needs a GPU"


def _with_aiter(scheme: Any, built: BuiltModel) -> str | None:
    machine = built.machine
    if not machine.target.suits_aiter:
        return f"it needs AITER, which is used on gfx942 and gfx950 only, not {machine.target.name}"
    if why := machine.lacks("aiter"):
        return f"{why}. {how_to_get('aiter', machine.target)}".removesuffix(".")
    return None


def _on_gfx950(scheme: Any, built: BuiltModel) -> str | None:
    if built.machine.target.family != "CDNA4":
        return f"SGLang runs it on gfx950 only, not {built.machine.target.name}"
    return None


def _on_gfx950_with_aiter(scheme: Any, built: BuiltModel) -> str | None:
    return _on_gfx950(scheme, built) or _with_aiter(scheme, built)


def _with_fp8_unit(scheme: Any, built: BuiltModel) -> str | None:
    target = built.machine.target
    return _on_rocm(scheme, built) if target.fp8_format else f"it multiplies in FP8, which {target.name} cannot"


def _awq(scheme: Any, built: BuiltModel) -> str | None:
    why = stored_problem(built)
    return why and why.partition(". ")[0]  # The caller gives the fix.


def _gptq(scheme: Any, built: BuiltModel) -> str | None:
    config = scheme.quant_config
    if config.weight_bits != 4 or config.group_size not in (-1, 32, 64, 128, 256):
        return (
            f"it has {config.weight_bits} bits in groups of {config.group_size}; SGLang takes 4, in groups of 32 to 256"
        )
    return "it is in act-order (desc_act), which SGLang cannot read on ROCm" if config.desc_act else None


def _packed_experts(scheme: Any, built: BuiltModel) -> str | None:
    if scheme.num_bits != 4 or str(scheme.actorder).lower().endswith(("group", "dynamic")):
        return "SGLang reads such experts rightly only in 4 bits and without act-order"
    return None


# class name -> (what its users call it, why it cannot run). The first of a scheme's classes that is listed decides.
_SCHEMES: dict[str, tuple[str, Rule]] = {
    "AWQLinearScheme": ("AWQ", _awq),
    "GPTQTritonLinearScheme": ("GPTQ", _gptq),
    "QuarkW4A16Int4": ("Quark INT4", _on_rocm),
    "QuarkW8A8Fp8": ("Quark FP8", _with_fp8_unit),
    "QuarkW4A4MXFP4": ("Quark MXFP4", _on_gfx950_with_aiter),
    "CompressedTensorsWNA16": ("compressed-tensors INT4 or INT8 weights", _nvidia_only),
    "CompressedTensorsW8A8Int8": ("compressed-tensors W8A8 INT8", _nvidia_only),
    "CompressedTensorsW8A16Fp8": ("compressed-tensors FP8 with 16-bit activations", _nvidia_only),
    "CompressedTensorsW4A16Mxfp4": ("compressed-tensors MXFP4", _nvidia_only),
    "CompressedTensorsW4A16Fp4": ("compressed-tensors NVFP4", _nvidia_only),
    "CompressedTensorsW4A4Fp4": ("compressed-tensors NVFP4", _nvidia_only),
    "W8A8Int8LinearMethod": ("W8A8 INT8", _nvidia_only),
    "W8A8Fp8LinearMethod": ("W8A8 FP8", _with_fp8_unit),
    "UnquantizedFusedMoEMethod": ("16-bit", lambda scheme, built: None),
    "Fp8MoEMethod": ("FP8", _on_rocm),
    "CompressedTensorsW8A8Fp8MoE": ("compressed-tensors FP8", _on_rocm),
    "CompressedTensorsWNA16TritonMoE": ("compressed-tensors INT4 or INT8", _packed_experts),
    "CompressedTensorsWNA16MoE": ("compressed-tensors INT4 or INT8", _nvidia_only),
    "CompressedTensorsW4A16Mxfp4MoE": ("compressed-tensors MXFP4", _nvidia_only),
    "CompressedTensorsW4A16Nvfp4MoE": ("compressed-tensors NVFP4", _nvidia_only),
    "CompressedTensorsW4A4Nvfp4MoE": ("compressed-tensors NVFP4", _nvidia_only),
    "CompressedTensorsW4AFP8MoE": ("compressed-tensors W4A8", _nvidia_only),
    "W8A8Int8MoEMethod": ("W8A8 INT8", _nvidia_only),
    "MoeWNA16Method": ("AutoRound", _on_rocm),
    "Mxfp4MoEMethod": ("MXFP4", _on_gfx950),
}


def scheme_refusal(layer: Any, built: BuiltModel) -> str | None:
    """Names the scheme and the cause. One that is not listed is left to SGLang where all its libraries are there."""
    if built.machine.target.family == "NVIDIA":
        return None
    scheme = scheme_of(layer)
    listed = next((cls.__name__ for cls in type(scheme).__mro__ if cls.__name__ in _SCHEMES), "")
    name, rule = _SCHEMES.get(listed, (built.config.quantization, _with_aiter))
    why = rule(scheme, built)
    return why and f"{name} ({type(scheme).__name__}) cannot run here: {why}."

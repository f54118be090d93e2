"""Keys of a checkpoint's quantization_config that SGLang never reads, though they change what its weights mean."""

from typing import Any

from sglang.srt.model_loader.checkpoint_quantization import resolve_checkpoint_quant_spec

from ..base import BuiltModel

# Other transforms are applied to activations as the model runs.
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")


def _awq(stored: dict[str, Any]) -> str | None:
    packing = str(stored.get("version") or "gemm").lower()
    if not packing.endswith("gemm"):
        return f"it is packed as {packing}, and SGLang reads gemm only. Use a checkpoint whose version is gemm."
    return None


def _gptq(stored: dict[str, Any]) -> str | None:
    packing = str(stored.get("checkpoint_format") or stored.get("format") or "gptq").lower()
    packing = "marlin" if stored.get("is_marlin_format") else packing
    words = str(stored.get("pack_dtype") or "int32").removeprefix("torch.")
    if packing not in ("gptq", "gptq_v2") or words != "int32":
        return f"it is packed as {packing} in {words}. Use a checkpoint packed as gptq or gptq_v2, in int32."
    return None


def _auto_round(stored: dict[str, Any]) -> str | None:
    if stored.get("rotation_config") or stored.get("hadamard_config"):
        return "it rotates activations as it runs, which SGLang would skip. Use a checkpoint without rotations."
    for name, layer in (stored.get("extra_config") or {}).items():
        kind = str(layer.get("data_type", "int"))
        if layer.get("bits", stored.get("bits", 4)) < 16 and not kind.startswith("int"):
            return f"{name} is in {kind}, which SGLang would read as integers. Use a checkpoint in integers throughout."
    return None


def _compressed(stored: dict[str, Any]) -> str | None:
    transforms = ((stored.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {use.get("location") for transform in transforms for use in transform.get("apply") or ()}
    if places.difference(_FOLDED_INTO_WEIGHTS):
        return "it transforms activations as it runs, which SGLang would skip. Use a checkpoint without rotations."
    if (sparsity := (stored.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"its sparse weights are stored as {sparsity}, which SGLang cannot read. Use a dense checkpoint."
    return None


def _quark(stored: dict[str, Any]) -> str | None:
    steps = stored.get("algo_config") or []
    for step in steps if isinstance(steps, list) else [steps]:
        if any(step.get(key) for key in ("online_r1_rotation", "r3", "r4")):
            return "it rotates activations as it runs, which SGLang would skip. Use a checkpoint without rotations."
    if (packing := (stored.get("export") or {}).get("pack_method", "reorder")) != "reorder":
        return f"it is packed as {packing}, and SGLang reads reorder only. Export it with pack_method reorder."
    return None


_READERS = {"awq": _awq, "gptq": _gptq, "auto-round": _auto_round, "compressed-tensors": _compressed, "quark": _quark}


def stored_problem(built: BuiltModel) -> str | None:
    """Why the weights would be misread, and the fix."""
    if (spec := resolve_checkpoint_quant_spec(built.config.hf_config)) is None:
        return None
    stored = spec.config
    if built.config.quantization in ("w8a8_int8", "auto-round-int8") and stored.get("format") == "pack-quantized":
        return "its weights are pack-quantized. Leave --quantization out."
    reader = _READERS.get(str(stored.get("quant_method")).lower().replace("_", "-"))
    return reader(stored) if reader else None

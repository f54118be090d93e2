"""For the estimate: the integer checkpoints whose config says that all projections, and only they, are stored alike."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..hardware.machine import Machine
from ..kernels.quantization.format import WeightFormat
from ..models.model import ModelShapes
from ..models.sites import Site
from ..ops.quantization.linear import INT_LINEAR
from ..settings import settings

_GROUPS = (32, 64, 128, 256)
# llm-compressor's recipes skip routers, which these families do not have.
_NO_PROJECTION = {"lm_head", "re:.*lm_head", "re:.*mlp.gate$"}
# With any of these, only SGLang can say which layers are quantized, or whether they run.
_EXCEPTIONS = ("dynamic", "modules_to_not_convert", "lm_head", "sparsity_config", "transform_config", "kv_cache_scheme")


class _Stored(NamedTuple):
    bits: int
    group: int
    zeros: bool
    act_order: bool = False


def quantized_site(plain: Site, format: WeightFormat) -> Site:
    facts = {name: plain.facts[name] for name in ("dtype", "n", "k", "bias")}
    own = replace(format, group=format.group if format.group < facts["k"] else 0)
    return Site(plain.layer, INT_LINEAR.name, facts | {"format": own.name})


def _compressed(stored: dict[str, Any]) -> _Stored | None:
    groups = list((stored.get("config_groups") or {}).values())
    if len(groups) != 1 or not groups[0] or groups[0].get("targets") != ["Linear"]:
        return None
    weights = groups[0].get("weights") or {}
    if groups[0].get("input_activations") or not _NO_PROJECTION.issuperset(stored.get("ignore") or ()):
        return None
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return _Stored(
        weights.get("num_bits", 8), weights.get("group_size", -1), not weights.get("symmetric", True), act_order
    )


def _read(stored: dict[str, Any]) -> _Stored | None:
    method, bits, group = stored.get("quant_method"), stored.get("bits", 0), stored.get("group_size", -1)
    if method == "awq" and bits == 4 and str(stored.get("version") or "gemm").lower() == "gemm":
        return _Stored(bits, group, zeros=True)
    if method == "gptq" and stored.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        return _Stored(bits, group, zeros=not stored.get("sym"), act_order=bool(stored.get("desc_act")))
    return _compressed(stored) if (method, stored.get("format")) == ("compressed-tensors", "pack-quantized") else None


def uniform_integers(
    config: dict[str, Any], shapes: ModelShapes, machine: Machine, tp_size: int
) -> WeightFormat | None:
    """None unless our layers are sure to take every projection."""
    stored = config.get("quantization_config") or {}
    if machine.target.family == "NVIDIA" or "int" not in settings().hooks or any(map(stored.get, _EXCEPTIONS)):
        return None
    found = _read(stored)
    if found is None or found.group not in _GROUPS or (found.act_order and tp_size > 1):
        return None
    scale = "float32" if shapes.dtype == "float32" else "float16"
    format = WeightFormat("int", found.bits, found.group, scale=scale, offset="zero_point" if found.zeros else None)
    return None if any(k % found.group or format.refusal(k) for _, k in shapes.projections.values()) else format

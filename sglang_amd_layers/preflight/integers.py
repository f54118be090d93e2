"""For the estimate: the integer checkpoints whose config says that all projections, and only they, are stored alike."""

from dataclasses import dataclass
from typing import Any

import torch

from ..hardware.machine import Machine
from ..models.model import ModelShapes
from ..models.sites import Site
from ..ops.quantization.int_linear import BITS, INT_LINEAR
from ..settings import settings

_GROUPS = (32, 64, 128, 256)
# llm-compressor's recipes skip routers, which these families do not have.
_NO_PROJECTION = {"lm_head", "re:.*lm_head", "re:.*mlp.gate$"}
# With any of these, only SGLang can say which layers are quantized, or whether they run.
_EXCEPTIONS = ("dynamic", "modules_to_not_convert", "lm_head", "sparsity_config", "transform_config", "kv_cache_scheme")


@dataclass(frozen=True)
class Integers:
    bits: int
    group: int
    zeros: bool
    act_order: bool = False

    def site(self, plain: Site) -> Site:
        facts = {name: plain.facts[name] for name in ("dtype", "n", "k", "bias")}
        scale_dtype = "float32" if facts["dtype"] == "float32" else "float16"
        facts |= {"bits": self.bits, "group": self.group, "zeros": self.zeros, "scale_dtype": scale_dtype}
        return Site(plain.layer, INT_LINEAR.name, facts)


def integer_bytes(site: Site) -> int:
    facts = site.facts
    per_group = getattr(torch, facts["scale_dtype"]).itemsize + facts["zeros"]
    return facts["n"] * (facts["k"] * facts["bits"] // 8 + facts["k"] // facts["group"] * per_group)


def _compressed(stored: dict[str, Any]) -> Integers | None:
    groups = list((stored.get("config_groups") or {}).values())
    if len(groups) != 1 or not groups[0] or groups[0].get("targets") != ["Linear"]:
        return None
    weights = groups[0].get("weights") or {}
    if groups[0].get("input_activations") or not _NO_PROJECTION.issuperset(stored.get("ignore") or ()):
        return None
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return Integers(
        weights.get("num_bits", 8), weights.get("group_size", -1), not weights.get("symmetric", True), act_order
    )


def _read(stored: dict[str, Any]) -> Integers | None:
    method, bits, group = stored.get("quant_method"), stored.get("bits", 0), stored.get("group_size", -1)
    if method == "awq" and bits == 4 and str(stored.get("version") or "gemm").lower() == "gemm":
        return Integers(bits, group, zeros=True)
    if method == "gptq" and stored.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        return Integers(bits, group, zeros=not stored.get("sym"), act_order=bool(stored.get("desc_act")))
    return _compressed(stored) if (method, stored.get("format")) == ("compressed-tensors", "pack-quantized") else None


def uniform_integers(config: dict[str, Any], shapes: ModelShapes, machine: Machine, tp_size: int) -> Integers | None:
    """None unless our layers are sure to take every projection."""
    stored = config.get("quantization_config") or {}
    if machine.target.family == "NVIDIA" or "int" not in settings().hooks or any(map(stored.get, _EXCEPTIONS)):
        return None
    found = _read(stored)
    if found is None or found.bits not in BITS or found.group not in _GROUPS or (found.act_order and tp_size > 1):
        return None
    return None if any(k % found.group for _, k in shapes.projections.values()) else found

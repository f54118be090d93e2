"""Reads the sites of a stored failure whose facts spell out a weight's format, where today's carry its name."""

from dataclasses import replace
from typing import Any

from ..kernels.quantization.format import FP8_BLOCKS, FP8_CHANNELS, FP8_TENSOR, WeightFormat
from ..models.sites import Site


def _named(code: str, k: int, groups: int, scale_rows: int, scale: str, zeros: bool) -> str:
    scales = f"{scale_rows}x{k // groups if groups > 1 else 0} {'e8m0' if scale == 'uint8' else scale}"
    return WeightFormat.named(f"{code} {scales}" + " zero_point" * zeros).name


def _format_facts(facts: dict[str, Any]) -> dict[str, str]:
    """It takes what it reads out of `facts`."""
    if "blocks" in facts:
        in_blocks, per_tensor = facts.pop("blocks"), facts.pop("per_tensor", False)
        return {"format": (FP8_BLOCKS if in_blocks else FP8_TENSOR if per_tensor else FP8_CHANNELS).name}
    tables = facts.pop("scale_rows", 1), facts.pop("scale_dtype"), facts.pop("zeros")
    if "bits" in facts:
        return {"format": _named(f"int{facts.pop('bits')}", facts["k"], facts["k"] // facts.pop("group"), *tables)}
    code = facts.pop("weights")
    return {
        "format": _named(code, facts["hidden"], facts.pop("groups"), *tables),
        "down_format": _named(code, facts["width"], facts.pop("down_groups"), *tables),
    }


def upgraded(site: Site) -> Site:
    if site.facts.keys().isdisjoint(("blocks", "bits", "weights")):
        return site
    facts = dict(site.facts)
    formats = _format_facts(facts)
    return replace(site, facts=facts | formats)


def with_one_row_timings(fastest: dict[str, dict[str, str]], timed: dict[str, list[str]]) -> dict[str, dict[str, str]]:
    """The first plans timed one row of a 16-bit GEMM together with four. That timing holds until it has its own."""
    winners = fastest.get("linear", {})
    narrowed = {key.replace("up to 4 rows", "up to 1 rows"): route for key, route in winners.items()}
    untimed = {key: route for key, route in narrowed.items() if key not in timed.get("linear", ())}
    return fastest | {"linear": untimed | winners} if winners else fastest

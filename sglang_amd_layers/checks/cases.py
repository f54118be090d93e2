"""Turns a site into calls: its op's example, at each number of rows that the op tells apart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..examples import PREFILL_TOKENS, Arguments, Build, Tensors
from ..machine import Machine
from ..ops import all_ops
from ..routing import Call, Decision, Op, call_of
from ..sites import DECODE_PHASE, PREFILL_PHASE, Site
from .dense import as_model, kv_dtype_of
from .model import Model, ModelShapes
from .sized import decode_arguments, extend_arguments, fp8_arguments, linear_arguments, norm_arguments, q_norm_arguments

__all__ = [
    "KNOWN_FAULT", "PREFILL_TOKENS", "Arguments", "Case", "Tensors", "all_cases", "decode_arguments",
    "extend_arguments", "fault_cases", "fp8_arguments", "kv_dtype_of", "linear_arguments", "model_cases",
    "norm_arguments", "q_norm_arguments", "routed_sites", "site_cases",
]  # fmt: skip

KNOWN_FAULT = "known fault"
# The interpreter runs one program at a time, in Python, so without a GPU the long examples are this much shorter.
_CPU_SHRINK = 16


@dataclass(frozen=True)
class Case:
    layer: str
    phase: str
    function: Callable[..., Any]
    build: Build
    tensors: Tensors
    site: Site | None = None

    def arguments(self, device: torch.device | str) -> Arguments:
        return self.build(replace(self.tensors, device=torch.device(device)))

    def call(self) -> tuple[Op[Any], Call]:
        return call_of(self.function, **self.arguments("meta"))

    def served(self, machine: Machine) -> Decision:
        """The route that a server takes, under the site's conditions."""
        op, call = self.call()
        return op.choose(replace(call, **self.site.conditions) if self.site else call, machine)


def _inputs(site: Site, **pool: Any) -> tuple[Tensors, dict[str, Any]]:
    """What makes the site's tensors, and the rest of its facts."""
    facts = dict(site.facts)
    dtype = facts.pop("dtype")
    return Tensors(getattr(torch, dtype), getattr(torch, facts.pop("kv_dtype", dtype)), **pool), facts


def site_cases(site: Site, rows: Sequence[int] | None = None, shrink: int = 1, huge_pool: bool = False) -> list[Case]:
    """At the op's own row counts, or at `rows`, of which the last stands for prefill."""
    op = all_ops()[site.op]
    decode, prefill = op.examples.decode_rows, op.examples.prefill_rows
    if rows is not None:
        decode, prefill = decode and tuple(rows[:-1]), prefill and (min(rows[-1], prefill[0]),)
    counts = {DECODE_PHASE: decode, PREFILL_PHASE: [count // shrink for count in prefill]}
    tensors, facts = _inputs(site, context=Tensors.context // shrink, huge_pool=huge_pool)
    return [
        Case(site.layer, phase, op.function, partial(op.examples.build, rows=count, **facts), tensors, site)
        for phase in site.phases
        for count in counts[phase]
    ]


def routed_sites(model: Model) -> list[Site]:
    """Those that our ops run, less any that make the same call as an earlier one."""
    distinct: dict[tuple[str, tuple[str, ...]], Site] = {}
    for site in model.sites:
        if not site.stock:
            distinct.setdefault((site.digest, site.phases), site)
    return list(distinct.values())


def model_cases(
    shapes: Model | ModelShapes, machine: Machine, rows: Sequence[int] | None = (1, PREFILL_TOKENS)
) -> Iterator[Case]:
    """Every site that our ops run. `rows` is as for `site_cases`."""
    model, shrink = as_model(shapes, machine), 1 if machine.hardware.is_gpu else _CPU_SHRINK
    for site in routed_sites(model):
        cases = site_cases(site, rows, shrink)
        yield from cases
        if model.huge_pool and any("k_cache" in case.arguments("meta") for case in cases):
            yield from site_cases(site, rows, shrink, huge_pool=True)


def fault_cases(shapes: Model | ModelShapes, machine: Machine) -> Iterator[Case]:
    first_of_each: dict[str, Site] = {}
    for site in routed_sites(as_model(shapes, machine)):
        first_of_each.setdefault(all_ops()[site.op].judged_as, site)
    for site in first_of_each.values():
        op, (tensors, facts) = all_ops()[site.op], _inputs(site)
        for name, build in op.examples.faults(machine, facts):
            yield Case(name, KNOWN_FAULT, op.function, build, tensors)


def all_cases(shapes: Model | ModelShapes, machine: Machine) -> list[Case]:
    """What `doctor` checks."""
    return [*model_cases(shapes, machine, None), *fault_cases(shapes, machine)]

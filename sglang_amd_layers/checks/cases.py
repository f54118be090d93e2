"""Turns a site into calls: its op's example, at each number of rows that the op tells apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..hardware.machine import Machine
from ..models.model import Model
from ..models.sites import DECODE_PHASE, PREFILL_PHASE, Site
from ..ops import all_ops
from ..ops.gates import no_aiter
from ..ops.quantization.linear import LEFT_TO_AITER, MLA_READS_WEIGHTS
from ..routing.examples import PREFILL_TOKENS, Arguments, Build, Tensors
from ..routing.op import Call, Decision, Op

KNOWN_FAULT = "known fault"
EVERY_OPTION = "every option"
_STRESS = "long and crowded"
# Few enough for the kernels that are for a few rows, and enough for every kind of row in an example.
_OPTION_ROWS = 13
# The interpreter runs one program at a time, in Python, so without a GPU the long examples are this much shorter.
_CPU_SHRINK = 16


@dataclass(frozen=True)
class Case:
    layer: str
    phase: str
    op: Op[Any]
    """The one whose findings it counts for."""
    build: Build
    tensors: Tensors
    site: Site | None = None
    rows: int | None = None

    def arguments(self, device: torch.device | str) -> Arguments:
        return self.build(replace(self.tensors, device=torch.device(device)))

    def call(self) -> Call:
        return self.op.call(**self.arguments("meta"))

    def served_call(self) -> Call:
        """Under the conditions that a server adds at the site."""
        return replace(self.call(), **self.site.conditions) if self.site else self.call()

    def served(self, machine: Machine) -> Decision:
        return self.op.choose(self.served_call(), machine)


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
    checked = all_ops()[op.checked_as]
    return [
        Case(site.layer, phase, checked, partial(op.examples.build, **facts | {"rows": n}), tensors, site, n)
        for phase in site.phases
        for n in counts[phase]
    ]


def routed_sites(model: Model) -> list[Site]:
    """Those that our ops run, less any that make the same call as an earlier one."""
    distinct: dict[tuple[str, tuple[str, ...]], Site] = {}
    for site in model.sites:
        if not site.stock:
            distinct.setdefault((site.digest, site.phases), site)
    return list(distinct.values())


def sites_of_op(model: Model, op: str) -> list[Site]:
    """With those of the ops that share its findings."""
    return [site for site in model.sites if site.op in all_ops() and all_ops()[site.op].checked_as == op]


def as_checked(model: Model, machine: Machine) -> Model:
    """Takes in the layers that are left to AITER, so that both it and ours, which stands ready, are checked."""
    on_aiter = (LEFT_TO_AITER,) if no_aiter(machine) else (LEFT_TO_AITER, MLA_READS_WEIGHTS)
    sites = [replace(site, stock=None) if site.calls_aiter or site.stock in on_aiter else site for site in model.sites]
    return replace(model, sites=sites)


def _shrink(machine: Machine) -> int:
    return 1 if machine.hardware.is_gpu else _CPU_SHRINK


def model_cases(model: Model, machine: Machine, rows: Sequence[int] | None = (1, PREFILL_TOKENS)) -> Iterator[Case]:
    """Every site that our ops run. `rows` is as for `site_cases`."""
    shrink = _shrink(machine)
    for site in routed_sites(model):
        cases = site_cases(site, rows, shrink)
        yield from cases
        if model.huge_pool and any("k_cache" in case.arguments("meta") for case in cases):
            yield from site_cases(site, rows, shrink, huge_pool=True)


def _one_site_of_each_op(model: Model) -> list[Site]:
    first_of_each: dict[str, Site] = {}
    for site in routed_sites(model):
        first_of_each.setdefault(all_ops()[site.op].checked_as, site)
    return list(first_of_each.values())


def fault_cases(model: Model, machine: Machine) -> Iterator[Case]:
    for site in _one_site_of_each_op(model):
        op, (tensors, facts) = all_ops()[site.op], _inputs(site)
        for name, build in op.examples.faults(machine, facts):
            yield Case(name, KNOWN_FAULT, all_ops()[op.checked_as], build, tensors)


def option_sites(op: str, dtype: str) -> list[Site]:
    """They use what a model may not, such as a bias or a window. A route that gets those wrong is not to be trusted."""
    return [Site(op, op, {"dtype": dtype, **facts}) for facts in all_ops()[op].examples.options]


def _stress_case(site: Site, phase: str, machine: Machine) -> Case:
    op, (tensors, facts) = all_ops()[site.op], _inputs(site, context=Tensors.context // _shrink(machine))
    build = op.examples.stress_case or partial(op.examples.build, rows=_OPTION_ROWS)
    return Case(site.layer, phase, all_ops()[op.checked_as], partial(build, **facts), tensors, site)


def all_cases(model: Model, machine: Machine) -> list[Case]:
    """What `doctor` checks."""
    model = as_checked(model, machine)
    tried = [site for site in routed_sites(model) if all_ops()[site.op].examples.stress_case]
    options = [site for one in _one_site_of_each_op(model) for site in option_sites(one.op, one.facts["dtype"])]
    return [
        *model_cases(model, machine, None),
        *(_stress_case(site, _STRESS, machine) for site in tried),
        *(_stress_case(site, EVERY_OPTION, machine) for site in options),
        *fault_cases(model, machine),
    ]

"""Each layer's routes for a model on a machine, as `explain` shows them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from ..checks.cases import site_cases
from ..hardware.machine import Machine
from ..hardware.targets import COMPILED_TARGETS
from ..models.model import Model
from ..models.sites import PHASES, Site
from ..ops import all_ops
from ..ops.attention import aiter_attention
from ..ops.attention.attention import IN_BACKEND
from ..ops.quantization.linear import LEFT_TO_AITER
from ..routing.op import findings, is_ours, library_of
from ..server.defaults import Attention, attention_backend, pool_of


@dataclass
class RouteInfo:
    route: str
    why: str
    evidence: str
    rejected: dict[str, str] = field(default_factory=dict)


@dataclass
class Layer:
    name: str
    decode: RouteInfo
    prefill: RouteInfo
    limit_tokens: int | None = None
    """The tokens in one batch from which a GEMM is split, or in a KV pool too large for AITER's attention."""
    routes: dict[str, list[str]] = field(default_factory=dict)
    """op -> its routes at any number of rows. `decode` is for one row, and `prefill` for a long prompt."""


def evidence(op: str, route: str, machine: Machine) -> str:
    library = library_of(route)
    if machine.device_name and machine.hardware == machine.target and library in findings().passed.get(op, ()):
        return "measured on this GPU" if machine.hardware.is_gpu else "run on this CPU"
    if library in ("aiter", "stock") or (library == "flashinfer" and machine.target.is_amd):
        return "read from source"
    if is_ours(library) and machine.target.name in COMPILED_TARGETS:
        # NVIDIA has only a portable form of the packed dot product.
        return "compiled for this target" + ", run on NVIDIA" * (library == "triton")
    return "run on NVIDIA" if machine.target.is_gpu else "run on a CPU"


class _Outcome(NamedTuple):
    op: str
    info: RouteInfo
    routes: set[str]
    limit_tokens: int | None = None


def _info(op: str, route: str, why: str, machine: Machine, rejected: dict[str, str] | None = None) -> RouteInfo:
    return RouteInfo(
        route, why, evidence(all_ops()[op].checked_as if op in all_ops() else op, route, machine), rejected or {}
    )


def _only(route: str, site: Site, why: str, machine: Machine, limit_tokens: int | None = None) -> _Outcome:
    """For a site that takes one route at any number of rows."""
    return _Outcome(site.op, _info(site.op, route, why, machine), {route}, limit_tokens)


def _routed(site: Site, phase: str, machine: Machine) -> _Outcome | None:
    """None if the op has no part in this phase."""
    if site.stock and (not site.facts or site.op in IN_BACKEND):
        return _only("stock", site, site.stock, machine)
    if not (cases := [case for case in site_cases(site) if case.phase == phase]):
        return None
    call = cases[0].call()
    limit = call.limit_tokens(machine)
    if site.stock:
        return _only("stock", site, site.stock, machine, limit)
    decisions = [case.served(machine) for case in cases]
    shown = decisions[0]
    # Variants of a refused route only repeat its reason.
    rejected = {name: why for name, why in shown.rejected.items() if name == library_of(name) != "stock"}
    info = _info(site.op, shown.route, shown.why, machine, rejected)
    return _Outcome(site.op, info, {decision.route for decision in decisions}, limit)


def _in_backend(ours: _Outcome, site: Site, machine: Machine, attention: Attention) -> _Outcome:
    """Attention's backend is chosen for the whole model, and only ours then asks the op."""
    if attention.backend == "aiter":
        limit = aiter_attention.max_pool_tokens(pool_of(site.facts), machine) + 1
        return _only("aiter", site, attention.why, machine, limit)
    if site.stock:
        return ours
    if attention.backend != "triton":
        return _only("stock", site, attention.why, machine)
    rejected = ours.info.rejected | ({"aiter": attention.why} if machine.target.is_amd else {})
    return ours._replace(info=replace(ours.info, why=attention.why, rejected=rejected))


def _layers(name: str, decodes: list[_Outcome], prefills: list[_Outcome]) -> list[Layer]:
    """One row, or one more for each further route that sites of this name take."""

    def by_route(outcomes: list[_Outcome]) -> list[list[_Outcome]]:
        routes = dict.fromkeys(outcome.info.route for outcome in outcomes)
        return [[outcome for outcome in outcomes if outcome.info.route == route] for route in routes]

    columns = by_route(decodes or prefills), by_route(prefills or decodes)
    layers = []
    for number, pair in enumerate(zip_longest(*columns), 1):
        decode, prefill = (group or column[0] for group, column in zip(pair, columns, strict=True))
        routes: dict[str, set[str]] = defaultdict(set)
        for outcome in (*decode, *prefill):
            routes[outcome.op] |= outcome.routes
        limit = min(filter(None, (outcome.limit_tokens for outcome in prefill)), default=None)
        label = name if number == 1 else f"{name} ({number})"
        listed = {op: sorted(names) for op, names in routes.items()}
        layers.append(Layer(label, decode[0].info, prefill[0].info, limit, listed))
    return layers


def route_table(model: Model, machine: Machine, asked_backends: Mapping[str, str] | None = None) -> list[Layer]:
    """`asked_backends` holds the attention backend that the user named for a phase."""
    backends = {phase: attention_backend(machine, model, (asked_backends or {}).get(phase)) for phase in PHASES}
    named: dict[str, dict[str, list[_Outcome]]] = {}
    for site in model.sites:
        by_phase = named.setdefault(site.layer, {phase: [] for phase in PHASES})
        for phase in site.phases:
            if outcome := _routed(site, phase, machine):
                is_attention = site.op in IN_BACKEND and site.conditions.get("in_backend")
                by_phase[phase].append(
                    _in_backend(outcome, site, machine, backends[phase]) if is_attention else outcome
                )
    return [layer for name, by_phase in named.items() for layer in _layers(name, *by_phase.values())]


def default_libraries(model: Model, machine: Machine) -> set[tuple[str, str]]:
    """The (op, library) pairs that serve the model in a process that has adopted no plan."""
    pairs = {(site.op, "aiter") for site in model.sites if site.calls_aiter or site.stock == LEFT_TO_AITER}
    for layer in route_table(model, machine):
        for op in layer.routes.keys() & all_ops().keys():
            pairs |= {(all_ops()[op].checked_as, library_of(route)) for route in layer.routes[op]}
    return pairs

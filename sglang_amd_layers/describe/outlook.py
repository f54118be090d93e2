"""Each layer's routes for a model on a machine, as `explain` shows them."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from ..checks.cases import site_cases
from ..checks.defaults import Attention, attention_backend
from ..checks.dense import as_model
from ..checks.model import Model, ModelShapes
from ..machine import Machine
from ..ops import aiter_attention
from ..ops.attention import AttentionCall
from ..routing import findings, library_of
from ..sites import DECODE_PHASE, PREFILL_PHASE, Site
from ..targets import COMPILED_TARGETS


@dataclass
class Choice:
    route: str
    why: str
    evidence: str
    rejected: dict[str, str] = field(default_factory=dict)


@dataclass
class Layer:
    name: str
    decode: Choice
    prefill: Choice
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
    if library == "triton" and machine.target.name in COMPILED_TARGETS:
        return "compiled for this target, run on NVIDIA"
    return "run on NVIDIA" if machine.target.is_gpu else "run on a CPU"


class _Outcome(NamedTuple):
    op: str
    choice: Choice
    routes: set[str]
    limit_tokens: int | None = None


def _outcomes(site: Site, machine: Machine, attention: Attention) -> dict[str, _Outcome]:
    """By phase."""
    stock = _Outcome(site.op, Choice("stock", site.stock or "", evidence(site.op, "stock", machine)), {"stock"})
    cases = site_cases(site) if site.facts else []
    outcomes = {} if cases else dict.fromkeys(site.phases, stock)
    for phase in dict.fromkeys(case.phase for case in cases):
        first, *others = (case for case in cases if case.phase == phase)
        op, call = first.call()
        decision, limit = first.served(machine), call.limit_tokens(machine)
        route, why = decision.route, decision.why
        routes = {route, *(case.served(machine).route for case in others)}
        # Variants of a refused route only repeat its reason.
        rejected = {name: reason for name, reason in decision.rejected.items() if name == library_of(name) != "stock"}
        if site.stock:
            route, why, routes, rejected = "stock", site.stock, {"stock"}, {}
        if isinstance(call, AttentionCall) and (not site.stock or attention.backend == "aiter"):
            why = attention.why
            if attention.backend == "aiter":
                route, limit = "aiter", aiter_attention.max_pool_tokens(call.k_cache, machine) + 1
                rejected.pop("aiter", None)
            elif attention.backend != "triton":
                route = "stock"
            elif machine.target.is_amd:
                rejected["aiter"] = why
            routes = routes if attention.backend == "triton" else {route}
        outcomes[phase] = _Outcome(
            site.op, Choice(route, why, evidence(op.name, route, machine), rejected), routes, limit
        )
    return outcomes


def _layers(name: str, decodes: list[_Outcome], prefills: list[_Outcome]) -> list[Layer]:
    """One row, or one more for each further route that sites of this name take."""

    def by_route(outcomes: list[_Outcome]) -> list[list[_Outcome]]:
        routes = dict.fromkeys(outcome.choice.route for outcome in outcomes)
        return [[outcome for outcome in outcomes if outcome.choice.route == route] for route in routes]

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
        layers.append(Layer(label, decode[0].choice, prefill[0].choice, limit, listed))
    return layers


def outlook(shapes: Model | ModelShapes, machine: Machine, asked_backend: str | None = None) -> list[Layer]:
    model = as_model(shapes, machine)
    attention = attention_backend(machine, model, asked_backend)
    named: dict[str, dict[str, list[_Outcome]]] = {}
    for site in model.sites:
        phases = named.setdefault(site.layer, {DECODE_PHASE: [], PREFILL_PHASE: []})
        for phase, outcome in _outcomes(site, machine, attention).items():
            phases[phase].append(outcome)
    return [layer for name, phases in named.items() for layer in _layers(name, *phases.values())]

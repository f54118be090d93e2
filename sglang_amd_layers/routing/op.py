"""Picks a route for a call. Can it run, did it pass here and is it fastest are asked apart, in that order."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from ..hardware.machine import Machine
from ..settings import STRICT, settings
from ..utils.layout import Layout, layout_key
from .examples import Examples

# Keys hold exact shapes, so that no bucket can carry a route past a size limit. This bounds what that costs.
_MAX_REMEMBERED = 4096
# How the reason for a bar begins when the route's check did not finish. Such a bar lasts for one run.
NOT_CHECKED = "not checked yet"


@dataclass(frozen=True)
class Call:
    """The facts of one call. Fields are named after the op's parameters, tensors as their `Layout`."""

    def __post_init__(self) -> None:
        devices = {str(value.device) for value in vars(self).values() if isinstance(value, Layout)}
        if len(devices) > 1:
            raise ValueError(f"The tensors are on {' and '.join(sorted(devices))}. Move them to one device.")
        self.validate()

    def validate(self) -> None:
        """Raises ValueError if no route could give the call a meaning."""

    @property
    def device(self) -> torch.device:
        return next(value.device for value in vars(self).values() if isinstance(value, Layout))

    @property
    def timing_key(self) -> str:
        """Calls with the same key share one timing from `tune`."""
        return ""

    def limit_tokens(self, machine: Machine) -> int | None:
        """The tokens in one batch from which such a call is split."""
        return None


C = TypeVar("C", bound=Call)


@dataclass(frozen=True)
class Route(Generic[C]):
    name: str
    refusal: Callable[[C, Machine], str | None]
    run: Callable[..., Any]
    tiles: Callable[[C, Machine], Any] | None = None
    variant_of: str | None = None
    """The plain route through the same library. A failed check bars the two together."""
    copies: bool = False
    splits: bool = False
    doubt: Callable[[C, Machine], str | None] = lambda call, machine: None
    """Why its source says that it is inexact for a call. It then serves only where `doctor` has passed it."""

    @property
    def library(self) -> str:
        return self.variant_of or self.name


@dataclass(frozen=True)
class Decision:
    route: str
    rejected: dict[str, str]
    """The routes that cannot or may not run this call, each with the reason."""
    why: str
    tiles: Any = None


@dataclass
class Findings:
    """What `doctor` and `tune` learned on this machine. They can bar and reorder routes, but not enable one."""

    passed: dict[str, list[str]] = field(default_factory=dict)
    """op -> libraries"""
    barred: dict[str, dict[str, str]] = field(default_factory=dict)
    """op -> library -> reason"""
    fastest: dict[str, dict[str, str]] = field(default_factory=dict)
    """op -> timing key -> route"""
    variations: dict[str, dict[str, str]] = field(default_factory=dict)
    """op -> timing key -> the named change to our kernel's launch config that was fastest"""


@dataclass(slots=True)
class Tally:
    why: str
    calls: int = 0


OPS: dict[str, "Op[Any]"] = {}
_findings = Findings()


def library_of(route: str) -> str:
    return next((op.routes[route].library for op in OPS.values() if route in op.routes), route)


class Op(Generic[C]):
    def __init__(
        self,
        name: str,
        call_type: type[C],
        routes: Sequence[Route[C]],
        order: Callable[[C, Machine], Sequence[str]] | None = None,
        judged_as: str | None = None,
        examples: Examples | None = None,
    ) -> None:
        """`order` gives the default preference, if not that of `routes`. `judged_as` shares another op's findings."""
        self.name = name
        self.call_type = call_type
        self.routes = {route.name: route for route in routes}
        self.order = order or (lambda call, machine: list(self.routes))
        self.judged_as = judged_as or name
        self._examples = examples
        self._defaults = {fact.name: None if fact.default is MISSING else fact.default for fact in fields(call_type)}
        self.planned: set[str] | None = None
        """In a server, the routes of the model's sites."""
        self.tallies: dict[str, Tally] = {}
        self._seen: dict[tuple[Any, ...], tuple[Callable[..., Any], Tally]] = {}
        OPS[name] = self

    @property
    def examples(self) -> Examples:
        if self._examples is None:
            raise ValueError(f"{self.name} was defined without `examples`, so it cannot be checked or explained.")
        return self._examples

    @property
    def function(self) -> Callable[..., Any]:
        """The public function, which stands beside the op's `Call` and has the name that it is judged by."""
        return getattr(sys.modules[self.call_type.__module__], self.judged_as)

    def describe(self, *facts: Any) -> C:
        return self.call_type(*(Layout(*fact) if isinstance(fact, tuple) else fact for fact in facts))

    def rejections(self, call: C, machine: Machine, found: Findings, forced: str | None = None) -> dict[str, str]:
        """route -> why it may not run this call"""
        rejected = {name: why for name, route in self.routes.items() if (why := route.refusal(call, machine))}
        for name in self.routes.keys() - rejected.keys():
            library, doubt = self.routes[name].library, self.routes[name].doubt(call, machine)
            if failure := found.barred.get(self.judged_as, {}).get(library):
                rejected[name] = f"barred by a check on this machine: {failure}"
            elif doubt and name != forced and library not in found.passed.get(self.judged_as, ()):
                rejected[name] = f"{doubt}, and `doctor` has not passed it here"
        return rejected

    def choose(self, call: C, machine: Machine, forced: str | None = None) -> Decision:
        found = _findings if machine.device_name else Findings()
        rejected = self.rejections(call, machine, found, forced)
        if forced is not None and forced not in self.routes:
            raise ValueError(f"{self.name} has no route {forced!r}. Choose from: {', '.join(self.routes)}.")
        if forced in rejected:
            raise ValueError(f"Route {forced!r} cannot run this {self.name} call: {rejected[forced]}.")
        candidates = [
            (forced, "forced"),
            (settings().prefer.get(self.judged_as), "preferred by a setting"),
            (found.fastest.get(self.judged_as, {}).get(call.timing_key), "fastest when tuned here"),
        ]
        defaults = self.order(call, machine)
        passed_over = next((rejected[name] for name in defaults[:1] if name in rejected), None)
        candidates += [(name, passed_over or f"default on {machine.target.name}") for name in defaults]
        allowed = ((self.routes[name], why) for name, why in candidates if name in self.routes and name not in rejected)
        route, why = next(allowed, (None, ""))
        if route is None:
            raise ValueError(f"No route can run this {self.name} call: {rejected}")
        tiles = route.tiles(call, machine) if route.tiles else None
        if route.name == "triton" and tiles:
            tiles = tiles.variations().get(found.variations.get(self.judged_as, {}).get(call.timing_key), tiles)
        return Decision(route.name, rejected, why, tiles)

    def bind(self, decision: Decision) -> Callable[..., Any]:
        run = self.routes[decision.route].run
        return run if decision.tiles is None else partial(run, tiles=decision.tiles)

    def select(self, *key: Any) -> Callable[..., Any]:
        """The function that runs a call, given its facts in field order and then a forced route or None."""
        seen = self._seen.get(key)
        if seen is None:
            *facts, forced = key
            call = self.describe(*facts)
            decision = self.choose(call, Machine.detect(call.device), forced)
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            seen = self._seen[key] = self.bind(decision), self._tally(decision.route, decision.why)
        seen[1].calls += 1
        return seen[0]

    def select_by_name(self, route: str | None = None, **facts: Any) -> Callable[..., Any]:
        """Like `select`. A fact that is left out has its default, or None."""
        return self.select(*(self._defaults | facts).values(), route)

    def count_stock(self, why: str) -> None:
        """Records a call that a layer handed to SGLang's own code."""
        if not torch.compiler.is_compiling():
            self._tally("stock", why).calls += 1

    def is_planned(self, route: str) -> bool:
        """A split past the size limit counts as its plain route."""
        plain = self.routes[route].library if route in self.routes and self.routes[route].splits else route
        return self.planned is None or not self.planned.isdisjoint((route, plain))

    def _tally(self, route: str, why: str) -> Tally:
        if route not in self.tallies:
            if settings().strict and not self.is_planned(route):
                raise RuntimeError(f"{self.name} fell back to {route} ({why}), which {STRICT} forbids.")
            self.tallies[route] = Tally(why)
        return self.tallies[route]

    def forget(self) -> None:
        self._seen.clear()
        self.tallies.clear()


def findings() -> Findings:
    return _findings


def adopt(found: Findings) -> None:
    """Makes every later decision on this machine follow `found`."""
    global _findings
    _findings = found
    for op in OPS.values():
        op.forget()


def call_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Op[Any], Call]:
    """The op behind one of the package's functions, and the facts of calling it with these arguments."""
    op = OPS.get(getattr(function, "__name__", ""))
    if op is None or not function.__module__.startswith("sglang_amd_layers."):
        raise ValueError(f"{function!r} is not a routed op. Pass rms_norm, linear or another of this package's ops.")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    values = [bound.arguments.get(fact.name, fact.default) for fact in fields(op.call_type)]
    return op, op.describe(*(layout_key(value) if isinstance(value, torch.Tensor) else value for value in values))


def explain(function: Callable[..., Any], *args: Any, machine: Machine | None = None, **kwargs: Any) -> Decision:
    """The route that `function(*args, **kwargs)` would take on `machine`. Runs nothing; meta tensors will do."""
    op, call = call_of(function, *args, **kwargs)
    machine = machine or Machine.detect(call.device)
    return op.choose(call, machine, kwargs.get("route"))

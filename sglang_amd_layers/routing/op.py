"""Picks a route for a call. Can it run, did it pass here and is it fastest are asked apart, in that order."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, fields
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import torch

from ..hardware.machine import Machine
from ..settings import STRICT, settings
from ..utils.layout import Layout, layout_key
from .examples import Arguments, Examples

# Keys hold exact shapes, so that no bucket can carry a route past a size limit. This bounds what that costs.
_MAX_REMEMBERED = 4096
# How the reason begins for a route that is disabled because its check did not finish. That lasts for one run.
NOT_CHECKED = "not checked yet"


def _as_fact(value: Any) -> Any:
    """A tensor, or its `layout_key`, as a `Layout`. In a named tuple, such as a weight, each field is taken alike."""
    value = layout_key(value) if isinstance(value, torch.Tensor) else value
    if isinstance(value, Layout) or not isinstance(value, tuple):
        return value
    return type(value)(*map(_as_fact, value)) if hasattr(value, "_fields") else Layout(*value)


def _layouts(facts: Iterable[Any]) -> Iterator[Layout]:
    for fact in facts:
        if isinstance(fact, tuple):
            yield from [fact] if isinstance(fact, Layout) else _layouts(fact)


@dataclass(frozen=True)
class Call:
    """The facts of one call. Fields are named after the op's parameters, tensors as their `Layout`."""

    def __post_init__(self) -> None:
        devices = {str(layout.device) for layout in _layouts(vars(self).values())}
        if len(devices) > 1:
            raise ValueError(f"The tensors are on {' and '.join(sorted(devices))}. Move them to one device.")
        self.validate()

    def validate(self) -> None:
        """Raises ValueError if no route could give the call a meaning."""

    @property
    def device(self) -> torch.device:
        return next(_layouts(vars(self).values())).device

    @property
    def timing_key(self) -> str:
        """Calls with the same key share one timing from `tune`."""
        return ""

    def limit_tokens(self, machine: Machine) -> int | None:
        """The tokens in one batch from which such a call is split."""
        return None


C = TypeVar("C", bound=Call)
F = TypeVar("F", bound=Callable[..., Any])
Adapter = Callable[..., Arguments]


@dataclass(frozen=True)
class Route(Generic[C]):
    name: str
    refusal: Callable[[C, Machine], str | None]
    run: Callable[..., Any]
    config: Callable[[C, Machine], Any] | None = None
    variant_of: str | None = None
    """The plain route through the same library. A failed check disables the two together."""
    copies: bool = False
    splits: bool = False
    needs_check: Callable[[C, Machine], str | None] = lambda call, machine: None
    """Why its source says that it is inexact for a call. It then serves only where `doctor` has passed it."""

    @property
    def library(self) -> str:
        return self.variant_of or self.name


def hand_over() -> None:
    """Stands for SGLang's own kernel, which the layer calls itself when it is given this."""


@dataclass(frozen=True)
class Decision:
    route: str
    rejected: dict[str, str]
    """The routes that cannot or may not run this call, each with the reason."""
    why: str
    config: Any = None


class Findings(msgspec.Struct):
    """What `doctor` and `tune` learned on this machine. They can disable and reorder routes, but not enable one."""

    passed: dict[str, list[str]] = msgspec.field(default_factory=dict)
    """op -> libraries"""
    disabled: dict[str, dict[str, str]] = msgspec.field(default_factory=dict, name="barred")
    """op -> library -> reason"""
    fastest: dict[str, dict[str, str]] = msgspec.field(default_factory=dict)
    """op -> timing key -> route"""
    configs: dict[str, dict[str, list[dict[str, Any]]]] = msgspec.field(default_factory=dict)
    """op -> timing key -> the fields of each launch config that beat our kernel's default on one of those calls"""


@dataclass(slots=True)
class CallCount:
    why: str
    calls: int = 0


OPS: dict[str, "Op[Any]"] = {}
# What `explain` takes: each op's function, and the public ones that only adapt their arguments for it.
_ENTRY_POINTS: dict[Callable[..., Any], tuple["Op[Any]", Adapter]] = {}
_findings = Findings()


def is_ours(library: str) -> bool:
    """Whether it is one of our own kernels."""
    return library.startswith("triton")


def library_of(route: str) -> str:
    return next((op.routes[route].library for op in OPS.values() if route in op.routes), route)


class Op(Generic[C]):
    def __init__(
        self,
        name: str,
        call_type: type[C],
        routes: Sequence[Route[C]],
        examples: Examples,
        order: Callable[[C, Machine], Sequence[str]] | None = None,
        checked_as: str | None = None,
    ) -> None:
        """`order` gives the default preference, if not that of `routes`. `checked_as` shares another op's findings."""
        self.name = name
        self.call_type = call_type
        self.routes = {route.name: route for route in routes}
        self.order = order or (lambda call, machine: list(self.routes))
        self.checked_as = checked_as or name
        self.examples = examples
        self._function: Callable[..., Any] | None = None
        self._trying: Any = None
        self._defaults = {fact.name: None if fact.default is MISSING else fact.default for fact in fields(call_type)}
        self.planned: set[str] | None = None
        """In a server, the routes of the model's sites."""
        self.counts: dict[str, CallCount] = {}
        self._seen: dict[tuple[Any, ...], tuple[Callable[..., Any], CallCount]] = {}
        OPS[name] = self

    def entry_point(self, function: F) -> F:
        """Marks the function that makes this op's calls. Its parameters are the facts, and its examples' keys."""
        self._function = function
        return self.adapted(dict)(function)

    def adapted(self, adapter: Adapter) -> Callable[[F], F]:
        """Marks a public function. `adapter` turns its arguments into those of the op's own function."""

        def register(function: F) -> F:
            _ENTRY_POINTS[function] = self, adapter
            return function

        return register

    @property
    def function(self) -> Callable[..., Any]:
        return self._function or OPS[self.checked_as].function

    def call(self, **arguments: Any) -> C:
        """The facts of calling `function` with these arguments."""
        given = _with_defaults(self.function, **arguments)
        return self.describe(*(given.get(fact.name, fact.default) for fact in fields(self.call_type)))

    def describe(self, *facts: Any) -> C:
        return self.call_type(*map(_as_fact, facts))

    def rejections(self, call: C, machine: Machine, found: Findings, forced: str | None = None) -> dict[str, str]:
        """route -> why it may not run this call"""
        rejected = {name: why for name, route in self.routes.items() if (why := route.refusal(call, machine))}
        for name in self.routes.keys() - rejected.keys():
            library, needs_check = self.routes[name].library, self.routes[name].needs_check(call, machine)
            if failure := found.disabled.get(self.checked_as, {}).get(library):
                rejected[name] = f"disabled by a check on this machine: {failure}"
            elif needs_check and name != forced and library not in found.passed.get(self.checked_as, ()):
                rejected[name] = f"{needs_check}, and `doctor` has not passed it here"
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
            (settings().prefer.get(self.checked_as), "preferred by a setting"),
            (found.fastest.get(self.checked_as, {}).get(call.timing_key), "fastest when tuned here"),
        ]
        defaults = self.order(call, machine)
        passed_over = next((rejected[name] for name in defaults[:1] if name in rejected), None)
        candidates += [(name, passed_over or f"default on {machine.target.name}") for name in defaults]
        allowed = ((self.routes[name], why) for name, why in candidates if name in self.routes and name not in rejected)
        route, why = next(allowed, (None, ""))
        if route is None:
            raise ValueError(f"No route can run this {self.name} call: {rejected}")
        config = route.config(call, machine) if route.config else None
        if config and hasattr(config, "candidates"):
            # A stored config counts only if `tune` could have chosen it for this call.
            tuned = found.configs.get(self.checked_as, {}).get(call.timing_key)
            winners = (one for one in config.candidates().values() if asdict(one) in tuned) if tuned else iter(())
            config = self._trying or next(winners, config)
        return Decision(route.name, rejected, why, config)

    @contextmanager
    def trying(self, config: Any) -> Iterator[None]:
        """Within this, our kernel is launched with `config`. None leaves it its own."""
        self._trying = config
        self.forget()
        try:
            yield
        finally:
            self._trying = None
            self.forget()

    def bind(self, decision: Decision) -> Callable[..., Any]:
        run = self.routes[decision.route].run
        return run if decision.config is None else partial(run, config=decision.config)

    def select(self, *key: Any) -> Callable[..., Any]:
        """The function that runs a call, given its facts in field order and then a forced route or None."""
        seen = self._seen.get(key)
        if seen is None:
            *facts, forced = key
            call = self.describe(*facts)
            decision = self.choose(call, Machine.detect(call.device), forced)
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            seen = self._seen[key] = self.bind(decision), self._count(decision.route, decision.why)
        seen[1].calls += 1
        return seen[0]

    def select_by_name(self, route: str | None = None, **facts: Any) -> Callable[..., Any]:
        """Like `select`. A fact that is left out has its default, or None."""
        return self.select(*(self._defaults | facts).values(), route)

    def count_stock(self, why: str) -> None:
        """Records a call that a layer handed to SGLang's own code."""
        if not torch.compiler.is_compiling():
            self._count("stock", why).calls += 1

    def is_planned(self, route: str) -> bool:
        """A split past the size limit counts as its plain route."""
        plain = self.routes[route].library if route in self.routes and self.routes[route].splits else route
        return self.planned is None or not self.planned.isdisjoint((route, plain))

    def _count(self, route: str, why: str) -> CallCount:
        if route not in self.counts:
            if settings().strict and not self.is_planned(route):
                raise RuntimeError(f"{self.name} fell back to {route} ({why}), which {STRICT} forbids.")
            self.counts[route] = CallCount(why)
        return self.counts[route]

    def forget(self) -> None:
        self._seen.clear()
        self.counts.clear()


def findings() -> Findings:
    return _findings


def adopt(found: Findings) -> None:
    """Makes every later decision on this machine follow `found`."""
    global _findings
    _findings = found
    for op in OPS.values():
        op.forget()


def _with_defaults(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Arguments:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def call_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Op[Any], Call]:
    """The op behind one of the package's functions, and the facts of calling it with these arguments."""
    if function not in _ENTRY_POINTS:
        raise ValueError(f"{function!r} is not a routed op. Pass rms_norm, linear or another of this package's ops.")
    op, adapter = _ENTRY_POINTS[function]
    return op, op.call(**adapter(**_with_defaults(function, *args, **kwargs)))


def explain(function: Callable[..., Any], *args: Any, machine: Machine | None = None, **kwargs: Any) -> Decision:
    """The route that `function(*args, **kwargs)` would take on `machine`. Runs nothing; meta tensors will do."""
    op, call = call_of(function, *args, **kwargs)
    machine = machine or Machine.detect(call.device)
    return op.choose(call, machine, kwargs.get("route"))

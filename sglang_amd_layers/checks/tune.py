"""Times the routes that passed, and keeps a change from the default only where it beats the noise."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..hardware.machine import Machine
from ..models.model import Model
from ..routing.examples import PREFILL_TOKENS, Arguments
from ..routing.op import Findings, adopt, is_ours, library_of
from .candidates import backend_kernels, eligible, prepare
from .cases import Case, model_cases
from .compare import expected_of, mismatch, outputs_of
from .compiling import compiling_only
from .timing import Timing, rotating_arguments, time_replays

# One for each timing key, and most with a part of a block of rows, so that a winner's masks are checked too.
_TIMED_ROWS = (1, 2, 3, 7, 13, 30, 60, 120, 250, PREFILL_TOKENS)
# Attention and norms have few timing keys, and take long to time at each size.
_FEWER_ROWS = (1, 3, 13, 30, 120, PREFILL_TOKENS)
# The other backends' kernels are set up without these options, so all are timed without them.
_UNTIMED_FACTS = ("window", "logit_cap", "sinks")
# Two runs of one kernel differ by about this much even when each one's replays agree.
_NOISE_FLOOR = 0.02
# On an H100, Triton 3.6 made a launch config that was wrong in one run of nine, and right in the others.
_REPEATS = 40
GEMM_OPS = ("linear", "fp8_linear", "int_linear", "experts")


@dataclass(frozen=True)
class Ranking:
    """The calls that share a timing key. A candidate is a route, or "<route>, <a change of its config>"."""

    op: str
    key: str
    default: str
    timings: dict[str, list[Timing]]
    configs: dict[str, list[Any]] = field(default_factory=dict)
    """For each candidate that changes the launch config, what it comes to on each call."""

    def microseconds(self, candidate: str) -> float:
        return statistics.geometric_mean(timing.microseconds for timing in self.timings[candidate])

    def _beats_default(self, candidate: str) -> bool:
        pairs = list(zip(self.timings[candidate], self.timings[self.default], strict=True))
        noise = max(_NOISE_FLOOR, *(ours.noise + default.noise for ours, default in pairs))
        never_slower = all(ours.microseconds <= default.microseconds * (1 + _NOISE_FLOOR) for ours, default in pairs)
        return never_slower and self.microseconds(candidate) < self.microseconds(self.default) * (1 - noise)

    @property
    def winner(self) -> str:
        if self.default not in self.timings:
            return self.default
        return min(filter(self._beats_default, self.timings), key=self.microseconds, default=self.default)

    @property
    def winning_route(self) -> str | None:
        """None if the default stays as it is."""
        return None if self.winner == self.default else route_of(self.winner)

    @property
    def winning_configs(self) -> list[dict[str, Any]]:
        return [asdict(config) for config in dict.fromkeys(self.configs.get(self.winner, ()))]


def route_of(candidate: str) -> str:
    return candidate.partition(", ")[0]


def changes_of(case: Case, route: str, machine: Machine) -> dict[str, Any]:
    """candidate -> launch config, for each change to this route's that is worth a try. The likeliest come first."""
    make_config = case.op.routes[route].config if route in case.op.routes else None
    config = make_config and make_config(case.call(), machine)
    changes = config.candidates() if config and hasattr(config, "candidates") else {}
    return {f"{route}, {name}": changed for name, changed in changes.items()}


def as_timed(model: Model) -> Model:
    plain = [
        replace(site, facts={name: fact for name, fact in site.facts.items() if name not in _UNTIMED_FACTS})
        for site in model.sites
    ]
    return Model(model.shapes, plain)


def groups_for(model: Model, machine: Machine) -> list[list[Case]]:
    groups = defaultdict(list)
    for case in model_cases(as_timed(model), machine, _TIMED_ROWS):
        op, call = case.op, case.call()
        if op.examples.timed and (op.name in GEMM_OPS or case.rows in _FEWER_ROWS):
            groups[op.name, call.timing_key].append(case)
    return list(groups.values())


def candidates_for(case: Case, machine: Machine, passed: list[str], with_configs: bool = True) -> Iterator[str]:
    op = case.op
    routes = [route for route in eligible(case, machine) if library_of(route) in passed]
    peers = backend_kernels(op.name)
    for name in routes:
        route = op.routes.get(name)
        needless = route and (route.copies or (route.splits and route.library in routes))
        # Where SGLang has code of its own, the torch reference is no candidate.
        if not needless and not (name == "torch" and "stock" in op.routes):
            yield name
            yield from changes_of(case, name, machine) if with_configs else ()
    yield from (name for name in peers if name != "aiter")


def _changed_config(case: Case, candidate: str) -> Any:
    """None for a candidate that is a route as it stands, or whose change this call's config does not have."""
    return changes_of(case, route_of(candidate), Machine.detect()).get(candidate)


def repeats_exactly(run: Callable[[], Tensor]) -> bool:
    """Our GEMMs add in a fixed order, so any difference is a race in the compiled code."""
    first = run()
    return not torch.stack([(run() != first).any() for _ in range(_REPEATS)]).any()


def time_candidate(case: Case, candidate: str, copies: list[Arguments], expected: list) -> Timing | None:
    """None for one that does not build or is not right here, such as a config that outgrows the LDS."""
    with case.op.trying(_changed_config(case, candidate)):
        try:
            runs = [prepare(case, route_of(candidate), arguments) for arguments in copies]
            if case.op.examples.mutates:
                # An earlier candidate has changed the inputs.
                expected = expected_of(case.op, copies[0])
            wrong = mismatch(case.op, outputs_of(case.op, runs[0](), copies[0]), expected)
            is_unsteady = is_ours(candidate) and case.op.name in GEMM_OPS and not repeats_exactly(runs[0])
        except Exception:
            return None
        return None if wrong or is_unsteady else time_replays(runs)


def _rank_all(cases: list[Case], machine: Machine, findings: Findings) -> Ranking:
    op, call = cases[0].op, cases[0].call()
    passed = findings.passed.get(op.name, [])
    candidates = list(dict.fromkeys(name for case in cases for name in candidates_for(case, machine, passed)))
    default = op.choose(call, machine).route
    if backend_kernels(op.name):
        default = next(route for route in ("aiter", "triton", "stock") if route in candidates)
    return rank(cases, candidates, default)


def compile_candidates(case: Case, candidates: list[str], arguments: Arguments) -> None:
    """Call it within `compiling_only`. One that does not build is found when it is run."""
    for candidate in filter(is_ours, candidates):
        with case.op.trying(_changed_config(case, candidate)), suppress(Exception):
            prepare(case, route_of(candidate), arguments)()


def rank(cases: list[Case], candidates: list[str], default: str) -> Ranking:
    op, call = cases[0].op, cases[0].call()
    measured = defaultdict(list)
    for case in cases:
        copies = rotating_arguments(case)
        with compiling_only():
            compile_candidates(case, candidates, copies[0])
        expected = expected_of(case.op, copies[0])
        results = {candidate: time_candidate(case, candidate, copies, expected) for candidate in candidates}
        # SGLang picks between its two decode kernels by itself; it is credited with the better one.
        results["stock"] = min(filter(None, (results.get("stock"), results.pop("stock_lean", None))), default=None)
        for candidate, timing in results.items():
            if timing:
                measured[candidate].append(timing)
    complete = {name: timings for name, timings in measured.items() if len(timings) == len(cases)}
    configs = {name: [config for case in cases if (config := _changed_config(case, name))] for name in complete}
    return Ranking(op.name, call.timing_key, default, complete, configs)


def tune(
    groups: list[list[Case]], machine: Machine, findings: Findings, on_progress: Callable[[int], None]
) -> list[Ranking]:
    """Replaces the timings in `findings`."""
    adopt(Findings(findings.passed, findings.disabled))
    rankings = []
    for cases in groups:
        rankings.append(_rank_all(cases, machine, findings))
        on_progress(len(rankings))
    record_winners(rankings, findings)
    adopt(findings)
    return rankings


def record_winner(findings: Findings, op: str, key: str, route: str | None, configs: list[dict[str, Any]]) -> None:
    if route:
        findings.fastest.setdefault(op, {})[key] = route
    if configs:
        findings.configs.setdefault(op, {})[key] = configs


def record_winners(rankings: list[Ranking], findings: Findings) -> None:
    findings.fastest, findings.configs = {}, {}
    for ranking in rankings:
        record_winner(findings, ranking.op, ranking.key, ranking.winning_route, ranking.winning_configs)

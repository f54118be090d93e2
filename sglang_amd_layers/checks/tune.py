"""Times the routes that passed, and keeps a change from the default only where it beats the noise."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..hardware.machine import Machine
from ..models.model import Model
from ..routing.examples import PREFILL_TOKENS, Arguments
from ..routing.op import Findings, adopt, library_of
from ..settings import settings
from .candidates import backend_kernels, eligible, prepare
from .cases import Case, model_cases
from .compare import expected_of, mismatch, outputs_of
from .plan import Plan
from .tasks import NOT_JUDGED, RANKING, Outcome, Task
from .timing import Timing, rotating_arguments, time_replays

# On AMD one row has a GEMM kernel of its own, but shares its timing key with four.
_TIMED_ROWS = (1, 4, 16, 32, 128, PREFILL_TOKENS)
# The other backends' kernels are set up without these options, so all are timed without them.
_UNTIMED_FACTS = ("window", "logit_cap", "sinks")
# Two runs of one kernel differ by about this much even when each one's replays agree.
_NOISE_FLOOR = 0.02
_TIMED_AT_FIRST_START = ("linear", "fp8_linear", "int_linear")


@dataclass(frozen=True)
class Ranking:
    """The calls that share a timing key. A candidate is a route, or "triton, <a change of its config>"."""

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
        if op.examples.timed:
            groups[op.name, call.timing_key].append(case)
    return list(groups.values())


def candidates_for(case: Case, machine: Machine, passed: list[str], with_configs: bool = True) -> Iterator[str]:
    op, call = case.op, case.call()
    routes = [route for route in eligible(case, machine) if library_of(route) in passed]
    peers = backend_kernels(op.name)
    for name in routes:
        route = op.routes.get(name)
        needless = route and (route.copies or (route.splits and route.library in routes))
        # Where SGLang has a kernel of its own, the torch reference is no candidate.
        if not needless and not (name == "torch" and peers):
            yield name
    if with_configs and "triton" in routes:
        yield from (f"triton, {name}" for name in op.choose(call, machine, "triton").config.candidates())
    yield from (name for name in peers if name != "aiter")


def _changed_config(case: Case, candidate: str) -> Any:
    """None for a candidate that is a route as it stands, or whose change this call's config does not have."""
    route, _, change = candidate.partition(", ")
    return case.op.choose(case.call(), Machine.detect(), route).config.candidates().get(change) if change else None


def time_candidate(case: Case, candidate: str, copies: list[Arguments], expected: list) -> Timing | None:
    """None for one that does not build or is not right here, such as a config that outgrows the LDS."""
    with case.op.trying(_changed_config(case, candidate)):
        try:
            runs = [prepare(case, candidate.partition(", ")[0], arguments) for arguments in copies]
            wrong = mismatch(case.op, outputs_of(case.op, runs[0](), copies[0]), expected)
        except Exception:
            return None
        return None if wrong else time_replays(runs)


def _rank_all(cases: list[Case], machine: Machine, findings: Findings) -> Ranking:
    op, call = cases[0].op, cases[0].call()
    passed = findings.passed.get(op.name, [])
    candidates = list(dict.fromkeys(name for case in cases for name in candidates_for(case, machine, passed)))
    default = op.choose(call, machine).route
    if backend_kernels(op.name):
        default = next(route for route in ("aiter", "triton", "stock") if route in candidates)
    return rank(cases, candidates, default)


def rank(cases: list[Case], candidates: list[str], default: str) -> Ranking:
    op, call = cases[0].op, cases[0].call()
    measured = defaultdict(list)
    for case in cases:
        copies = rotating_arguments(case)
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


def record_winners(rankings: list[Ranking], findings: Findings) -> None:
    findings.fastest, findings.configs = {}, {}
    for ranking in rankings:
        if ranking.winner != ranking.default:
            findings.fastest.setdefault(ranking.op, {})[ranking.key] = ranking.winner.partition(", ")[0]
            if configs := ranking.configs.get(ranking.winner):
                findings.configs.setdefault(ranking.op, {})[ranking.key] = list(map(asdict, dict.fromkeys(configs)))


def _allowed_routes(case: Case, machine: Machine, findings: Findings) -> list[str]:
    """The default first."""
    op, call = case.op, case.served_call()
    rejected = op.rejections(call, machine, findings)
    return [name for name in dict.fromkeys([*op.order(call, machine), *op.routes]) if name not in rejected]


def due_timings(model: Model, machine: Machine, stored: Plan) -> Iterator[Task]:
    """Those that a server's first start takes: our GEMM kernels against each linear layer's default route."""
    for index, (case, *_) in enumerate(groups_for(model, machine) if machine.hardware.is_gpu else ()):
        op, call = case.op, case.call()
        is_timed = call.timing_key in stored.timed.get(op.name, ())
        if is_timed or op.name not in _TIMED_AT_FIRST_START or op.name in settings().prefer:
            continue
        default, *others = _allowed_routes(case, machine, stored.findings)
        # AITER's first build takes minutes, so it is timed only once its check has built and passed it.
        if library_of(default) != "aiter" or "aiter" in stored.findings.passed.get(op.name, ()):
            ours = (route for route in others if library_of(route) == "triton")
            yield from (Task(index, op.name, call.timing_key, route, kind=RANKING, baseline=default) for route in ours)


def record_timings(outcomes: list[Outcome], stored: Plan) -> None:
    """One that crashed or hung counts as lost, or it would hold up every start."""
    for outcome in outcomes:
        task = outcome.task
        # `tune` may have timed more candidates meanwhile.
        if outcome.status != NOT_JUDGED and task.case not in stored.timed.get(task.op, ()):
            stored.timed.setdefault(task.op, []).append(task.case)
            if outcome.winner == task.route:
                stored.findings.fastest.setdefault(task.op, {})[task.case] = task.route

"""Times the routes that passed, and keeps a change from the default only where it beats the noise."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..hardware.machine import Machine
from ..models.dense import as_model
from ..models.model import Model, ModelShapes
from ..routing.examples import PREFILL_TOKENS, Arguments
from ..routing.op import Findings, adopt, library_of
from .candidates import backend_kernels, eligible, prepare
from .cases import Case, model_cases
from .compare import expected_of, mismatch, outputs_of
from .timing import Timing, rotating_arguments, time_replays

# On AMD one row has a GEMM kernel of its own, but shares its timing key with four.
_TIMED_ROWS = (1, 4, 16, 32, 128, PREFILL_TOKENS)
# The other backends' kernels are set up without these options, so all are timed without them.
_UNTIMED_FACTS = ("window", "logit_cap", "sinks")
# Two runs of one kernel differ by about this much even when each one's replays agree.
_NOISE_FLOOR = 0.02


@dataclass(frozen=True)
class Contest:
    """The calls that share a timing key. A contender is a route, or "triton, <variation>"."""

    op: str
    key: str
    default: str
    timings: dict[str, list[Timing]]

    def microseconds(self, contender: str) -> float:
        return statistics.geometric_mean(timing.microseconds for timing in self.timings[contender])

    def _beats_default(self, contender: str) -> bool:
        pairs = list(zip(self.timings[contender], self.timings[self.default], strict=True))
        noise = max(_NOISE_FLOOR, *(ours.noise + default.noise for ours, default in pairs))
        never_slower = all(ours.microseconds <= default.microseconds * (1 + _NOISE_FLOOR) for ours, default in pairs)
        return never_slower and self.microseconds(contender) < self.microseconds(self.default) * (1 - noise)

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


def groups_for(shapes: Model | ModelShapes, machine: Machine) -> list[list[Case]]:
    groups = defaultdict(list)
    for case in model_cases(as_timed(as_model(shapes, machine)), machine, _TIMED_ROWS):
        op, call = case.call()
        if op.examples.timed:
            groups[op.name, call.timing_key].append(case)
    return list(groups.values())


def contenders_for(case: Case, machine: Machine, passed: list[str], variations: bool = True) -> Iterator[str]:
    op, call = case.call()
    routes = [route for route in eligible(case, machine) if library_of(route) in passed]
    peers = backend_kernels(op.name)
    for name in routes:
        route = op.routes.get(name)
        needless = route and (route.copies or (route.splits and route.library in routes))
        # Where SGLang has a kernel of its own, torch's twin is an oracle and no contender.
        if not needless and not (name == "torch" and peers):
            yield name
    if variations and "triton" in routes:
        yield from (f"triton, {name}" for name in op.choose(call, machine, "triton").tiles.variations())
    yield from (name for name in peers if name != "aiter")


def time_contender(case: Case, contender: str, copies: list[Arguments], expected: list) -> Timing | None:
    """None for a contender that does not build or is not right here, such as a config that outgrows the LDS."""
    route, _, variation = contender.partition(", ")
    op, call = case.call()
    adopt(Findings(variations={op.name: {call.timing_key: variation}}))
    try:
        runs = [prepare(case, route, arguments) for arguments in copies]
        wrong = mismatch(case.function, outputs_of(case.function, runs[0](), copies[0]), expected)
    except Exception:
        return None
    return None if wrong else time_replays(runs)


def _hold_contest(cases: list[Case], machine: Machine, findings: Findings) -> Contest:
    op, call = cases[0].call()
    adopt(Findings(findings.passed, findings.barred))
    passed = findings.passed.get(op.name, [])
    contenders = list(dict.fromkeys(name for case in cases for name in contenders_for(case, machine, passed)))
    default = op.choose(call, machine).route
    if backend_kernels(op.name):
        default = next(route for route in ("aiter", "triton", "stock") if route in contenders)
    return race(cases, contenders, default)


def race(cases: list[Case], contenders: list[str], default: str) -> Contest:
    """Changes the findings that this process follows."""
    op, call = cases[0].call()
    measured = defaultdict(list)
    for case in cases:
        copies = rotating_arguments(case)
        expected = expected_of(case.function, copies[0])
        results = {contender: time_contender(case, contender, copies, expected) for contender in contenders}
        # SGLang picks between its two decode kernels by itself; it is credited with the better one.
        results["stock"] = min(filter(None, (results.get("stock"), results.pop("stock_lean", None))), default=None)
        for contender, timing in results.items():
            if timing:
                measured[contender].append(timing)
    return Contest(
        op.name, call.timing_key, default, {name: got for name, got in measured.items() if len(got) == len(cases)}
    )


def tune(
    groups: list[list[Case]], machine: Machine, findings: Findings, on_progress: Callable[[int], None]
) -> list[Contest]:
    """Replaces the timings in `findings`."""
    contests = []
    for cases in groups:
        contests.append(_hold_contest(cases, machine, findings))
        on_progress(len(contests))
    record_winners(contests, findings)
    adopt(findings)
    return contests


def record_winners(contests: list[Contest], findings: Findings) -> None:
    findings.fastest, findings.variations = {}, {}
    for contest in contests:
        if contest.winner != contest.default:
            route, _, variation = contest.winner.partition(", ")
            findings.fastest.setdefault(contest.op, {})[contest.key] = route
            if variation:
                findings.variations.setdefault(contest.op, {})[contest.key] = variation

"""The timings that a server's first start takes: our GEMM kernels against each linear layer's default route."""

from collections.abc import Iterator

from ..hardware.machine import Machine
from ..models.model import Model
from ..routing.op import Findings, library_of
from ..settings import settings
from .cases import Case
from .plan import Plan
from .tasks import NOT_JUDGED, RANKING, Outcome, Task
from .tune import groups_for

_OPS = ("linear", "fp8_linear", "int_linear")


def _allowed_routes(case: Case, machine: Machine, findings: Findings) -> list[str]:
    """The default first."""
    op, call = case.op, case.served_call()
    rejected = op.rejections(call, machine, findings)
    return [name for name in dict.fromkeys([*op.order(call, machine), *op.routes]) if name not in rejected]


def due_timings(model: Model, machine: Machine, stored: Plan) -> Iterator[Task]:
    for index, (case, *_) in enumerate(groups_for(model, machine) if machine.hardware.is_gpu else ()):
        op, call = case.op, case.call()
        if op.name not in _OPS or op.name in settings().prefer or call.timing_key in stored.timed.get(op.name, ()):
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

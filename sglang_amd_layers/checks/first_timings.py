"""The short form of `tune`, which a model's first start runs: a few candidates for each of its weights' shapes."""

from collections.abc import Iterator
from itertools import islice

from ..hardware.machine import Machine
from ..models.model import Model
from ..routing.examples import tensors_in
from ..routing.op import Findings, is_ours, library_of
from ..settings import settings
from .cases import Case
from .plan import Plan
from .runner import OUT_OF_TIME
from .tasks import NOT_JUDGED, RANKING, Outcome, Task
from .tune import GEMM_OPS, changes_of, groups_for, record_winner

# In the order in which they are timed, in case time runs out: one request, a few, a batch, the rest, and prompts.
_ROWS = (1, 3, 30, 7, 2, 13, 250, 120, 60)
# For prompts only routes are compared, which takes no compiling.
_CHANGES_TRIED, _MOST_TUNED_ROWS = 3, 32


def _bytes_in_a_step(case: Case) -> int:
    layers = case.site.count if case.site else 1
    return layers * sum(tensor.nbytes for tensor in tensors_in(case.arguments("meta")).values())


def first_groups(model: Model, machine: Machine) -> list[list[Case]]:
    """The calls of each timing key. Among those of as many rows, the heaviest come first."""
    groups = ([case for case in cases if case.rows in _ROWS] for cases in groups_for(model, machine))
    timed = [cases for cases in groups if cases and cases[0].op.name in GEMM_OPS]
    return sorted(timed, key=lambda cases: (_ROWS.index(cases[0].rows), -_bytes_in_a_step(cases[0])))


def _allowed_routes(case: Case, machine: Machine, findings: Findings) -> list[str]:
    """The default first."""
    op, call = case.op, case.served_call()
    rejected = op.rejections(call, machine, findings)
    return [name for name in dict.fromkeys([*op.order(call, machine), *op.routes]) if name not in rejected]


def rivals_of(case: Case, routes: list[str], machine: Machine) -> list[str]:
    """Our other routes, and a few changes to the launch config of the first of ours."""
    ours = [route for route in routes if is_ours(route)]
    is_tuned = ours and (case.rows or 0) <= _MOST_TUNED_ROWS
    changes = islice(changes_of(case, ours[0], machine), _CHANGES_TRIED) if is_tuned else ()
    return [*(route for route in ours if route != routes[0]), *changes]


def due_timings(model: Model, machine: Machine, stored: Plan) -> Iterator[Task]:
    for index, (case, *_) in enumerate(first_groups(model, machine) if machine.hardware.is_gpu else ()):
        op, key = case.op.name, case.call().timing_key
        if key in stored.timed.get(op, ()) or op in settings().prefer:
            continue
        routes = _allowed_routes(case, machine, stored.findings)
        # AITER's first build takes minutes, so it is timed only once its check has built and passed it.
        is_unbuilt = library_of(routes[0]) == "aiter" and "aiter" not in stored.findings.passed.get(op, ())
        if not is_unbuilt and (rivals := rivals_of(case, routes, machine)):
            yield Task(index, op, key, routes[0], kind=RANKING, rivals=tuple(rivals))


def record_timings(outcomes: list[Outcome], stored: Plan) -> None:
    """One that crashed, hung or was left for lack of time keeps its default, or it would hold up every start."""
    for outcome in outcomes:
        task = outcome.task
        is_settled = outcome.status != NOT_JUDGED or outcome.detail == OUT_OF_TIME
        # `tune` may have timed more candidates meanwhile.
        if is_settled and task.case not in stored.timed.get(task.op, ()):
            stored.timed.setdefault(task.op, []).append(task.case)
            record_winner(stored.findings, task.op, task.case, outcome.winner, outcome.configs)

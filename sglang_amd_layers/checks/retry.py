"""Enables a route again, which takes a pass of the very calls that failed, whichever model is being checked."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from ..hardware.machine import Machine
from ..models.dense import dense_model
from ..models.model import Model
from . import plan
from .cases import sites_of_op
from .runner import Timeouts, each_outcome, tasks_for
from .tasks import PASSED, Task
from .upgrade import upgraded


def disabled_in(stored: plan.Plan) -> list[tuple[str, str, str]]:
    """(op, library, why)"""
    return [
        (op, library, why) for op, disabled in stored.findings.disabled.items() for library, why in disabled.items()
    ]


def _failures(stored: plan.Plan, subject: tuple[str, str]) -> list[plan.Failure]:
    return [failure for failure in stored.failures if (failure.op, failure.library) == subject]


def _failed_models(stored: plan.Plan, subject: tuple[str, str], machine: Machine, at_hand: Model) -> list[Model]:
    if failures := _failures(stored, subject):
        return [Model(stored.shapes, list(map(upgraded, failure.sites)), failure.huge_pool) for failure in failures]
    # The first plans kept only the model's shapes, and the name of the case at the end of the reason.
    op, library = subject
    model = (
        at_hand if plan.Plan.blank(machine, at_hand.shapes).path == stored.path else dense_model(stored.shapes, machine)
    )
    model = replace(model, sites=sites_of_op(model, op))
    cases = tuple(f", on {task.case}" for task in tasks_for(model, machine))
    why = stored.findings.disabled[op][library]
    return [model] if why.endswith(cases) or model.shapes is at_hand.shapes else []


def _checks_again(
    stored: plan.Plan, subject: tuple[str, str], machine: Machine, at_hand: Model
) -> list[tuple[Model, list[Task]]]:
    try:
        models = _failed_models(stored, subject, machine, at_hand)
        return [(model, [task for task in tasks_for(model, machine) if task.subject == subject]) for model in models]
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError):
        return []  # The file holds calls that this release cannot make.


def retry(
    machine: Machine, at_hand: Model, unsound: Collection[tuple[str, str]], timeouts: Timeouts,
    on_loss: Callable[[str], None],
) -> None:  # fmt: skip
    """Checks each disabled route of this GPU again, but for the (op, library) pairs that have just not passed."""
    deadline = time.monotonic() + timeouts.total

    def passes(model: Model, tasks: list[Task]) -> bool:
        outcomes = each_outcome(model, tasks, replace(timeouts, total=deadline - time.monotonic()))
        return {outcome.status for outcome in outcomes} == {PASSED}

    for stored in plan.of_this_gpu(machine):
        for op, library, _ in disabled_in(stored):
            subject = op, library
            checks = [] if subject in unsound else _checks_again(stored, subject, machine, at_hand)
            if checks and all(passes(model, tasks) for model, tasks in checks):
                with plan.editing(machine, Model(stored.shapes), on_loss) as now:
                    now.failures = [failure for failure in now.failures if failure not in _failures(stored, subject)]
                    # Another check may have found a new failure meanwhile.
                    if not _failures(now, subject):
                        now.findings.disabled.get(op, {}).pop(library, None)

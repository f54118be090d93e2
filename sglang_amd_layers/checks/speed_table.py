"""Has a child process take `speeds`' timings, and makes a row of them for each call."""

import json
from collections.abc import Callable
from typing import Any

from ..hardware.machine import Machine
from ..models.model import Model
from .runner import Patience, Task, run_checks
from .speeds import speed_cases
from .tune import contenders_for
from .worker import PASSED


def timing_tasks(model: Model, machine: Machine, passed: set[tuple[str, str]]) -> list[Task]:
    """`passed` holds the (op, library) pairs that have passed their checks."""
    tasks = []
    for index, case in enumerate(speed_cases(model, machine)):
        op = case.call()[0].name
        libraries = [library for checked, library in passed if checked == op]
        contenders = dict.fromkeys(contenders_for(case, machine, libraries, variations=False))
        tasks += [Task(index, op, case.layer, contender, timed=True) for contender in contenders]
    return tasks


def speed_rows(
    model: Model, machine: Machine, tasks: list[Task], patience: Patience, on_progress: Callable[[int], None]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"layer": case.layer, "op": case.call()[0].name, "rows": case.rows, "facts": case.site and case.site.facts}
        | {"bytes": None, "microseconds": {}, "noise": {}, "not_timed": {}}
        for case in speed_cases(model, machine)
    ]
    for outcome in run_checks(model, tasks, patience, on_progress=on_progress):
        row, contender = rows[outcome.task.index], outcome.task.route
        if outcome.status != PASSED:
            row["not_timed"][contender] = outcome.detail
        elif timing := json.loads(outcome.detail):
            row["bytes"] = timing["bytes"]
            row["microseconds"][contender] = round(timing["microseconds"], 1)
            row["noise"][contender] = round(timing["noise"], 3)
    return rows

"""The child process that runs routes, so that an abort or a hang costs nothing but itself.

It reads a `Job` on standard input, and writes a line when it is ready, and then each task's `Outcome` as JSON.
"""

import os
import sys
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch.overrides import TorchFunctionMode

from ..hardware.machine import Machine, default_device
from ..settings import ENABLE
from ..utils.processes import private_stdout
from .candidates import every_form, least_unit
from .cases import Case, all_cases
from .compare import expected_of, input_checksums, mismatch, outputs_of
from .compiling import compiling_only
from .first_timings import first_groups
from .speeds import measure, speed_cases
from .tasks import CHECK, FAILED, NOT_JUDGED, PASSED, RANKING, SPEED, Job, Outcome, Task
from .tune import compile_candidates, rank

_CASES: dict[str, Callable[..., list[Any]]] = {CHECK: all_cases, RANKING: first_groups, SPEED: speed_cases}


class _PoisonedMemory(TorchFunctionMode):
    """Fills new tensors with NaN, so that a result or a scratch value that was never written cannot pass by luck."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and result.is_floating_point():
            # Wider than a byte, since the formats of 8 and 4 bits cannot all be filled.
            return result.fill_(torch.nan) if result.itemsize > 1 else result
        return result


def _problem(case: Case, route: str) -> str | None:
    # Each route has inputs of its own, or it could find the last one's right answer in memory that a library reuses.
    torch.manual_seed(zlib.crc32(route.encode()))
    arguments = case.arguments(default_device())
    expected, before = expected_of(case.op, arguments), input_checksums(case.op, arguments)
    for run in every_form(case, route, arguments):
        with _PoisonedMemory():
            result = run()
        outputs = outputs_of(case.op, result, arguments)
        if problem := mismatch(case.op, outputs, expected, least_unit(case, route, arguments)):
            return problem
    changed = [name for name, checksum in input_checksums(case.op, arguments).items() if checksum != before[name]]
    return f"it changed its input {' and '.join(changed)}" if changed else None


def _outcome(task: Task, case: Any) -> Outcome:
    if task.kind == CHECK:
        problem = _problem(case, task.route)
        return Outcome(task, FAILED, problem) if problem else Outcome(task, PASSED)
    if task.kind == RANKING:
        ranking = rank(case, [task.route, *task.rivals], task.route)
        return Outcome(task, PASSED, winner=ranking.winning_route, configs=ranking.winning_configs)
    return Outcome(task, PASSED, speed=measure(case, task.route))


def judge(task: Task, case: Case | list[Case]) -> Outcome:
    """A ranking is of all the cases that share a timing key."""
    try:
        return _outcome(task, case)
    except torch.OutOfMemoryError:
        return Outcome(task, NOT_JUDGED, "not enough free GPU memory")
    except Exception as error:
        return Outcome(task, FAILED, f"{type(error).__name__}: {' '.join(str(error).split())}"[:300])


def _compile_ahead(tasks: list[Task], cases: dict[str, list[Any]]) -> None:
    with compiling_only():
        for task in tasks:
            case = cases[task.kind][task.index]
            if task.kind == RANKING:
                compile_candidates(case[0], [task.route, *task.rivals], case[0].arguments("meta"))
            else:
                compile_candidates(case, [task.route], case.arguments("meta"))


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    replies = private_stdout()
    # A route that runs through SGLang must find it set up as in a server.
    os.environ[ENABLE] = "1"
    if torch.cuda.is_available():
        torch.cuda.set_device(job.gpu)
    cases = {kind: _CASES[kind](job.model, Machine.detect()) for kind in {task.kind for task in job.tasks}}
    if job.only_compiles:
        return _compile_ahead(job.tasks, cases)
    print("ready", file=replies)
    for task in job.tasks:
        print(msgspec.json.encode(judge(task, cases[task.kind][task.index])).decode(), file=replies)


if __name__ == "__main__":
    main()

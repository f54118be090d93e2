"""The child process that runs routes, so that an abort or a hang costs nothing but itself.

It reads a `Job` on standard input, and writes one JSON line when it is ready and one for each task.
"""

import json
import os
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch.overrides import TorchFunctionMode

from ..hardware.machine import Machine, default_device
from ..models.model import Model
from ..settings import ENABLE
from ..utils.processes import private_stdout
from .candidates import every_form, least_unit
from .cases import Case, all_cases
from .compare import expected_of, input_checksums, mismatch, outputs_of
from .speeds import measure, speed_cases
from .tune import groups_for, race

PASSED, FAILED, NOT_JUDGED = "passed", "failed", "not judged"


@dataclass(frozen=True)
class Job:
    shapes: Model
    gpu: int
    tasks: list[tuple[int, str]]
    """(index into `all_cases`, route)"""
    races: list[tuple[int, str, str]] = field(default_factory=list)
    """(index into `groups_for`, route, its rival). They are run after the tasks."""
    timings: list[tuple[int, str]] = field(default_factory=list)
    """(index into `speed_cases`, contender). They are run last."""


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
    expected, before = expected_of(case.function, arguments), input_checksums(case.function, arguments)
    for run in every_form(case, route, arguments):
        with _PoisonedMemory():
            result = run()
        outputs = outputs_of(case.function, result, arguments)
        if problem := mismatch(case.function, outputs, expected, least_unit(case, route, arguments)):
            return problem
    changed = [name for name, checksum in input_checksums(case.function, arguments).items() if checksum != before[name]]
    return f"it changed its input {' and '.join(changed)}" if changed else None


def _guarded(work: Callable[[], tuple[str, str]]) -> tuple[str, str]:
    try:
        return work()
    except torch.OutOfMemoryError:
        return NOT_JUDGED, "not enough free GPU memory"
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def judge(case: Case, route: str) -> tuple[str, str]:
    """(status, detail)"""
    return _guarded(lambda: (FAILED, problem) if (problem := _problem(case, route)) else (PASSED, ""))


def _winner(cases: list[Case], route: str, rival: str) -> tuple[str, str]:
    return _guarded(lambda: (PASSED, race(cases, [rival, route], default=rival).winner))


def _timing(case: Case, contender: str) -> tuple[str, str]:
    return _guarded(lambda: (PASSED, json.dumps(measure(case, contender))))


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    replies = private_stdout()
    # A route that runs through SGLang must find it set up as in a server.
    os.environ[ENABLE] = "1"
    if torch.cuda.is_available():
        torch.cuda.set_device(job.gpu)
    cases = all_cases(job.shapes, Machine.detect())
    print(json.dumps("ready"), file=replies)
    for index, route in job.tasks:
        print(json.dumps(judge(cases[index], route)), file=replies)
    groups = groups_for(job.shapes, Machine.detect()) if job.races else []
    for index, route, rival in job.races:
        print(json.dumps(_winner(groups[index], route, rival)), file=replies)
    timed = speed_cases(job.shapes, Machine.detect()) if job.timings else []
    for index, contender in job.timings:
        print(json.dumps(_timing(timed[index], contender)), file=replies)


if __name__ == "__main__":
    main()

"""The child process that runs routes, so that an abort or a hang costs nothing but itself.

It reads a `Job` on standard input, and writes one JSON line when it is ready and one for each task.
"""

import json
import sys
from dataclasses import dataclass

import msgspec
import torch

from ..machine import Machine, default_device
from ..processes import private_stdout
from .cases import Case, all_cases
from .compare import expected_of, mismatch, outputs_of
from .contenders import prepare
from .model import Model

PASSED, FAILED, NOT_JUDGED = "passed", "failed", "not judged"


@dataclass(frozen=True)
class Job:
    shapes: Model
    gpu: int
    tasks: list[tuple[int, str]]
    """(index into `all_cases`, route)"""


def _judge(case: Case, route: str) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        arguments = case.arguments(default_device())
        expected = expected_of(case.function, arguments)
        result = prepare(case, route, arguments)()
        problem = mismatch(case.function, outputs_of(case.function, result, arguments), expected)
    except torch.OutOfMemoryError:
        return NOT_JUDGED, "not enough free GPU memory"
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    return (FAILED, problem) if problem else (PASSED, "")


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    replies = private_stdout()
    if torch.cuda.is_available():
        torch.cuda.set_device(job.gpu)
    cases = all_cases(job.shapes, Machine.detect())
    print(json.dumps("ready"), file=replies)
    for index, route in job.tasks:
        print(json.dumps(_judge(cases[index], route)), file=replies)


if __name__ == "__main__":
    main()

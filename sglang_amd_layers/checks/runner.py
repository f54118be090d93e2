"""Runs checks in child processes and turns what happens to them into findings."""

import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO

import msgspec
import psutil
import torch

from ..errors import UserError
from ..hardware.machine import Machine
from ..models.model import Model
from ..routing.op import Findings
from ..utils.processes import supervised
from .candidates import eligible
from .cases import all_cases
from .tasks import FAILED, KINDS, NOT_JUDGED, PASSED, RANKING, Job, Outcome, Task

STILL_COMPILING = "still compiling"
OUT_OF_TIME = "out of time"
_COMPILERS = ("hipcc", "nvcc", "ninja", "clang", "amdclang", "cc1plus", "ptxas", "ld.lld", "make")


@dataclass(frozen=True)
class Timeouts:
    """Seconds for one task, for one during which a compiler runs, and for all of them."""

    task: float = 120
    build: float = 1200
    total: float = math.inf


def tasks_for(model: Model, machine: Machine) -> list[Task]:
    tasks = []
    for index, case in enumerate(all_cases(model, machine)):
        op, routes, digest = case.op, eligible(case, machine), case.site.digest if case.site else None
        for name in routes:
            route = op.routes.get(name)
            # A route that copies or splits adds nothing to check where its plain form runs too.
            if not (route and (route.copies or route.splits) and route.library in routes):
                label = f"{case.layer} ({case.phase})"
                tasks.append(Task(index, op.name, label, name, digest, case.tensors.huge_pool))
    return tasks


class _Child:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes], timeouts: Timeouts, deadline: float) -> None:
        self.process, self.log, self.timeouts, self.deadline = process, log, timeouts, deadline

    def _is_building(self) -> bool:
        with suppress(psutil.Error):
            commands = (child.cmdline()[:2] for child in psutil.Process(self.process.pid).children(recursive=True))
            return any(word.rpartition("/")[2].startswith(_COMPILERS) for command in commands for word in command)
        return False

    def reply(self, seconds: float) -> bytes | tuple[str, str]:
        """The child's next line, or the (status, detail) that its silence or death amounts to."""
        assert self.process.stdout
        started = quiet_since = time.monotonic()
        while not select.select([self.process.stdout], [], [], 0.5)[0]:
            now = time.monotonic()
            if now > self.deadline:
                return NOT_JUDGED, OUT_OF_TIME
            if self._is_building():
                quiet_since = now
                if now - started > self.timeouts.build:
                    return NOT_JUDGED, f"{STILL_COMPILING} after {self.timeouts.build:.0f} s"
            elif now - quiet_since > seconds:
                return FAILED, f"hung for {seconds:.0f} s"
        if line := self.process.stdout.readline():
            return line
        code = self.process.wait()
        self.log.seek(0)
        last_words = b"".join(self.log.read().strip().splitlines()[-1:]).decode(errors="replace")[:200]
        if code == -signal.SIGKILL:
            return NOT_JUDGED, "the worker was killed from outside, as when the host runs out of memory"
        return (
            FAILED,
            f"aborted ({signal.Signals(-code).name if code < 0 else f'exit code {code}'}) {last_words}".strip(),
        )

    def outcome(self, task: Task) -> Outcome:
        reply = self.reply(self.timeouts.task)
        return Outcome(task, *reply) if isinstance(reply, tuple) else msgspec.json.decode(reply, type=Outcome)


@contextmanager
def _child(job: Job, timeouts: Timeouts, deadline: float) -> Iterator[_Child]:
    command = [sys.executable, "-m", f"{__package__}.worker"]
    with (
        tempfile.TemporaryFile() as log,
        supervised(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0) as process,
    ):
        assert process.stdin
        # If it has died already, its first reply says how.
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.json.encode(job))
        yield _Child(process, log, timeouts, deadline)


def compiling_ahead(model: Model, tasks: list[Task], gpu: int) -> AbstractContextManager[object]:
    """Compiling takes most of a check's time, and one core. A helper that uses the others can die at no cost."""
    if not (tasks and torch.cuda.is_available() and (os.cpu_count() or 1) > 2):
        return nullcontext()
    return _child(Job(model, gpu, tasks, only_compiles=True), Timeouts(), math.inf)


def each_outcome(model: Model, tasks: list[Task], timeouts: Timeouts, gpu: int = 0) -> Generator[Outcome, None, None]:
    """One for every task, as soon as it is known."""
    deadline, why_left = time.monotonic() + timeouts.total, OUT_OF_TIME
    waiting = sorted(tasks, key=lambda task: KINDS.index(task.kind))
    while waiting and time.monotonic() < deadline:
        with _child(Job(model, gpu, waiting), timeouts, deadline) as child:
            if isinstance(greeting := child.reply(max(timeouts.task, Timeouts.task)), tuple):
                if greeting[0] == FAILED:
                    raise UserError(f"The process that checks routes did not start: {greeting[1]}")
                why_left = greeting[1]
                break
            # After anything but a pass the GPU's state is unknown, so the rest get a new child.
            while waiting and time.monotonic() < deadline:
                yield (done := child.outcome(waiting.pop(0)))
                if (done.status == FAILED and done.task.kind != RANKING) or done.detail.startswith(STILL_COMPILING):
                    given_up = [task for task in waiting if task.subject == done.task.subject]
                    yield from (Outcome(task, NOT_JUDGED, done.detail) for task in given_up)
                    waiting = [task for task in waiting if task.subject != done.task.subject]
                if done.status != PASSED:
                    break
    yield from (Outcome(task, NOT_JUDGED, why_left) for task in waiting)


def verdicts(outcomes: list[Outcome]) -> dict[tuple[str, str], Outcome]:
    """For each (op, library), the outcome that decides it: a failure, else one not judged, else a pass."""
    severity = (FAILED, NOT_JUDGED, PASSED)
    deciding: dict[tuple[str, str], Outcome] = {}
    for outcome in sorted(outcomes, key=lambda outcome: severity.index(outcome.status)):
        deciding.setdefault(outcome.task.subject, outcome)
    return deciding


def record(outcomes: list[Outcome], findings: Findings) -> None:
    """A pass enables no route again, since it may be of an easier call. `retry` does that."""
    for (op, library), outcome in sorted(verdicts(outcomes).items()):
        if outcome.status == NOT_JUDGED:
            continue
        passed, disabled = findings.passed.setdefault(op, []), findings.disabled.setdefault(op, {})
        passed[:] = sorted({*passed, library} if outcome.status == PASSED else {*passed} - {library})
        # Torch is the last resort. Disabling it would leave nothing, so `doctor` reports it as an error instead.
        if outcome.status == FAILED and library != "torch":
            disabled[library] = f"{outcome.detail}, on {outcome.task.case}"

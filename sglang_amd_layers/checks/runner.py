"""Runs checks in child processes and turns what happens to them into findings."""

import json
import math
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import psutil

from ..errors import UserError
from ..hardware.machine import Machine
from ..models.dense import as_model
from ..models.model import Model, ModelShapes
from ..routing.op import Findings, library_of
from ..utils.processes import tethered
from .candidates import eligible
from .cases import all_cases
from .worker import FAILED, NOT_JUDGED, PASSED, Job

STILL_COMPILING = "still compiling"
OUT_OF_TIME = "out of time"
_COMPILERS = ("hipcc", "nvcc", "ninja", "clang", "amdclang", "cc1plus", "ptxas", "ld.lld", "make")


@dataclass(frozen=True)
class Task:
    index: int
    op: str
    case: str
    route: str
    site: str | None = None
    """The digest of the site that the case is from."""
    rival: str | None = None
    """Makes it a race and no check: the route is timed against this one. If it passes, its detail is the winner."""
    timed: bool = False
    """Makes it a timing and no check. If it passes, its detail is what `speeds.measure` gave, as JSON."""
    huge_pool: bool = False

    @property
    def subject(self) -> tuple[str, str]:
        """What a failure bars: all of the op's routes through this library."""
        return self.op, library_of(self.route)

    @property
    def mark(self) -> str | None:
        """How a plan notes that the library passed at this site."""
        library = "" if self.subject[1] == "triton" else f" on {self.subject[1]}"
        return self.site and self.site + library + " in a huge pool" * self.huge_pool


@dataclass(frozen=True)
class Outcome:
    task: Task
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Patience:
    """Seconds for one task, for one during which a compiler runs, and for all of them."""

    task: float = 120
    build: float = 1200
    total: float = math.inf


def tasks_for(shapes: Model | ModelShapes, machine: Machine) -> list[Task]:
    tasks = []
    for index, case in enumerate(all_cases(shapes, machine)):
        (op, _), routes, digest = case.call(), eligible(case, machine), case.site.digest if case.site else None
        for name in routes:
            route = op.routes.get(name)
            # A route that copies or splits adds nothing to check where its plain form runs too.
            if not (route and (route.copies or route.splits) and route.library in routes):
                label = f"{case.layer} ({case.phase})"
                tasks.append(Task(index, op.name, label, name, digest, huge_pool=case.tensors.huge_pool))
    return tasks


class _Child:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes], patience: Patience, deadline: float) -> None:
        self.process, self.log, self.patience, self.deadline = process, log, patience, deadline

    def _is_building(self) -> bool:
        with suppress(psutil.Error):
            commands = (child.cmdline()[:2] for child in psutil.Process(self.process.pid).children(recursive=True))
            return any(word.rpartition("/")[2].startswith(_COMPILERS) for command in commands for word in command)
        return False

    def reply(self, seconds: float) -> Any:
        """The child's next line, or the (status, detail) that its silence or death amounts to."""
        assert self.process.stdout
        started = quiet_since = time.monotonic()
        while not select.select([self.process.stdout], [], [], 0.5)[0]:
            now = time.monotonic()
            if now > self.deadline:
                return NOT_JUDGED, OUT_OF_TIME
            if self._is_building():
                quiet_since = now
                if now - started > self.patience.build:
                    return NOT_JUDGED, f"{STILL_COMPILING} after {self.patience.build:.0f} s"
            elif now - quiet_since > seconds:
                return FAILED, f"hung for {seconds:.0f} s"
        if line := self.process.stdout.readline():
            return json.loads(line)
        code = self.process.wait()
        self.log.seek(0)
        last_words = b"".join(self.log.read().strip().splitlines()[-1:]).decode(errors="replace")[:200]
        if code == -signal.SIGKILL:
            return NOT_JUDGED, "the worker was killed from outside, as when the host runs out of memory"
        return (
            FAILED,
            f"aborted ({signal.Signals(-code).name if code < 0 else f'exit code {code}'}) {last_words}".strip(),
        )


@contextmanager
def _child(job: Job, patience: Patience, deadline: float) -> Iterator[_Child]:
    command = [sys.executable, "-m", f"{__package__}.worker"]
    with (
        tempfile.TemporaryFile() as log,
        tethered(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0) as process,
    ):
        assert process.stdin
        # If it has died already, its first reply says how.
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.json.encode(job))
        yield _Child(process, log, patience, deadline)


def each_outcome(
    shapes: Model | ModelShapes, tasks: list[Task], patience: Patience, gpu: int = 0
) -> Generator[Outcome, None, None]:
    """One for every task, as soon as it is known."""
    deadline, why_left = time.monotonic() + patience.total, OUT_OF_TIME
    model, waiting = as_model(shapes, Machine.detect()), sorted(tasks, key=lambda task: (task.timed, bool(task.rival)))
    while waiting and time.monotonic() < deadline:
        checks = [(task.index, task.route) for task in waiting if not (task.rival or task.timed)]
        races = [(task.index, task.route, task.rival) for task in waiting if task.rival]
        timings = [(task.index, task.route) for task in waiting if task.timed]
        with _child(Job(model, gpu, checks, races, timings), patience, deadline) as child:
            if (greeting := child.reply(max(patience.task, Patience.task))) != "ready":
                if greeting[0] == FAILED:
                    raise UserError(f"The process that checks routes did not start: {greeting[1]}")
                why_left = greeting[1]
                break
            # After anything but a pass the GPU's state is in doubt, so the rest get a new child.
            status = PASSED
            while waiting and status == PASSED and time.monotonic() < deadline:
                status, detail = child.reply(patience.task)
                yield Outcome(done := waiting.pop(0), status, detail)
                if status == FAILED or detail.startswith(STILL_COMPILING):
                    yield from (Outcome(task, NOT_JUDGED, detail) for task in waiting if task.subject == done.subject)
                    waiting = [task for task in waiting if task.subject != done.subject]
    yield from (Outcome(task, NOT_JUDGED, why_left) for task in waiting)


def run_checks(
    shapes: Model | ModelShapes,
    tasks: list[Task],
    patience: Patience,
    gpu: int = 0,
    on_progress: Callable[[int], None] | None = None,
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for outcome in each_outcome(shapes, tasks, patience, gpu):
        outcomes.append(outcome)
        if on_progress:
            on_progress(len(outcomes))
    return outcomes


def verdicts(outcomes: list[Outcome]) -> dict[tuple[str, str], Outcome]:
    """For each (op, library), the outcome that decides it: a failure, else one not judged, else a pass."""
    severity = (FAILED, NOT_JUDGED, PASSED)
    deciding: dict[tuple[str, str], Outcome] = {}
    for outcome in sorted(outcomes, key=lambda outcome: severity.index(outcome.status)):
        deciding.setdefault(outcome.task.subject, outcome)
    return deciding


def record(outcomes: list[Outcome], findings: Findings) -> None:
    """A pass lifts no bar, since it may be of an easier call. `bars.retry` does that."""
    for (op, library), outcome in sorted(verdicts(outcomes).items()):
        if outcome.status == NOT_JUDGED:
            continue
        passed, barred = findings.passed.setdefault(op, []), findings.barred.setdefault(op, {})
        passed[:] = sorted({*passed, library} if outcome.status == PASSED else {*passed} - {library})
        # Torch is the last resort. Barring it would leave nothing, so `doctor` reports it as an error instead.
        if outcome.status == FAILED and library != "torch":
            barred[library] = f"{outcome.detail}, on {outcome.task.case}"

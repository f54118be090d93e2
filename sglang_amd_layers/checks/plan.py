"""The file that keeps a machine's findings for one model. A route that it disables is off for all on that GPU."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from ..agreement.result import Agreement
from ..errors import one_line
from ..hardware.environment import versions
from ..hardware.machine import Machine
from ..models.model import Model, ModelShapes
from ..models.sites import Site
from ..routing.op import Findings
from ..settings import CACHE, settings
from ..utils.files import write_atomically
from .cases import sites_of_op
from .runner import Timeouts, each_outcome, record
from .tasks import FAILED, NOT_JUDGED, PASSED, Outcome, Task
from .upgrade import with_one_row_timings

logger = logging.getLogger(__name__)

FORMAT = 1
# Raised when the checks learn to find more, so that a site which passed weaker ones is checked again.
EDITION = 2
# The lock is held only to read, change and write the file.
LOCK_SECONDS = 5
# A plan with a failure at every site of a large model is about 100 KB.
_MAX_BYTES = 2**24
_HANDED_DOWN = "SGLANG_AMD_LAYERS_FINDINGS"
# The shapes that a plan's file is named after. Adding to them would rename, and so lose, every stored plan.
_NAMING = (
    "hidden", "intermediate", "q_heads", "kv_heads", "head", "vocab", "dtype", "kv_dtype", "activation", "qk_norm",
    "gemma_norms", "window", "logit_cap", "sinks", "quantization", "fp8_blocks", "moe", "mla",
)  # fmt: skip


@dataclass(frozen=True)
class Failure:
    """What it takes to make a failed call again, with no model at hand."""

    op: str
    library: str
    sites: list[Site]
    huge_pool: bool = False


@dataclass
class Plan:
    format: int
    device: str
    hardware: str
    """What ran the checks and timings."""
    target: str
    shapes: ModelShapes
    versions: dict[str, str]
    findings: Findings = field(default_factory=Findings)
    checked: list[str] = field(default_factory=list)
    """The `Task.mark` of each site and library that passed. Models of the same shapes may differ in their sites."""
    edition: int = 1
    timed: dict[str, list[str]] = field(default_factory=dict)
    """op -> the timing keys that have been timed, whoever won"""
    failures: list[Failure] = field(default_factory=list)
    """Why routes are disabled. The first plans have none."""
    comparisons: dict[str, Agreement] = field(default_factory=dict)
    """With transformers, by a digest of the config and of all that the result depends on."""

    @classmethod
    def blank(cls, machine: Machine, shapes: ModelShapes) -> "Plan":
        # An install from git changes the kernels without changing the package's version.
        sources = sorted((Path(__file__).parents[1] / "kernels").rglob("*.py"))
        kernels = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
        found = {name: version for name, version in versions(machine).items() if name not in ("python", "transformers")}
        return cls(
            FORMAT,
            str(machine.device_name),
            machine.hardware.name,
            machine.target.name,
            shapes,
            found | {"kernels": kernels},
            edition=EDITION,
        )

    @property
    def path(self) -> Path:
        shapes = {name: getattr(self.shapes, name) for name in _NAMING}
        digest = hashlib.sha256(msgspec.json.encode([self.device, self.target, shapes])).hexdigest()[:16]
        return settings().cache / "plans" / f"{self.hardware}-{digest}.json"

    def record(self, outcomes: list[Outcome], model: Model) -> None:
        record(outcomes, self.findings)
        unsettled = {outcome.task.mark for outcome in outcomes if outcome.status != PASSED}
        sound = {outcome.task.mark for outcome in outcomes} - unsettled
        self.checked = sorted({*self.checked, *filter(None, sound)})
        for op, library in sorted({outcome.task.subject for outcome in outcomes if outcome.status == FAILED}):
            failure = Failure(op, library, sites_of_op(model, op), model.huge_pool)
            # As it will be read back, where a tuple among the facts is a list.
            failure = msgspec.json.decode(msgspec.json.encode(failure), type=Failure)
            if library in self.findings.disabled[op] and failure not in self.failures:
                self.failures.append(failure)

    def save(self) -> None:
        write_atomically(self.path, msgspec.json.format(msgspec.json.encode(self)))


def _read(path: Path) -> Plan | None:
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > _MAX_BYTES:
            raise OSError(f"over {_MAX_BYTES // 2**20} MiB")
        stored = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Plan)
        if stored.format != FORMAT:
            why = f"it has format {stored.format}, and this release reads {FORMAT}"
        elif stored.path != path:
            why = "it is for another GPU or model"
        else:
            return stored
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        why = f"it is damaged ({error})"
    except RecursionError:
        why = "it is damaged (its JSON is nested too deeply)"
    logger.warning("Ignoring the plan %s: %s. Delete it, and run `sglang-amd tune` to make a new one.", path, why)
    return None


def _still_valid(stored: Plan, blank: Plan) -> Plan:
    """A new version voids passes and timings, but enables no route again."""
    # A library that is only turned off has not changed, so its version is remembered for when it is back.
    now = stored.versions | blank.versions
    changed = {name for name, version in now.items() if stored.versions.get(name) != version}
    if not changed:
        return replace(stored, checked=stored.checked if stored.edition >= EDITION else [], edition=EDITION)
    logger.warning(
        "The plan %s is stale: %s changed. The routes that it disabled stay so. Run `sglang-amd tune` to renew it.",
        blank.path, ", ".join(sorted(changed)),
    )  # fmt: skip
    kept = Findings(disabled=stored.findings.disabled)
    return replace(blank, versions=now, findings=kept, failures=stored.failures, comparisons=stored.comparisons)


def _own(machine: Machine, model: Model) -> Plan:
    blank = Plan.blank(machine, model.shapes)
    if model.bare_shapes and not os.path.lexists(blank.path):
        older = _own(machine, Model(model.bare_shapes))
        # What it disabled stays in its own file, where `retry` finds it.
        older.findings.disabled = {}
        return replace(older, shapes=blank.shapes, failures=[])
    stored = _read(blank.path)
    return _still_valid(stored, blank) if stored else blank


def of_this_gpu(machine: Machine, besides: Path | None = None) -> Iterator[Plan]:
    """Each model's plan, as it is stored."""
    for path in sorted((settings().cache / "plans").glob(f"{machine.hardware.name}-{'?' * 16}.json")):
        stored = None if path == besides else _read(path)
        if stored and (stored.device, stored.target) == (str(machine.device_name), machine.target.name):
            yield stored


def with_all_disabled(machine: Machine, own: Plan) -> Plan:
    """To follow and not to save: it also has the routes that other models' checks disabled."""
    disabled: dict[str, dict[str, str]] = {}
    for stored in (*of_this_gpu(machine, besides=own.path), own):
        for op, libraries in stored.findings.disabled.items():
            if libraries or stored is own:
                disabled[op] = disabled.get(op, {}) | libraries
    passed = {op: sorted({*libraries} - {*disabled.get(op, ())}) for op, libraries in own.findings.passed.items()}
    fastest = with_one_row_timings(own.findings.fastest, own.timed)
    followed = msgspec.structs.replace(own.findings, passed=passed, disabled=disabled, fastest=fastest)
    return replace(own, findings=followed)


def load(machine: Machine, model: Model) -> Plan:
    """What still holds of the stored plan, or a blank one if none fits, with all that is disabled on this GPU."""
    return with_all_disabled(machine, _own(machine, model))


def _acquire(lock: FileLock) -> None:
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        logger.info("Waiting up to %d s for %s, which another check holds.", LOCK_SECONDS, lock.lock_file)
        lock.acquire(timeout=LOCK_SECONDS)


@contextmanager
def editing(machine: Machine, model: Model, on_loss: Callable[[str], None] = logger.warning) -> Iterator[Plan]:
    """The model's own plan, saved if it changed, even on Ctrl-C. If it cannot be saved, `on_loss` is told why."""

    def lose(error: OSError) -> None:
        fix = "Try again." if isinstance(error, Timeout) else f"Point {CACHE} at a folder that you can write to."
        on_loss(f"The plan could not be saved: {one_line(error)}. {fix}")

    path = Plan.blank(machine, model.shapes).path
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock)
    except OSError as error:
        lose(error)
    plan = _own(machine, model)
    before = msgspec.json.encode(plan)
    try:
        yield plan
    finally:
        try:
            if lock.is_locked and msgspec.json.encode(plan) != before:
                plan.save()
        except OSError as error:
            lose(error)
        lock.release()


def check_and_keep(
    machine: Machine, model: Model, tasks: list[Task], timeouts: Timeouts,
    on_progress: Callable[[int], None], on_loss: Callable[[str], None],
) -> list[Outcome]:  # fmt: skip
    """Stores each failure as it is found, and the rest at the end, however that comes."""
    outcomes = {task: Outcome(task, NOT_JUDGED, "interrupted") for task in tasks}

    def keep() -> None:
        with editing(machine, model, on_loss) as stored:
            stored.record(list(outcomes.values()), model)

    try:
        with closing(each_outcome(model, tasks, timeouts)) as arriving:
            for count, outcome in enumerate(arriving, 1):
                outcomes[outcome.task] = outcome
                if outcome.status == FAILED:
                    keep()
                on_progress(count)
    finally:
        keep()
    return list(outcomes.values())


def hand_down(findings: Findings) -> None:
    """Gives the ranks the findings themselves, so that all use the same ones whatever happens to the file."""
    os.environ[_HANDED_DOWN] = msgspec.json.encode(findings).decode()


def handed_down() -> Findings:
    return msgspec.json.decode(os.environ.get(_HANDED_DOWN, "{}"), type=Findings)

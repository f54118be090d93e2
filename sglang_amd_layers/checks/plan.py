"""The file that keeps a machine's findings for one model."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from filelock import FileLock

from ..files import write_atomically
from ..machine import Machine
from ..routing import Findings
from ..settings import CACHE, settings
from .environment import versions
from .model import Model, ModelShapes
from .runner import Outcome, record, verdicts
from .worker import PASSED

logger = logging.getLogger(__name__)

FORMAT = 1
_HANDED_DOWN = "SGLANG_AMD_LAYERS_FINDINGS"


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
    """Digests of the sites at which our kernels passed. Models of the same shapes may differ in their sites."""

    @classmethod
    def blank(cls, machine: Machine, shapes: Model | ModelShapes) -> "Plan":
        # An install from git changes the kernels without changing the package's version.
        sources = sorted((Path(__file__).parents[1] / "kernels").glob("*.py"))
        kernels = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
        found = {name: version for name, version in versions(machine).items() if name not in ("python", "transformers")}
        return cls(
            FORMAT,
            str(machine.device_name),
            machine.hardware.name,
            machine.target.name,
            shapes.shapes if isinstance(shapes, Model) else shapes,
            found | {"kernels": kernels},
        )

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(msgspec.json.encode([self.device, self.target, self.shapes])).hexdigest()[:16]
        return settings().cache / "plans" / f"{self.hardware}-{digest}.json"

    def record(self, outcomes: list[Outcome]) -> None:
        record(outcomes, self.findings)
        sound = {subject for subject, outcome in verdicts(outcomes).items() if outcome.status == PASSED}
        ours = (outcome.task for outcome in outcomes if outcome.task.subject[1] == "triton")
        self.checked = sorted({*self.checked, *(task.site for task in ours if task.site and task.subject in sound)})

    def save(self) -> None:
        write_atomically(self.path, msgspec.json.format(msgspec.json.encode(self)))


def _why_unusable(stored: Plan, wanted: Plan) -> str | None:
    if stored.format != FORMAT:
        return f"it has format {stored.format}, and this release reads {FORMAT}"
    if stored.path != wanted.path:
        return "it is for another GPU or model"
    changed = sorted(
        name for name in {*stored.versions, *wanted.versions} if stored.versions.get(name) != wanted.versions.get(name)
    )
    return f"it is stale: {', '.join(changed)} changed" if changed else None


def load(machine: Machine, shapes: Model | ModelShapes) -> Plan:
    """The stored plan, or a blank one if there is none that fits."""
    blank = Plan.blank(machine, shapes)
    try:
        stored = msgspec.json.decode(blank.path.read_text(encoding="utf-8-sig"), type=Plan)
        why = _why_unusable(stored, blank)
    except (FileNotFoundError, NotADirectoryError):
        if isinstance(shapes, Model) and shapes.bare_shapes:
            return replace(load(machine, shapes.bare_shapes), shapes=blank.shapes)
        return blank
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        why = f"it is damaged ({error})"
    if why:
        logger.warning("Ignoring the plan %s: %s. Run `sglang-amd tune` to make a new one.", blank.path, why)
    return blank if why else stored


@contextmanager
def editing(machine: Machine, shapes: Model | ModelShapes) -> Iterator[Plan]:
    """Loads the plan and saves it if it changed. Processes that start together take turns."""
    path = Plan.blank(machine, shapes).path
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        logger.warning("The plan will not be kept: %s. Point %s at a folder that you can write to.", error, CACHE)
    try:
        plan = load(machine, shapes)
        before = msgspec.json.encode(plan)
        yield plan
        if lock.is_locked and msgspec.json.encode(plan) != before:
            plan.save()
    finally:
        lock.release()


def hand_down(findings: Findings) -> None:
    """Gives the ranks the findings themselves, so that all use the same ones whatever happens to the file."""
    os.environ[_HANDED_DOWN] = msgspec.json.encode(findings).decode()


def handed_down() -> Findings:
    return msgspec.json.decode(os.environ.get(_HANDED_DOWN, "{}"), type=Findings)

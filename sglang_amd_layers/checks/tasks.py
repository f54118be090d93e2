"""What a child process is asked to check or time, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..models.model import Model
from ..routing.op import library_of

PASSED, FAILED, NOT_JUDGED = "passed", "failed", "not judged"
# A check holds a route to its oracle. A ranking times it against its rivals, and a speed is its time alone.
KINDS = CHECK, RANKING, SPEED = "check", "ranking", "speed"


@dataclass(frozen=True)
class Task:
    index: int
    """Into the list of cases for its kind, which the child makes again from the model."""
    op: str
    case: str
    route: str
    site: str | None = None
    """The digest of the site that the case is from."""
    huge_pool: bool = False
    kind: str = CHECK
    rivals: tuple[str, ...] = ()
    """For a ranking, the candidates that are timed against `route`, which would otherwise serve."""

    @property
    def subject(self) -> tuple[str, str]:
        """What a failure disables: all of the op's routes through this library."""
        return self.op, library_of(self.route)

    @property
    def mark(self) -> str | None:
        """How a plan notes that the library passed at this site."""
        library = "" if self.subject[1] == "triton" else f" on {self.subject[1]}"
        return self.site and self.site + library + " in a huge pool" * self.huge_pool


class Speed(NamedTuple):
    microseconds: float
    noise: float
    bytes_moved: int


@dataclass(frozen=True)
class Outcome:
    task: Task
    status: str
    detail: str = ""
    """Why it did not pass."""
    winner: str | None = None
    configs: list[dict[str, Any]] = field(default_factory=list)
    """Of a ranking: the route that won, if a rival did, and the launch configs that it won with."""
    speed: Speed | None = None
    """None also for a route that does not take the call, or is not right on it."""


@dataclass(frozen=True)
class Job:
    model: Model
    gpu: int
    tasks: list[Task]
    only_compiles: bool = False
    """For a helper that fills Triton's cache ahead of the worker, and answers nothing."""

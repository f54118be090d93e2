"""What is asked about a model, and the answer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..agreement.result import Agreement
from ..errors import UserError, printable
from ..hardware.machine import Machine
from ..models.model import Model

BAD_FLAGS = "SGLang refuses these flags"


class FlagError(UserError):
    """SGLang's parser refused the flags, so a real start would fail too."""


class Failure(NamedTuple):
    """A `UserError`, on its way back from the child process."""

    message: str
    is_flag_error: bool


@dataclass(frozen=True)
class Request:
    model: str
    machine: Machine
    flags: list[str] = field(default_factory=list)
    """SGLang's, as typed after the model."""
    fields: dict[str, Any] | None = None
    """From the launcher, which has parsed the flags already."""
    memory_gib: float | None = None
    measures_memory: bool = False
    """Whether what is free on the GPU counts in place of `memory_gib`."""


@dataclass(frozen=True)
class Verdict:
    """For one rank."""

    starts: bool
    """Whether SGLang takes the flags and every layer has a kernel. Memory is for `fits` to judge."""
    fits: bool | None
    weights_gib: float
    """0 for a model that could be neither built nor estimated."""
    kv_tokens: int | None
    why: list[str]
    agreement: Agreement | None = None
    """With transformers. None for a model that SGLang did not build."""

    def __post_init__(self) -> None:
        # A reason may quote the config.
        self.why[:] = map(printable, self.why)

    @property
    def sentences(self) -> list[str]:
        return list(dict.fromkeys([*self.why, *([self.agreement.sentence] if self.agreement else [])]))

    @property
    def serves(self) -> bool:
        return self.starts and self.fits is not False


@dataclass(frozen=True)
class Description:
    verdict: Verdict
    model: Model | None = None
    memory_gib: float | None = None
    budget: dict[str, Any] = field(default_factory=dict)
    """The arguments that the launcher sets so that the model fits."""
    asked_backends: dict[str, str] = field(default_factory=dict)
    estimated: bool = False
    """Whether it comes from the config's sizes, without SGLang."""
    certain: bool = True
    """False if SGLang failed in a way that a real start may not. The launcher then lets it try."""
    config: str | None = None
    """As JSON and with the flags' overrides, if a miniature of it can be compared with transformers."""


def refused(*why: str, certain: bool = True, weights_gib: float = 0.0) -> Description:
    return Description(Verdict(False, None, weights_gib, None, list(why)), certain=certain)

"""What a comparison found."""

from dataclasses import dataclass

from ..errors import printable
from ..settings import SKIP_COMPARISON

AGREES, DIFFERS, NOT_COMPARED = "agrees", "differs", "not compared"
# The plugin refused the miniature. The real checkpoint may be stored otherwise, and is judged as it loads.
REFUSED = "refused"

NEEDS_A_GPU = "SGLang runs it only on a GPU, and the comparison is made on the CPU"
DUE = "the sweep has no config like it. Its first start compares it, and so does `sglang-amd doctor --model`"


@dataclass(frozen=True)
class Agreement:
    status: str
    why: str = ""
    """Where it differs, or why it was not compared."""
    error: float | None = None
    """The largest, as a share of the spread of the logits."""

    @property
    def is_settled(self) -> bool:
        return self.status in (AGREES, DIFFERS)

    @property
    def sentence(self) -> str:
        if self.status == AGREES:
            return "A miniature of its language model agrees with transformers."
        if self.status == DIFFERS:
            return (
                f"SGLang does not compute this config as transformers does: a seeded miniature of it differs "
                f"{self.why}. Use another model, or set {SKIP_COMPARISON}=1 to serve it all the same."
            )
        return printable(f"It was not compared with transformers: {self.why.rstrip('.')}.")

"""What a gate concludes."""

from enum import IntEnum


class Verdict(IntEnum):
    """Each value is the exit code."""

    PASSED = 0
    FAILED = 1
    NOT_JUDGED = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")

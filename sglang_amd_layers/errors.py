"""The error for problems that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from textwrap import shorten


class UserError(ValueError):
    """Names a cause and its fix, in one line. The command line and the plugin show it without a traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: object) -> str:
    """Spells out line breaks, escape sequences and invisible marks, with which a file could forge our output."""
    return "".join(mark if mark.isprintable() else mark.encode("unicode_escape").decode() for mark in str(text))


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest choices, or all of them."""
    spelt, word = {choice.lower(): choice for choice in choices}, word.lower()
    # By its letters, fp8 is nearer to mxfp8 than to fp8_e4m3, and fp16 is far from float16.
    beginnings = (word, word.replace("fp", "float"))
    near = sorted(choice for choice in spelt if choice.startswith(beginnings))[:3]
    near = near or get_close_matches(word, spelt, n=3, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(spelt[choice] for choice in near)}?"
    return f"Choose from: {', '.join(spelt.values())}."


def one_line(error: BaseException) -> str:
    """Another library's message, short enough to stand inside one of ours."""
    return shorten(str(error) or type(error).__name__, 300, placeholder=" ...").rstrip(".")

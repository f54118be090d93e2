"""Markdown in which other people's text stays text."""

import html
import re
from collections.abc import Iterable, Sequence

from ..errors import printable


def as_text(text: object) -> str:
    """An underscore inside a word is no markup."""
    marked = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(str(text).split())))
    return html.escape(marked, quote=False)


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    header, *body = (f"| {' | '.join(map(as_text, row))} |" for row in (columns, *rows))
    return [header, "|---" * len(columns) + "|", *body]

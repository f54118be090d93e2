"""A GSM8K run on disk: a header line, then one line per question as its reply arrives."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class Record:
    index: int
    text: str
    tokens: int
    truncated: bool
    error: str | None


def header_of(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError), path.open("rb") as file:
        header = json.loads(file.readline())
        return header if isinstance(header, dict) else {}
    return {}


def read(path: Path, header: dict[str, Any]) -> dict[int, Record]:
    """The questions that were answered. A failed request, or a line cut short by a kill, is asked again."""
    stored = header_of(path)
    if stored.get("format") != FORMAT:
        raise UserError(f"{path} holds no GSM8K records that this release reads. Pass another file as --records.")
    if changed := [name for name in header if stored.get(name) != header[name]]:
        raise UserError(
            f"{path} is from a run with another {' and '.join(changed)}. Start afresh with another --records."
        )
    answered = {}
    for line in path.read_bytes().splitlines()[1:]:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            record = msgspec.json.decode(line, type=Record)
            if not record.error:
                answered[record.index] = record
    return answered


@contextmanager
def appending(path: Path, header: dict[str, Any]) -> Iterator[Callable[[Record], None]]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Pass another file as --records.") from error

    def append(line: Any) -> None:
        file.write(msgspec.json.encode(line) + b"\n")

    with file:
        if not file.tell():
            append(header)
        elif not path.read_bytes().endswith(b"\n"):
            file.write(b"\n")
        yield append

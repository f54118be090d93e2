"""A GSM8K run on disk: a header line, then one line per question as its reply arrives."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...errors import UserError
from ...utils.limits import PastLimit, load_json

logger = logging.getLogger(__name__)

FORMAT = 1
MAX_BYTES = 2**30
_LONGEST_HEADER = 2**20
# Records of earlier releases lack these. They were all made with the classic stop words, on a server that is unknown.
_WHEN_MISSING = {"stop_at_new_question": False}
SERVER_FACTS = ("plugin", "dtype", "quantization", "kv_cache_dtype", "attention_backend", "revision", "weight_version")


@dataclass(frozen=True)
class Record:
    index: int
    text: str
    tokens: int
    truncated: bool
    error: str | None
    cut: bool = False
    """Whether a stop word ended the reply before its answer."""


def header_of(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError), path.open("rb") as file:
        header = load_json(file.readline(_LONGEST_HEADER), path)
        return header if isinstance(header, dict) else {}
    return {}


def differences(stored: dict[str, Any], header: dict[str, Any]) -> list[str]:
    known = _WHEN_MISSING | {name: header.get(name) for name in SERVER_FACTS} | stored
    return [name for name in header if known.get(name) != header[name]]


def read(path: Path, header: dict[str, Any]) -> dict[int, Record]:
    """The questions that were answered. A failed request, or a line cut short by a kill, is asked again."""
    if path.stat().st_size > MAX_BYTES:
        raise PastLimit(f"{path} is over {MAX_BYTES >> 30} GiB, too large for records. Pass another file as --records.")
    stored = header_of(path)
    if stored.get("format") != FORMAT:
        raise UserError(f"{path} holds no GSM8K records that this release reads. Pass another file as --records.")
    if changed := differences(stored, header):
        raise UserError(
            f"{path} is from a run with another {' and '.join(changed)}. Start afresh with another --records."
        )
    if "plugin" in header and "plugin" not in stored:
        logger.warning("%s does not say how its server was set up. Resume it only against the same one.", path)
    answered = {}
    for line in path.read_bytes().splitlines()[1:]:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            record = msgspec.json.decode(line, type=Record)
            if not record.error:
                answered[record.index] = record
    return answered


@contextmanager
def appending(path: Path, header: dict[str, Any]) -> Iterator[Callable[[Record], None]]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Pass another file as --records.") from error

    def append(line: Any) -> None:
        file.write(msgspec.json.encode(line) + b"\n")
        file.flush()

    with file:
        if not file.tell():
            append(header)
        elif not path.read_bytes().endswith(b"\n"):
            file.write(b"\n")
        yield append

"""Parses the header of one GGUF file, and holds each count and offset in it to the size of the file.

The `gguf` package's reader takes seconds over a vocabulary, accepts tensors that overlap, and believes any count.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import UserError
from ..utils.limits import PastLimit
from .types import OTHERS, TYPES

MAGIC = b"GGUF"
# Published headers have up to 16 MiB, about a million values, and 2,000 tensors.
MAX_BYTES, MAX_VALUES, MAX_ENTRIES = 2**27, 2**23, 2**16
AGAIN = "Download the file again."
_FIRST_READ = 2**22
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = {type.id: name for name, type in TYPES.items()}


class Stored(NamedTuple):
    """One of a file's tensors."""

    type: str
    shape: tuple[int, ...]
    """As torch has it, with K last."""
    offset: int
    part: int = 0
    """Which file of a split model has it."""

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // TYPES[self.type].weights * TYPES[self.type].nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class OtherType(UserError):
    """The file is sound, and has a type that no kernel of ours reads."""


class _Reader:
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self.read = name, size, read
        self.data, self.at, self.values = bytearray(), 0, 0

    def damaged(self, how: str) -> UserError:
        return UserError(f"{self.name} is damaged: {how}. {AGAIN}")

    def _past_the_limit(self, what: str) -> PastLimit:
        return PastLimit(f"The header of {self.name} has over {what}, which is the limit. {AGAIN}")

    def expect(self, count: int) -> None:
        if self.at + count > self.size:
            raise UserError(f"{self.name} is cut short or damaged: its header goes on past its last byte. {AGAIN}")
        if self.at + count > MAX_BYTES:
            raise self._past_the_limit(f"{MAX_BYTES >> 20} MiB")

    def skip(self, count: int) -> int:
        """Returns where those bytes start."""
        start = self.at
        if start + count > len(self.data):
            self.expect(count)
            wanted = min(max(start + count, 2 * len(self.data), _FIRST_READ), self.size, MAX_BYTES)
            self.data += self.read(len(self.data), wanted - len(self.data))
        self.at += count
        return start

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> int:
        return self.numbers(code)[0]

    def string(self) -> str:
        (length,) = struct.unpack_from("<Q", self.data, self.skip(8))
        return self.data[self.skip(length) : self.at].decode(errors="replace")

    def entries(self) -> int:
        if (count := self.number("Q")) > MAX_ENTRIES:
            raise self._past_the_limit(f"{MAX_ENTRIES:,} keys or tensors")
        return count

    def value(self) -> Any:
        is_array = (type := self.number("I")) == _ARRAY
        type, count = (self.number("I"), self.number("Q")) if is_array else (type, 1)
        if type != _STRING and type not in _NUMBERS:
            raise self.damaged(f"a value in its header has the unknown type {type}")
        self.expect(count)
        self.values += count
        if self.values > MAX_VALUES:
            raise self._past_the_limit(f"{MAX_VALUES:,} values")
        values = [self.string() for _ in range(count)] if type == _STRING else list(self.numbers(_NUMBERS[type], count))
        return values if is_array else values[0]

    def tensor(self, name: str) -> Stored:
        if not 1 <= (rank := self.number("I")) <= 4:
            raise self.damaged(f"{name} has {rank} dimensions")
        shape, type, offset = self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q")
        if type not in _TYPE_NAMES:
            raise OtherType(
                f"{self.name} has {name} in {OTHERS.get(type, f'type {type}')}, which no kernel here reads."
            )
        if 0 in shape or shape[-1] % TYPES[_TYPE_NAMES[type]].weights:
            raise self.damaged(f"{name} has the shape {shape}, which is no whole number of blocks")
        return Stored(_TYPE_NAMES[type], shape, offset)

    def named(self, count: int, read: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if not 0 < len(name := self.string()) < 256:
                raise self.damaged(f"its header has a name of {len(name):,} letters")
            if name in found:
                raise self.damaged(f"its header has {name} twice")
            found[name] = read(name)
        return found


def _placed(tensors: dict[str, Stored], alignment: Any, reader: _Reader) -> dict[str, Stored]:
    """With offsets from the start of the file."""
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() > 1:
        raise reader.damaged("its general.alignment is no power of two")
    start, end, before = reader.at + -reader.at % alignment, 0, ""
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise reader.damaged(f"{name} overlaps {before}")
        if tensor.offset != end + -end % alignment:
            raise reader.damaged(f"{name} does not start where {before or 'the header'} ends")
        end, before = tensor.offset + tensor.nbytes, name
    if tensors and start + end > reader.size:
        raise UserError(
            f"{reader.name} is cut short: it has {reader.size:,} bytes, and its tensors end at {start + end:,}. {AGAIN}"
        )
    return {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}


def parse(name: str, size: int, read: Callable[[int, int], bytes]) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors. `read` takes an offset and a count."""
    reader = _Reader(name, size, read)
    if size < len(MAGIC) or reader.numbers("s", len(MAGIC)) != (MAGIC,):
        raise UserError(f"{name} is not a GGUF file. It may be a web page or a Git LFS pointer. {AGAIN}")
    if (version := reader.number("I")) not in (2, 3):
        raise UserError(f"{name} is in version {version} of GGUF, and not in 2 or 3. Convert the model again.")
    tensor_count, key_count = reader.entries(), reader.entries()
    metadata = reader.named(key_count, lambda key: reader.value())
    tensors = reader.named(tensor_count, reader.tensor)
    return metadata, _placed(tensors, metadata.get("general.alignment", 32), reader)

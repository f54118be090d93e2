"""The headers of a model's parts, as one."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..errors import UserError
from .header import AGAIN, OtherType, Stored, parse
from .source import Part

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**16)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_NEEDED = object()


@dataclass(frozen=True)
class Contents:
    parts: list[Part]
    metadata: dict[str, Any]
    tensors: dict[str, Stored]

    @property
    def name(self) -> str:
        return Path(self.parts[0].name).name

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def get(self, key: str, kind: Any, default: Any = _NEEDED) -> Any:
        if key not in self.metadata:
            if default is _NEEDED:
                raise UserError(f"{self.name} has no {key}. If it is a model, convert it again with llama.cpp.")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise UserError(
                f"{self.name} has a wrong {key} ({error}). Download it again, or convert the model with llama.cpp."
            ) from error

    def own(self, key: str, kind: Any = Size, default: Any = _NEEDED) -> Any:
        """One of the architecture's keys."""
        return self.get(f"{self.architecture}.{key}", kind, default)

    def matrix(self, name: str) -> tuple[int, ...]:
        """Its shape."""
        if name not in self.tensors or len(self.tensors[name].shape) != 2:
            raise UserError(f"{self.name} has no matrix {name}. {AGAIN}")
        return self.tensors[name].shape

    def vector(self, name: str, size: int) -> tuple[float, ...]:
        """The values of a small one."""
        tensor = self.tensors.get(name)
        if not tensor or (tensor.type, tensor.shape) != ("F32", (size,)):
            raise UserError(f"{self.name} has no {name} of {size} values in F32. {AGAIN}")
        return struct.unpack(f"<{size}f", self.parts[tensor.part].read(tensor.offset, tensor.nbytes))


def _read_part(part: Part, instead: str) -> Contents:
    try:
        return Contents([part], *parse(Path(part.name).name, part.size, part.read))
    except OtherType as error:
        raise UserError(f"{error} {instead}") from error


def read_contents(parts: list[Part], instead: str = "") -> Contents:
    """`instead` ends the refusal of a type."""
    each, tensors = [_read_part(part, instead) for part in parts], dict[str, Stored]()
    for index, one in enumerate(each):
        number, count = one.get("split.no", int, 0), max(1, one.get("split.count", int, 1))
        if (number, count) != (index, len(parts)):
            raise UserError(
                f"{one.name} is part {number + 1} of {count}. Keep the parts together, under the names that they were "
                f"published with, which end as in -{number + 1:05}-of-{count:05}.gguf."
            )
        if twice := tensors.keys() & one.tensors.keys():
            raise UserError(f"{min(twice)} is in {one.name} and in an earlier part. Download all the parts again.")
        tensors |= {name: tensor._replace(part=index) for name, tensor in one.tensors.items()}
    if (expected := each[0].get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise UserError(
            f"The parts of {each[0].name} have {len(tensors)} tensors, and not {expected}. Download them all again."
        )
    return Contents(parts, each[0].metadata, tensors)

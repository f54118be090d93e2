"""Holds a request's fields to the types that SGLang declares for them. Only some of its endpoints do."""

import dataclasses
import typing
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec
from pydantic import PydanticUserError, TypeAdapter, ValidationError

_SCALARS = (bool, int, float, str)
_OF_ONE_REQUEST = [*_SCALARS, *(kind | None for kind in _SCALARS), typing.Dict[str, str] | None]  # noqa: UP006


@cache
def _fields(cls: type, scalars_only: bool) -> dict[str, tuple[TypeAdapter[Any], Any]]:
    """name -> (its type, its default), for those that hold what JSON can."""
    hints, found = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else msgspec.structs.fields(cls):
        if scalars_only and hints[field.name] not in _OF_ONE_REQUEST:
            continue
        try:
            found[field.name] = TypeAdapter(hints[field.name]), field.default
        except PydanticUserError:
            continue
    return found


def conform(record: Any, scalars_only: bool = False, but: Collection[str] = ()) -> None:
    """Converts what loses nothing by it, such as 2.0 for an integer, and raises ValueError for the rest."""
    cls: type = type(record)
    for name, (declared, default) in _fields(cls, scalars_only).items():
        if (value := getattr(record, name)) is default or name in but:
            continue
        try:
            setattr(record, name, declared.validate_python(value))
        except ValidationError as error:
            if value is not None or not isinstance(default, _SCALARS):
                raise ValueError(f"{name} has the wrong type. {error.errors()[0]['msg']}.") from None
            setattr(record, name, default)

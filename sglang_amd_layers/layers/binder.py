"""Reads the arguments of one of SGLang's functions by name, however its callers pass them."""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from ..errors import UserError


class Binder:
    """The signature is read once, since `inspect` would cost more than the launch of a kernel."""

    def __init__(self, function: Callable[..., Any], *wanted: str) -> None:
        parameters = inspect.signature(function).parameters
        if missing := [name for name in wanted if name not in parameters]:
            raise UserError(
                f"SGLang's {function.__name__} takes no `{missing[0]}`. Install a supported release of SGLang."
            )
        self._names = tuple(parameters)
        defaults = {name: parameters[name].default for name in wanted}
        self._defaults = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
        self._read = itemgetter(*wanted)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """All that the caller gave, by name, and the values of the wanted parameters."""
        given = dict(zip(self._names, args, strict=False), **kwargs)
        return given, self._read(self._defaults | given)

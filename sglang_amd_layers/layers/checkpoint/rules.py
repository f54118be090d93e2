"""A quantization config's settings by layer: exact names and patterns, looked up as its own tool does."""

import re
from collections.abc import Iterable
from typing import Generic, TypeVar

from ...errors import UserError

T = TypeVar("T")

MAX_PATTERNS = 4096
_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+")


def bare(name: str) -> str:
    """transformers moves these words as it saves a model, so a config and its tensors can disagree on them."""
    return _WRAPPERS.sub("", name)


class Rules(Generic[T]):
    """An exact name wins. After that, the first pattern that matches from the start of the name does."""

    def __init__(self, names: Iterable[tuple[str, T]], patterns: Iterable[tuple[str, T]]) -> None:
        self.names, patterns = {bare(name): value for name, value in names}, list(patterns)
        if len(patterns) > MAX_PATTERNS:
            raise UserError(
                f"The quantization_config has {len(patterns)} patterns, and the limit is {MAX_PATTERNS}. Merge them."
            )
        try:
            # Compiled here, because `re` remembers only 512, and would compile each anew for every layer.
            self.patterns = [(re.compile(pattern).match, value) for pattern, value in patterns]
        except re.error as error:
            raise UserError(
                f"The quantization_config has a faulty pattern, {error.pattern!r}: {error}. Mend it in config.json."
            ) from error

    def get(self, name: str) -> T | None:
        if self.names and (exact := self.names.get(bare(name))) is not None:
            return exact
        return next((value for matches, value in self.patterns if matches(name)), None)

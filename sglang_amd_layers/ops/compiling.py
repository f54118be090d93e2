"""How the ops appear to torch.compile."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def custom_op(
    name: str, fake: Callable[..., Any] | None = None, mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Hides a function from torch.compile behind a custom op. Eager calls skip the dispatcher and its cost."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(f"sglang_amd_layers::{name}", function, mutates_args=mutates)
        if fake:
            registered.register_fake(fake)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return getattr(torch.ops.sglang_amd_layers, name)(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return decorate

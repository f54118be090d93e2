"""How the ops appear to torch.compile."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def _positional(function: Callable[..., R]) -> Callable[..., R]:
    """torch lets no custom op have a tensor among its keyword-only parameters."""
    signature = inspect.signature(function)
    parameters = [one.replace(kind=one.POSITIONAL_OR_KEYWORD) for one in signature.parameters.values()]

    def run(*args: Any) -> R:
        return function(**dict(zip(signature.parameters, args, strict=False)))

    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    return run


def custom_op(
    name: str, fake: Callable[..., Any] | None = None, mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Hides a function from torch.compile behind a custom op. Eager calls skip the dispatcher and its cost."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(f"sglang_amd_layers::{name}", _positional(function), mutates_args=mutates)
        if fake:
            registered.register_fake(fake)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return getattr(torch.ops.sglang_amd_layers, name)(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return decorate

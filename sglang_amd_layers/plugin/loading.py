"""Gets our hooks into a process in which SGLang asks for its platform, but loads no general plugin.

Its offline benchmarks are such, and so is a program that makes a `ModelRunner` itself. The platform is asked for in the
middle of SGLang's imports, when nothing can be hooked yet. So the hooks go in at two later steps that all of them take.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins import load_plugins

from ..settings import FLAG
from .guard import guard
from .stopping import stop_on_failure


def _before_resolving(server_args: Any, previous: Callable[[Any], None]) -> None:
    # These two name no model. Our own checks set SGLang up with one, to run its kernels as they are.
    if server_args.model_path.lower() not in ("none", "dummy"):
        load_plugins()
    previous(server_args)


def _hooking_by_role(publish: Callable[..., Any]) -> Callable[..., Any]:
    """A spawned rank gets its arguments already resolved, and its first step is to publish them."""

    @wraps(publish)
    def hook_and_publish(server_args: Any, *, role: str, **more: Any) -> Any:
        if role == "scheduler":
            load_plugins()
            with stop_on_failure():
                from . import hooks

                hooks.install_for_a_model()
        elif role == "tokenizer":
            # A few of its processors have small networks of their own, which are no part of the model.
            guard().remove()
        return publish(server_args, role=role, **more)

    return hook_and_publish


def arrange() -> None:
    guard()
    register_resolution_hook("validate_removed_options")(_before_resolving)
    runtime_context.publish = _hooking_by_role(runtime_context.publish)
    if "sglang.benchmark" in sys.modules and FLAG in sys.argv:
        # A benchmark makes its parser before any of this. The flag has set the variable by now.
        sys.argv.remove(FLAG)

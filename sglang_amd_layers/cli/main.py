"""The `sglang-amd` command."""

import traceback
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer

from ..errors import UserError, one_line
from ..hardware.prerequisites import GET_TORCH, python_problem
from .doctor import doctor, tune
from .explain import explain
from .gsm8k import gsm8k
from .output import reporting_errors
from .report import report
from .routes import routes
from .serve import serve
from .validate import validate

app = typer.Typer(
    help="Serve, check and validate models with SGLang on AMD GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PASSING_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"sglang-amd-layers {version('sglang-amd-layers')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer takes the options that belong to no command from a callback."""


def _needing_torch(command: Callable[..., None]) -> Callable[..., None]:
    """Commands import torch and Triton as they go, and pip installs neither with this package."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (ImportError, OSError) as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            importing = {frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"}
            for name in ("torch", "triton"):
                if name in (*importing, getattr(error, "name", None)):
                    cause = f"cannot be imported ({one_line(error)})" if name in importing else "is not installed"
                    raise UserError(f"{name} {cause}. {GET_TORCH} {python_problem() or ''}".strip()) from error
            raise

    return run


for command in (serve, explain, doctor, tune, report, routes, gsm8k, validate):
    context = _PASSING_FLAGS_ON if command in (serve, validate) else None
    app.command(context_settings=context)(reporting_errors(_needing_torch(command)))

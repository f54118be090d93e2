"""The `sglang-amd` command."""

import typer

from .doctor import doctor, tune
from .explain import explain
from .gsm8k import gsm8k
from .output import reporting_errors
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

for command in (serve, explain, doctor, tune, routes, gsm8k, validate):
    app.command(context_settings=_PASSING_FLAGS_ON if command in (serve, validate) else None)(reporting_errors(command))

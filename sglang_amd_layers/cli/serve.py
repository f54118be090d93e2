import os
import shlex
import sys
from typing import Annotated

import typer

from ..errors import UserError
from ..settings import USE_AITER
from . import options
from .explain import describe, layers_of, print_layers


def serve(
    context: typer.Context,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Stop after printing the plan and the command.")] = False,
    arch: options.Arch = None,
    aiter: options.Aiter = True,
) -> None:
    """Print the plan and the command, then become the server: sglang-amd serve MODEL (SGLang's flags)."""
    asked = options.SglangFlags(context.args)
    if arch and not dry_run:
        raise UserError("--arch describes a GPU that may not be here, so it needs --dry-run.")
    from ..accuracy.server import launch_command
    from ..checks import defaults
    from ..checks.environment import sglang_problem, shut_out_problem

    if problem := shut_out_problem() or (None if dry_run else sglang_problem()):
        raise UserError(problem)
    machine = options.machine_for(arch, aiter)
    typer.echo(f"{asked.model} on {describe(machine)}")
    try:
        shapes = asked.shapes()
    except UserError as error:
        shapes = None
        typer.echo(f"No plan for its layers: {error}")
    if shapes:
        print_layers(layers_of(shapes, machine))
    if machine.target.is_amd:
        typer.echo(f"{USE_AITER}: {int(defaults.use_aiter(machine))}")
    backend, why = defaults.attention_backend(machine, shapes, asked.read.attention_backend)
    typer.echo(f"Attention backend: {backend or 'default'} ({why})\n")
    command = launch_command(asked.model, asked.flags)
    typer.echo(shlex.join(command))
    if not dry_run:
        sys.stdout.flush()
        os.execv(command[0], command)

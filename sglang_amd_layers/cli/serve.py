import os
import shlex
import sys
from typing import Annotated

import typer

from ..errors import UserError
from ..server.keys import from_variable, split_off
from ..settings import API_KEY, USE_AITER
from ..utils.redaction import hide, secrets_in, without_secrets
from . import options
from .explain import describe, layers_of, print_layers, print_verdict
from .output import print_line


def _use_gpu(index: int) -> None:
    import torch

    from ..hardware.machine import missing_gpu

    if index and torch.cuda.is_available():
        if why := missing_gpu(index):
            raise UserError(why)
        torch.cuda.set_device(index)


def serve(
    context: typer.Context,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print. Exits 2 if the server would not start.")
    ] = False,
    arch: options.Arch = None,
    aiter: options.Aiter = True,
    memory_gib: options.MemoryGib = None,
) -> None:
    """Print the verdict, routes and command, then become the server: sglang-amd serve MODEL (SGLang's flags)."""
    asked = options.SglangFlags(context.args)
    if (arch or memory_gib is not None) and not dry_run:
        raise UserError(
            f"{'--arch' if arch else '--memory-gib'} describes a GPU that may not be here, so it needs --dry-run."
        )
    from ..hardware.environment import sglang_problem, shut_out_problem
    from ..preflight.description import FlagError, refused
    from ..server import defaults
    from ..server.launch import launch_command

    if problem := shut_out_problem() or (None if dry_run else sglang_problem()):
        raise UserError(problem)
    if not arch:
        _use_gpu(asked.read.base_gpu_id)
    machine = options.machine_for(arch, aiter)
    try:
        description = options.description_of(asked.model, asked.spelled_out, machine, arch, memory_gib)
    except UserError as error:
        if dry_run or isinstance(error, FlagError):
            raise
        description = refused(str(error), certain=False)
    description.verdict.why[:] = (hide(why, secrets_in(asked.flags)) for why in description.verdict.why)
    print_line(f"{hide(asked.model)} on {describe(machine)}")
    if dry_run or description.certain:
        print_verdict(description)
        if not description.verdict.serves:
            raise UserError(description.verdict.why[0])
    else:
        typer.echo(f"No verdict, so SGLang gets to try: {description.verdict.why[0]}")
    if description.model:
        print_layers(layers_of(description.model, machine, description.asked_backends))
    if machine.target.is_amd:
        typer.echo(f"{USE_AITER}: {int(defaults.use_aiter(machine))}")
    backend, why = defaults.attention_backend(machine, description.model, description.asked_backends.get("decode"))
    typer.echo(f"Attention backend: {backend or 'default'} ({why})\n")
    command = launch_command(asked.model, asked.flags)
    for line in asked.rewrites:
        typer.echo(line)
    keyless, keys = split_off(command)
    if API_KEY not in keys and from_variable(API_KEY):
        typer.echo(f"{API_KEY} is set, so this server asks for a key.")
    typer.echo(shlex.join(without_secrets(command)))
    if not dry_run:
        sys.stdout.flush()
        os.environ.update(keys)
        os.execv(keyless[0], keyless)

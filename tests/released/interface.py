"""Reads the package's interface in the form that format1/interface.json holds it."""

import inspect

import typer

from sglang_amd_layers.cli.main import app


def parameters(value):
    """Such as ["x", "eps=1e-06", "*route=None"], where * marks a keyword-only one."""

    def shown(parameter):
        default, plain = parameter.default, (str, int, float, type(None))
        mark = "" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else "*"
        suffix = "" if default is parameter.empty else f"={default!r}" if isinstance(default, plain) else "=..."
        return mark + parameter.name + suffix

    return [shown(parameter) for parameter in inspect.signature(value).parameters.values()]


def flags():
    """ "command --flag" -> its default"""
    return {
        f"{name} {flag}": option.default
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }

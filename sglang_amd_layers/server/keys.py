"""A server's keys. They travel in variables, since every user of a machine can read a command line."""

import os
import shlex
import sys
from collections.abc import Sequence

from ..errors import UserError
from ..settings import ADMIN_API_KEY, API_KEY
from ..utils.redaction import without_secrets
from .flags import FlagParser

# SGLang's argument -> the variable that stands for it
VARIABLES = {"api_key": API_KEY, "admin_api_key": ADMIN_API_KEY}


def flag_of(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def clean(value: str | None, place: str) -> str:
    """One that was read from a file brings that file's line ending, and perhaps its byte-order mark."""
    key = (value or "").removeprefix("\ufeff").strip().removeprefix("Bearer ")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in {place} has a character that no HTTP header can hold. Copy it again.")
    return key


def from_variable(name: str) -> str:
    return clean(os.environ.get(name), name)


def split_off(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """SGLang's flags without the keys, and the variables that give a server the same ones."""
    parser = FlagParser()
    for argument in VARIABLES:
        flag = flag_of(argument)
        # SGLang's parser takes abbreviations too.
        parser.add_argument(*(flag[:end] for end in range(len(flag), len("--a"), -1)), dest=argument)
    try:
        given, rest = parser.parse_known_args(list(map(str, words)))
    except UserError:
        raise UserError(f"--api-key or --admin-api-key has no value. Give one, or set {API_KEY} instead.") from None
    keys = {argument: key for argument in VARIABLES if (key := clean(getattr(given, argument), flag_of(argument)))}
    if "--config" in rest:
        # A flag outranks the config file, and the file outranks a variable.
        rest += [f"{flag_of(argument)}=" for argument in keys]
    return rest, {VARIABLES[argument]: key for argument, key in keys.items()}


def hide_from_ps() -> None:
    """Rewrites this process's command line, if that holds a secret."""
    if (shown := without_secrets(sys.orig_argv)) != sys.orig_argv:
        from setproctitle import setproctitle

        setproctitle(shlex.join(shown))

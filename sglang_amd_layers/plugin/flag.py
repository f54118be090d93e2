"""Teaches SGLang's argument parser our flags, and to suggest a value for one that it refuses."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..errors import suggest
from ..settings import ENABLE, FLAG, SPECULATE, SPECULATE_FLAG, switch
from ..utils.redaction import hide, secrets_in

_SERVER_ARGS = "sglang.srt.server_args.ServerArgs"


def _with_a_suggestion(complaint: str) -> str:
    if found := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)$", complaint):
        choices = found[2].replace("'", "").split(", ")
        return f"{complaint[: found.end(1) + 1]}. {suggest(found[1], choices)}"
    return complaint


def _add_argument(result: None, parser: ArgumentParser) -> None:
    parser.add_argument(FLAG, action="store_true", help="Serve through the sglang_amd_layers plugin.")
    parser.add_argument(
        SPECULATE_FLAG, action="store_true",
        help=f"With {FLAG}: draft with the checkpoint's MTP layer, a named draft model or n-grams, whichever there is.",
    )  # fmt: skip
    if switch(ENABLE):
        complain = parser.error
        vars(parser)["error"] = lambda message: complain(hide(_with_a_suggestion(message), secrets_in(sys.argv)))


def _take_our_flags(cls: Any, args: Namespace) -> None:
    if getattr(args, "amd_layers", False) and not switch(ENABLE):
        raise SystemExit(
            f"{FLAG} acts before SGLang parses its arguments, so it cannot be abbreviated or come from a config file. "
            f"Spell it out on the command line, or set {ENABLE}=1."
        )
    if getattr(args, "speculate", False):
        if not switch(ENABLE):
            raise SystemExit(f"{SPECULATE_FLAG} is a flag of the sglang_amd_layers plugin. Add {FLAG}.")
        # SGLang's arguments have no field for it.
        os.environ[SPECULATE] = "1"


def add() -> None:
    HookRegistry.register(f"{_SERVER_ARGS}.add_cli_args", _add_argument, HookType.AFTER)
    HookRegistry.register(f"{_SERVER_ARGS}.from_cli_args", _take_our_flags, HookType.BEFORE)

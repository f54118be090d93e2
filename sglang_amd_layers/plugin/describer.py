"""The child process that describes a model.

It reads a pickled `Request` on standard input, and writes a `Description`, or a `Failure`, as JSON.
"""

import gc
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UserError
from ..processes import private_stdout


def load_sglang(request: Any) -> None:
    from ..machine import assume

    # SGLang picks its platform as it is imported, and must know the machine by then.
    assume(request.machine)
    from sglang.srt.plugins import load_plugins

    load_plugins()


def answer(request: Any) -> str:
    from ..describe.description import Failure, FlagError
    from .dry_launch import describe

    try:
        with tempfile.TemporaryDirectory() as scratch:
            return msgspec.json.encode(describe(request, Path(scratch))).decode()
    except UserError as error:
        return msgspec.json.encode(Failure(str(error), isinstance(error, FlagError))).decode()


def main() -> None:
    # The process lives for seconds. Collecting garbage, and unloading torch at the end, would add several.
    gc.disable()
    replies = private_stdout()
    request = pickle.load(sys.stdin.buffer)
    load_sglang(request)
    print(answer(request), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()

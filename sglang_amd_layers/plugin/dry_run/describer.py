"""The child process that describes a model.

It reads a pickled `Request` on standard input, and writes a `Description`, or a `Failure`, as JSON.
"""

import gc
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, TextIO

import msgspec
import psutil

from ...errors import UserError
from ...utils.limits import MAX_DESCRIBING_GIB
from ...utils.processes import private_stdout


def load_sglang(request: Any) -> None:
    from ...hardware.machine import assume

    # SGLang picks its platform as it is imported, and must know the machine by then.
    assume(request.machine)
    from sglang.srt.plugins import load_plugins

    load_plugins()


def answer(request: Any) -> str:
    from ...preflight.description import Failure, FlagError
    from .dry_launch import describe

    try:
        with tempfile.TemporaryDirectory() as scratch:
            return msgspec.json.encode(describe(request, Path(scratch))).decode()
    except UserError as error:
        return msgspec.json.encode(Failure(str(error), isinstance(error, FlagError))).decode()


def _refuse_past_the_memory_limit(replies: TextIO) -> None:
    from ...preflight.description import refused

    while (memory := psutil.Process().memory_info()).rss - memory.shared < MAX_DESCRIBING_GIB * 2**30:
        time.sleep(0.2)
    why = f"Building this model without weights passed the limit of {MAX_DESCRIBING_GIB} GiB. Check its config's sizes."
    print(msgspec.json.encode(refused(why)).decode(), file=replies)
    os._exit(0)


def main() -> None:
    # The process lives for seconds. Collecting garbage, and unloading torch at the end, would add several.
    gc.disable()
    replies = private_stdout()
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_refuse_past_the_memory_limit, args=[replies], daemon=True).start()
    load_sglang(request)
    print(answer(request), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()

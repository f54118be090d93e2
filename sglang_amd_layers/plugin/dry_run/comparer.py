"""The child process that compares SGLang with transformers.

It reads a config as JSON from each line of standard input, and writes an `Agreement` for it.
"""

import gc
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil
import torch

from ...agreement import seeded
from ...agreement.miniature import Config, miniature
from ...agreement.outputs import Served, judge
from ...agreement.result import AGREES, DIFFERS, NEEDS_A_GPU, NOT_COMPARED, REFUSED, Agreement
from ...errors import UserError, one_line
from ...utils.processes import private_stdout

T = TypeVar("T")
First = Callable[[], None] | None
"""What a test runs on SGLang's side, before all else."""
_MAX_BYTES = 6 * 2**30


def _is_on_the_cpu() -> bool:
    """Only the sweep also compares on a GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") == ""


def forked() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def reference_process() -> Executor:
    """transformers' own, forked before SGLang is loaded, which patches it."""
    reference = forked()
    reference.submit(seeded.prepare).result()
    return reference


def load_sglang() -> None:
    from ...hardware.machine import Machine, assume
    from ...hardware.targets import CPU

    if _is_on_the_cpu():
        # SGLang takes a ROCm torch for an AMD GPU. Our own ops keep to torch, which is quicker than the interpreter.
        torch.version.hip, torch.cuda.is_available = None, lambda: False
        assume(Machine(CPU, CPU, device_name="CPU", interprets_sglang=True))
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from ...stand_ins import interpreting
    from .. import hooks

    if _is_on_the_cpu():
        interpreting.before_the_models()
    # Once, for every fork.
    import_module("sglang.srt.models.registry")
    import_module(".miniature_run", __package__)
    hooks.install_for_a_model()
    if _is_on_the_cpu():
        interpreting.arrange()
    gc.freeze()


class _Ended(Exception):
    """With an `Agreement`. It can be pickled, as not all of the libraries' errors can."""


def _attempt(failure: str, step: Callable[..., T], *args: Any) -> T:
    try:
        return step(*args)
    except UserError as error:
        raise _Ended(Agreement(REFUSED, str(error))) from None
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        last = traceback.extract_tb(error.__traceback__)[-1]
        # It failed inside torch.cuda, or at an `assert x.is_cuda`.
        if "cuda" in f"{Path(last.filename).parent.name} {last.line}" and _is_on_the_cpu():
            raise _Ended(Agreement(NOT_COMPARED, NEEDS_A_GPU)) from None
        raise _Ended(Agreement(NOT_COMPARED, f"{failure} ({one_line(error)})")) from None


def _within_memory(failure: str, step: Callable[..., T], *args: Any) -> T:
    """A size that the miniature has missed then ends in an error, and does not take the host's memory."""
    if _is_on_the_cpu():
        limit = psutil.Process().memory_info().data + _MAX_BYTES
        # The user's own limit may be lower.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    return _attempt(failure, step, *args)


def _in(process: Executor, failure: str, step: Callable[..., T], *args: Any) -> T:
    try:
        return process.submit(_within_memory, failure, step, *args).result()
    except BrokenExecutor:
        raise _Ended(Agreement(NOT_COMPARED, f"{failure} (its process died)")) from None


def _serve(folder: Path, seed: int, first: First) -> list[Served]:
    if first:
        first()
    from .miniature_run import run

    # For SGLang's sockets.
    tempfile.tempdir = str(folder)
    return run(folder, seed)


def _compare_once(config: Config, reference: Executor, folder: Path, seed: int, first: First) -> Agreement:
    _in(reference, "transformers cannot build its miniature", seeded.save, config, folder, seed)
    # SGLang sets a process up for one model.
    with forked() as server:
        served = _in(server, "SGLang cannot run its miniature", _serve, folder, seed, first)
    expected = _in(reference, "transformers cannot run its miniature", seeded.outputs, served)
    error, where = _attempt("the two give results of different shapes", judge, served, expected)
    return Agreement(DIFFERS if where else AGREES, where or "", error)


def compare(config: Config, reference: Executor, first: First = None) -> Agreement:
    with tempfile.TemporaryDirectory() as folder:
        try:
            small = _in(reference, "no miniature can be made of it", miniature, config)
            found = _compare_once(small, reference, Path(folder), 0, first)
            # Rounding can tip a near tie between two experts, but hardly with two sets of weights.
            return _compare_once(small, reference, Path(folder), 1, first) if found.status == DIFFERS else found
        except _Ended as ended:
            return replace(ended.args[0], why=ended.args[0].why.replace(folder, "the miniature"))


def main() -> None:
    replies = private_stdout()
    reference = reference_process()
    load_sglang()
    for line in sys.stdin:
        print(msgspec.json.encode(compare(json.loads(line), reference)).decode(), file=replies)
    reference.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()

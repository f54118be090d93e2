"""What must be settled in a process before SGLang imports its layers."""

import os
from functools import cache
from pathlib import Path

import torch

from ..errors import UserError
from ..hardware.environment import find_ninja, sglang_problem
from ..hardware.libraries import probe
from ..hardware.machine import Machine, detect_anew
from ..server.defaults import use_aiter
from ..settings import USE_AITER, settings, switch
from ..stand_ins import modules as stand_ins
from . import gpus

# SGLang's default is AITER's all-reduce wherever it imports, even with AITER off.
_AITER_SWITCHES = (USE_AITER, "SGLANG_USE_AITER_AR")
_ours: dict[str, str] = {}


def decide_on_aiter() -> None:
    """For the current GPU. What was decided for another is forgotten, and what the user set stays."""
    if _ours:
        for name, _ in _ours.items() & os.environ.items():
            del os.environ[name]
        _ours.clear()
        detect_anew()
    decision = str(int(use_aiter(Machine.detect())))
    _ours.update({name: decision for name in _AITER_SWITCHES if switch(name) is None})
    os.environ.update(_ours | {USE_AITER: decision})
    # No check covers AITER's argmax, which SGLang reports to give an id past the vocabulary for a row of NaN.
    os.environ.setdefault("SGLANG_DISABLE_AITER_GREEDY_SAMPLE", "1")


@cache
def prepare_process() -> str | None:
    """Returns the platform class for SGLang to use, or None to leave it its own choice."""
    settings()
    if problem := sglang_problem():
        raise UserError(problem)
    if (ninja := find_ninja()) and (folder := str(Path(ninja).parent)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    if not torch.cuda.is_available():
        is_sglangs = switch("SGLANG_USE_CPU_ENGINE") and not Machine.detect().hardware.is_gpu
        return None if is_sglangs else "sglang_amd_layers.stand_ins.cpu:CpuPlatform"
    gpus.enter_first()
    if torch.version.hip:
        decide_on_aiter()
        for library in ("aiter", "sgl_kernel"):
            if problem := probe(library).problem:
                stand_ins.install(library, problem)
    return None

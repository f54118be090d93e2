"""What must be settled in a process before SGLang imports its layers."""

import os
from functools import cache

import torch

from ..checks.defaults import use_aiter
from ..checks.environment import sglang_problem
from ..errors import UserError
from ..libraries import probe
from ..machine import Machine
from ..settings import USE_AITER, settings, switch
from . import stand_ins


@cache
def prepare_process() -> str | None:
    """Returns the platform class for SGLang to use, or None to leave it its own choice."""
    settings()
    if problem := sglang_problem():
        raise UserError(problem)
    if not torch.cuda.is_available():
        if Machine.detect().hardware.is_gpu:
            return f"{__package__}.absent_gpu:AbsentGpuPlatform"
        return None if switch("SGLANG_USE_CPU_ENGINE") else f"{__package__}.cpu:CpuPlatform"
    if torch.version.hip:
        os.environ[USE_AITER] = str(int(use_aiter(Machine.detect())))
        for library in ("aiter", "sgl_kernel"):
            if problem := probe(library).problem:
                stand_ins.install(library, problem)
    return None

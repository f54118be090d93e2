"""Compiles the kernels that a call would launch on an AMD GPU, as that call would specialise them, with no GPU."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import Case
from sglang_amd_layers.routing.op import Findings, adopt, is_ours


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: dict[str, Any]
    programs: int
    waves: int
    """In one program."""
    lds_bytes: int
    assembly: str

    def resource(self, name: str) -> int:
        """A number from the code object's metadata, such as "vgpr_count"."""
        return int(re.findall(rf"\.{name}:\s+(\d+)", self.assembly)[0])

    @property
    def spills(self) -> int:
        """Registers, whether they went to scratch memory or, being scalars, to a vector register's lanes."""
        in_scratch = self.resource("private_segment_fixed_size") // 4
        return max(self.resource("vgpr_spill_count"), in_scratch) + self.resource("sgpr_spill_count")


@contextmanager
def compiling_for(machine: Machine) -> Iterator[list[Launch]]:
    """Within this, a launch runs nothing and is added to the list. Triton's interpreter must be off."""
    target = GPUTarget("hip", machine.target.name, machine.target.wave_size)
    # Triton keeps compiled kernels by device, so each target stands for a device of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target.arch, get_current_stream=lambda device: 0
    )
    launches: list[Launch] = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        arguments = dict(zip(function.arg_names, args, strict=False)) | kwargs
        waves, lds_bytes = kernel.metadata.num_warps, kernel.metadata.shared
        programs = math.prod(grid(arguments) if callable(grid) else grid)
        launches.append(Launch(kernel.name, arguments, programs, waves, lds_bytes, kernel.asm["amdgcn"]))

    # Decisions are remembered by a call's facts alone.
    adopt(Findings())
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
        patch("sglang_amd_layers.hardware.machine._detect", lambda device: machine),
    ):
        yield launches


def our_routes(case: Case, machine: Machine) -> list[str]:
    """For each of our libraries, the first of its routes that takes the case."""
    op, call = case.op, case.call()
    first: dict[str, str] = {}
    for route in op.routes.values():
        if is_ours(route.library) and not route.refusal(call, machine):
            first.setdefault(route.library, route.name)
    return list(first.values())

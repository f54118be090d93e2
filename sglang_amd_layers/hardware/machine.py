"""What a route may depend on besides the call: the GPU and its usable libraries."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from ..settings import USE_AITER, switch
from .libraries import NOT_INSTALLED, probe
from .targets import CPU, Target, target_named

# Not for users: it tells a server's processes which GPU to ask about while they import SGLang.
GPU_IN_USE = "SGLANG_AMD_LAYERS_GPU"


@dataclass(frozen=True)
class Machine:
    target: Target
    """The architecture that routes are chosen for."""
    hardware: Target
    """What really runs the kernels. Launch configs and timings belong to this, never to `target`."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The usable libraries, with their versions."""
    unusable: Mapping[str, str] = field(default_factory=dict)
    """Why each of the others is not."""
    device_name: str | None = None
    """None for a GPU that is only described."""
    interpreted: bool = False
    has_sgl_kernel: bool = False
    """On ROCm, whether SGLang's own compiled kernels are there. Without them the plugin stands in."""
    interprets_sglang: bool = False
    """Whether a CPU runs SGLang's Triton kernels under the interpreter, as it does for a miniature."""

    @classmethod
    def for_arch(cls, arch: str, libraries: Iterable[str] | Mapping[str, str] = ()) -> "Machine":
        """A machine that you need not have. `libraries` holds names, or maps them to versions."""
        target = target_named(arch)
        versions = dict(libraries) if isinstance(libraries, Mapping) else dict.fromkeys(libraries, "unknown")
        # AITER comes with SGLang's ROCm image, and so does sgl_kernel.
        return cls(target, target, versions, has_sgl_kernel=target.suits_aiter and "aiter" in versions)

    @classmethod
    def detect(cls, device: torch.device | str | None = None) -> "Machine":
        """The machine behind `device`; by default the current GPU, or the CPU if there is none."""
        if _assumed:
            return _assumed
        device = torch.device(device or default_device())
        if device.type == "meta" or (device.type == "cuda" and device.index is None):
            device = default_device()
        return _detect(device)

    @property
    def is_rocm(self) -> bool:
        """Whether SGLang takes its ROCm code path."""
        return self.target.is_amd and self.hardware.is_gpu

    @property
    def runs_sglangs_kernels(self) -> bool:
        return self.hardware.is_gpu or self.interprets_sglang

    @property
    def needs_stand_ins(self) -> bool:
        return self.is_rocm and not self.has_sgl_kernel

    def pool_dtype(self, asked: torch.dtype) -> torch.dtype:
        """On ROCm, SGLang gives an FP8 KV pool the GPU's own format, whichever was asked for."""
        if not self.target.is_amd or asked not in (torch.float8_e4m3fn, torch.float8_e5m2):
            return asked
        return torch.float8_e4m3fnuz if self.target.fp8_format == "e4m3fnuz" else torch.float8_e4m3fn

    def lacks(self, library: str) -> str | None:
        """Why `library` cannot be used, or None if it can."""
        if library in self.libraries:
            return None
        return f"{library} is unavailable: {self.unusable.get(library, NOT_INSTALLED)}"


_assumed: Machine | None = None


def assume(machine: Machine) -> None:
    """Makes `detect` give this machine, in a process that only describes a model and runs nothing."""
    global _assumed
    _assumed = machine


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def missing_gpu(index: int) -> str | None:
    if 0 <= index < (count := torch.cuda.device_count()):
        return None
    return f"--base-gpu-id {index} names no GPU: {count} can be seen here, counted from 0. Check HIP_VISIBLE_DEVICES."


def detect_anew() -> None:
    """For after a change to AITER's switch."""
    _detect.cache_clear()


@cache
def _detect(device: torch.device) -> Machine:
    target, hardware, name = _identify(device)
    wanted = []
    unusable = {}
    if target.is_amd and switch(USE_AITER) is False:
        unusable["aiter"] = probe("aiter").problem or f"{USE_AITER} is off"
    elif target.is_amd:
        wanted.append("aiter")
    if target.family == "NVIDIA" or target.suits_aiter:
        wanted.append("flashinfer")
    probes = {library: probe(library) for library in wanted}
    libraries = {library: found.version for library, found in probes.items() if found.version}
    unusable |= {library: found.problem for library, found in probes.items() if found.problem}
    has_sgl_kernel = target.is_amd and not probe("sgl_kernel").problem
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Machine(target, hardware, libraries, unusable, name, interpreted, has_sgl_kernel)


def _identify(device: torch.device) -> tuple[Target, Target, str]:
    """The target that torch reports, the one that Triton compiles for, and the device's name."""
    if device.type != "cuda":
        return CPU, CPU, "CPU"
    from triton.runtime import driver

    properties = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        compiled_for = driver.active.get_current_target()
    if compiled_for.backend == "hip":
        hardware = target_named(compiled_for.arch)
        # On RDNA, HIP counts workgroup processors, which hold two CUs each.
        units = properties.multi_processor_count * (2 if hardware.is_rdna else 1)
        hardware = replace(hardware, compute_units=units, wave_size=compiled_for.warp_size)
    else:
        shared_bytes = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        fp8_format = "e4m3fn" if compiled_for.arch >= 89 else None
        units = properties.multi_processor_count
        hardware = Target(f"sm{compiled_for.arch}", "NVIDIA", units, 32, shared_bytes, "mma", fp8_format)
    target = target_named(properties.gcnArchName) if torch.version.hip else hardware
    return (hardware if target.name == hardware.name else target), hardware, properties.name

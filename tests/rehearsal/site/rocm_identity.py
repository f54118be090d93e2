"""Makes SGLang and the plugin see the AMD GPU named in REHEARSE_ARCH, while torch and Triton see the truth.

Only the device's identity is supplied. With no GPU at all, that is enough to import SGLang and resolve its arguments.
"""

import functools
import os
import sys
import types
from pathlib import Path

ARCH = os.environ.get("REHEARSE_ARCH", "")
# A smaller card than the real one, so that several servers can share it with SGLang's default sizing.
MEMORY = int(os.environ.get("REHEARSE_MEMORY_GIB", 0)) * 2**30
# With this, torch also fails past that size, less what a GPU's runtime takes for itself.
ENFORCED = MEMORY - 2**29 if os.environ.get("REHEARSE_ENFORCE_MEMORY") else None
# "total:free" of the host's memory, which the GPU then shares.
HOST_GIB = os.environ.get("REHEARSE_HOST_GIB")
AMD_LAUNCH_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint")


def visible_gpus():
    """How each differs from the plain simulated GPU."""
    gpus = [{"arch": ARCH, "is_integrated": int(bool(HOST_GIB))} | ({"total_memory": MEMORY} if MEMORY else {})]
    if other := os.environ.get("REHEARSE_INTEGRATED_GPU"):
        index, arch = other.split(":")
        gpus.insert(int(index), {"arch": arch, "is_integrated": 1, "total_memory": 2**29})
        if chosen := os.environ.get("HIP_VISIBLE_DEVICES"):
            return [gpus[int(index)] for index in chosen.split(",")]
    return gpus


GPUS = visible_gpus()
current = [0]
"""The current device, after those that it was entered from."""


def index_of(device):
    index = device if isinstance(device, int) else str(device).partition(":")[2]
    return current[-1] if index in ("", -1) else int(index)


def gpu_at(device=None):
    return GPUS[index_of(device) if len(GPUS) > 1 else 0]


def asked_by_sglang():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("sglang")


def answer(owner, name, pretended):
    real = getattr(owner, name)

    @functools.wraps(real)
    def either(*args, **kwargs):
        return (pretended if asked_by_sglang() else real)(*args, **kwargs)

    setattr(owner, name, either)


def patch_torch(torch):
    class Version(types.ModuleType):
        hip = property(lambda self: "7.2.0" if asked_by_sglang() else vars(self)["hip"])
        cuda = property(lambda self: None if asked_by_sglang() else vars(self)["cuda"])

    torch.version.__class__ = Version
    real_properties = torch.cuda.get_device_properties
    # Not torch.cuda.is_available(), which would start the driver in processes that go on to fork.
    has_gpu = os.path.exists("/dev/nvidiactl")  # noqa: PTH110

    def properties(device=None):
        facts = {"name": "Simulated GPU", "multi_processor_count": 48, "total_memory": 80 * 2**30, "is_integrated": 0}
        if has_gpu:
            real = real_properties(device)
            facts = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
        arch = gpu_at(device)["arch"]
        identity = {"gcnArchName": f"{arch}:sramecc+:xnack-", "major": int(arch[3:-2]), "minor": int(arch[-2])}
        address = {"pci_domain_id": 0, "pci_bus_id": 0xC5, "pci_device_id": 0}
        return types.SimpleNamespace(**{"warp_size": 32} | address | facts | identity | gpu_at(device))

    def capability(device=None):
        # Torch's own goes through the module, where the plugin may have put a wrapper.
        wrapper = torch.cuda.get_device_properties
        found = (wrapper if wrapper.__module__.startswith("sglang") else properties)(device)
        return found.major, found.minor

    answer(torch.cuda, "get_device_properties", properties)
    answer(torch.cuda, "get_device_capability", capability)

    def free_and_total(device=None):
        if ENFORCED:
            torch.cuda.set_per_process_memory_fraction(ENFORCED / real_properties(0).total_memory)
        return MEMORY - torch.cuda.memory_reserved(), MEMORY

    if has_gpu and MEMORY:
        answer(torch.cuda, "mem_get_info", free_and_total)
    if not has_gpu and not os.environ.get("REHEARSE_NO_DEVICE"):
        answer(torch.cuda, "is_available", lambda: True)
        answer(torch.cuda, "device_count", lambda: len(GPUS))
        answer(torch.cuda, "current_device", lambda: current[-1])
        answer(torch.cuda, "set_device", lambda device: current.__setitem__(-1, index_of(device)))
        answer(torch.cuda, "get_device_name", lambda device=None: properties(device).name)
        answer(torch.cuda, "mem_get_info", lambda device=None: (properties(device).total_memory,) * 2)
        torch.cuda.device.__enter__ = lambda self: current.append(index_of(self.idx))
        torch.cuda.device.__exit__ = lambda *error: current.__delitem__(-1)


def patch_triton(triton):
    from triton.backends.compiler import GPUTarget

    if not os.path.exists("/dev/nvidiactl"):  # noqa: PTH110

        def target():
            return GPUTarget("hip", gpu_at()["arch"], 64 if gpu_at()["arch"].startswith("gfx9") else 32)

        triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=target, get_benchmarker=lambda: None))
        return
    run = triton.JITFunction.run

    def run_without_amd_options(self, *args, **kwargs):
        for option in AMD_LAUNCH_OPTIONS:
            if option in kwargs and option not in self.arg_names:
                del kwargs[option]
        return run(self, *args, **kwargs)

    triton.JITFunction.run = run_without_amd_options


def give_the_cpu_a_target(machine):
    """For a CPU server whose layers are routed as on REHEARSE_ROUTES_ONLY. SGLang itself sees only the CPU."""
    machine._identify = lambda device: (machine.target_named(os.environ["REHEARSE_ROUTES_ONLY"]), machine.CPU, "CPU")


def patch_psutil(psutil):
    if HOST_GIB:
        total, free = (int(gib) * 2**30 for gib in HOST_GIB.split(":"))
        real = psutil.virtual_memory()
        answer(psutil, "virtual_memory", lambda: real._replace(total=total, available=free))


def move_sysfs(gpus):
    gpus._PCI_DEVICES = Path(os.environ.get("REHEARSE_PCI_DEVICES", "/nonexistent"))


PATCHES = {
    "torch": patch_torch,
    "triton": patch_triton,
    "psutil": patch_psutil,
    "sglang_amd_layers.plugin.gpus": move_sysfs,
}

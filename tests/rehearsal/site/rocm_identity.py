"""Makes SGLang and the plugin see the AMD GPU named in REHEARSE_ARCH, while torch and Triton see the truth.

Only the device's identity is supplied. With no GPU at all, that is enough to import SGLang and resolve its arguments.
"""

import contextlib
import functools
import os
import sys
import types

ARCH = os.environ.get("REHEARSE_ARCH", "")
CAPABILITY = (int(ARCH[3:-2] or 0), int(ARCH[-2:-1] or 0))
# A smaller card than the real one, so that several servers can share it with SGLang's default sizing.
MEMORY = int(os.environ.get("REHEARSE_MEMORY_GIB", 0)) * 2**30
# With this, torch also fails past that size, less what a GPU's runtime takes for itself.
ENFORCED = MEMORY - 2**29 if os.environ.get("REHEARSE_ENFORCE_MEMORY") else None
AMD_LAUNCH_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint")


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
        identity = {"gcnArchName": f"{ARCH}:sramecc+:xnack-", "major": CAPABILITY[0], "minor": CAPABILITY[1]}
        identity["total_memory"] = MEMORY or facts["total_memory"]
        return types.SimpleNamespace(**{"warp_size": 32} | facts | identity)

    answer(torch.cuda, "get_device_properties", properties)
    answer(torch.cuda, "get_device_capability", lambda device=None: CAPABILITY)

    def free_and_total(device=None):
        if ENFORCED:
            torch.cuda.set_per_process_memory_fraction(ENFORCED / real_properties(0).total_memory)
        return MEMORY - torch.cuda.memory_reserved(), MEMORY

    if has_gpu and MEMORY:
        answer(torch.cuda, "mem_get_info", free_and_total)
    if not has_gpu and not os.environ.get("REHEARSE_NO_DEVICE"):
        answer(torch.cuda, "is_available", lambda: True)
        answer(torch.cuda, "device_count", lambda: 1)
        answer(torch.cuda, "current_device", lambda: 0)
        answer(torch.cuda, "get_device_name", lambda device=None: properties().name)
        answer(torch.cuda, "mem_get_info", lambda device=None: (properties().total_memory,) * 2)
        torch.cuda.device.__enter__ = contextlib.nullcontext().__enter__
        torch.cuda.device.__exit__ = lambda *error: None


def patch_triton(triton):
    from triton.backends.compiler import GPUTarget

    if not os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
        target = GPUTarget("hip", ARCH, 64 if ARCH.startswith("gfx9") else 32)
        triton.runtime.driver.set_active(
            types.SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)
        )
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


PATCHES = {"torch": patch_torch, "triton": patch_triton}

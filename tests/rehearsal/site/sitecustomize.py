"""Runs in every Python process that has this folder on its path, and installs the doubles that a test asked for."""

import atexit
import gc
import importlib.util
import os
import sys
from types import SimpleNamespace


class AfterImport:
    """Patches a module as soon as it has been imported, so that processes which never need it stay quick."""

    def __init__(self):
        self.patches = {}

    def find_spec(self, name, path=None, target=None):
        if name not in self.patches:
            return None
        patch = self.patches.pop(name)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), patch(module))
        # A look-up that is not followed by an import must not use the patch up.
        self.patches[name] = patch
        return spec


hooks = AfterImport()
sys.meta_path.insert(0, hooks)

if os.environ.get("COLLECT_RARELY"):
    # Each of a server's processes imports SGLang, and garbage collection takes a fifth of that time or more.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
if os.environ.get("REHEARSE_ARCH"):
    import rocm_identity

    hooks.patches |= rocm_identity.PATCHES
if os.environ.get("REHEARSE_ROUTES_ONLY"):
    import rocm_identity

    hooks.patches["sglang_amd_layers.hardware.machine"] = rocm_identity.give_the_cpu_a_target
if os.environ.get("CALL_LOG"):
    import call_log

    hooks.patches |= call_log.PATCHES
if os.environ.get("INTERPRET_HYBRIDS"):
    import interpreted_hybrids

    hooks.patches |= interpreted_hybrids.PATCHES
if os.environ.get("EVERY_DRAFT_LENGTH"):
    import every_length

    hooks.patches |= every_length.PATCHES
if os.environ.get("NOTHING_TO_PIN"):
    runtime = SimpleNamespace(cudaHostRegister=lambda *args: 0)
    hooks.patches["torch.cuda"] = lambda cuda: setattr(cuda, "cudart", lambda: runtime)
if os.environ.get("PLANTED_FAULT"):
    import planted_faults

    hooks.patches |= planted_faults.FAULTS[os.environ["PLANTED_FAULT"]]

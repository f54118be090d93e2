"""The real describing process, kept alive and forked for each request, which saves importing SGLang again."""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import torch

from sglang_amd_layers.plugin.dry_run import describer
from sglang_amd_layers.preflight import ask
from sglang_amd_layers.settings import CACHE, settings
from sglang_amd_layers.utils.processes import private_stdout

_READ_AT_IMPORT = ("SGLANG_", "REHEARSE_", "PYTHONPATH", "CUDA_", "PLANTED_")
_run_unforked = ask._run_child


def exchange(process, request):
    pickle.dump((request, os.environ.get(CACHE, ""), Path.cwd()), process.stdin)
    process.stdin.flush()
    return process.stdout.readline().strip(), "see the captured output"


class Describers(ExitStack):
    """Stands in for `ask._run_child`. It keeps the last few processes, each for one kind of host."""

    def __init__(self):
        super().__init__()
        self.running = {}

    def __call__(self, request):
        if request.machine.device_name and torch.cuda.is_available():
            return _run_unforked(request)  # A process that has seen a GPU cannot fork.
        env = ask.child_environment(request)
        host = sorted(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT) and item[0] != CACHE)
        key = str(host), request.machine.hardware.is_gpu
        if key not in self.running:
            if len(self.running) == 3:
                self.running.pop(next(iter(self.running))).stdin.close()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.running[key] = self.enter_context(subprocess.Popen([sys.executable, "-P", __file__], env=env, **pipes))
        process = self.running[key] = self.running.pop(key)
        return exchange(process, request)


def serve():
    replies, is_loaded = private_stdout(), False
    while sys.stdin.buffer.peek(1):
        request, os.environ[CACHE], folder = pickle.load(sys.stdin.buffer)
        if not is_loaded:
            describer.load_sglang(request)
            import sglang_amd_layers.plugin.dry_run.dry_launch  # noqa: F401

            is_loaded = True
        if os.fork() == 0:
            try:
                os.chdir(folder)
                settings.cache_clear()
                sys.modules["sglang_amd_layers.hardware.machine"].assume(request.machine)
                print(describer.answer(request), file=replies)
            except BaseException:
                traceback.print_exc()
                print(file=replies)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    serve()

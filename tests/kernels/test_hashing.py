"""The checks and the server are separate processes, which share Triton's cache."""

import gc
import json
import os
import subprocess
import sys

import triton

from sglang_amd_layers.ops import all_ops
from tests.support import ROOT, launched_kernels


def keys_when_launched_in(order):
    """name -> (the key that it had before any launch, the one that a launch takes)"""
    command = [sys.executable, "-m", "tests.kernels.test_hashing", *order]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.run(command, env=env, cwd=ROOT, capture_output=True, check=True).stdout)


def test_a_kernels_key_does_not_depend_on_which_ran_first():
    names = sorted(launched_kernels())
    forwards, backwards = keys_when_launched_in(names), keys_when_launched_in(names[::-1])
    # Only Triton 3.6 and 3.7 can fail the first of these.
    assert {name: key for name, (_, key) in forwards.items()} == {name: key for name, (_, key) in backwards.items()}
    assert names and [forwards[name][0] for name in names] == [forwards[name][1] for name in names]


if __name__ == "__main__":
    all_ops()
    kernels = {kernel.__name__: kernel for kernel in gc.get_objects() if type(kernel) is triton.JITFunction}
    print(json.dumps({name: (kernels[name].hash, kernels[name].cache_key) for name in sys.argv[1:]}))

import json
import os
import subprocess
import sys

import pytest

from tests.rehearsal.hosts import QWEN3_8B
from tests.support import DOUBLES, ROOT


@pytest.fixture(scope="session")
def start():
    env = os.environ | {"TRITON_INTERPRET": "0", "SGLANG_AMD_LAYERS_SKIP_CHECK": "1"}
    with subprocess.Popen(
        [sys.executable, ROOT / "tests/rehearsal/start_up.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=env,
    ) as forker:

        def run(arch, aiter=None, *flags, plugin=("--amd-layers",), argv=None, probes=(), image=(), **variables):
            path = [str(ROOT / "tests/rehearsal/site"), *([str(DOUBLES / aiter)] if aiter else [])]
            flags = [*plugin, "--model-path", QWEN3_8B, *flags]
            scenario = {
                "env": {"REHEARSE_ARCH": arch, **variables},
                "path": [*path, *map(str, image)],
                "flags": flags,
                "argv": flags if argv is None else argv,
                "probes": probes,
            }
            print(json.dumps(scenario), file=forker.stdin, flush=True)
            return json.loads(forker.stdout.readline())

        yield run

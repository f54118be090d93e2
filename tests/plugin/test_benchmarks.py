"""Processes in which SGLang loads no general plugin."""

import json
import os
import subprocess
import sys

import pytest

from tests import checkpoints
from tests.rehearsal.site import call_log
from tests.servers import NO_INTERPRETER, ON_THE_CPU, simulated_gpu
from tests.support import doubled

ON = {"SGLANG_AMD_LAYERS": "1"}
CPU = doubled(**NO_INTERPRETER, SGLANG_CPU_OMP_THREADS_BIND="0|1")
SIMULATED = pytest.mark.gpu, pytest.mark.full


@pytest.mark.parametrize(
    "module, flags, env, route",
    [
        pytest.param("model_batch", [], doubled(**NO_INTERPRETER) | ON, "torch", marks=[ON_THE_CPU, pytest.mark.full]),
        pytest.param("one_batch", ["--amd-layers", "--tp", "2"], CPU, "torch", marks=[ON_THE_CPU, pytest.mark.full]),
        pytest.param("model_batch", [], simulated_gpu("gfx1100", **ON), "triton", marks=SIMULATED),
        pytest.param("model_batch", [], simulated_gpu("gfx950", "strict", **ON), "aiter", marks=SIMULATED),
    ],
    ids=["cpu", "two ranks", "gfx1100", "gfx950"],
)
def test_an_offline_benchmark_runs_our_layers(tmp_path, module, flags, env, route):
    # It draws its tokens from the first 10,000.
    model = checkpoints.seeded(tmp_path / "model", vocab_size=10112)
    sizes = "--batch-size", "2", "--input-len", "8", "--output-len", "3"
    command = [sys.executable, "-m", f"sglang.benchmark.{module}", "--model-path", model, *sizes, *flags]
    (calls := tmp_path / "calls").mkdir()
    env = os.environ | env | {"CALL_LOG": str(calls)}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert ["rms_norm", route] in (line.split()[:2] for line in result.stderr.splitlines()), result.stderr
    assert json.loads((tmp_path / "result.jsonl").read_text())["median_decode_latency"] > 0
    assert all(any(op in call for call in call_log.read(calls, "call")) for op in ("rms_norm", "linear"))

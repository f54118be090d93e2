"""The serving benchmark from end to end, on a small model. A fault in it would otherwise show only on a GPU."""

import json
import os
import sys

import pytest

from benchmark.report import serving_sections
from benchmark.serving import __main__ as serving
from tests.configs import QWEN3_8B
from tests.quantized_checkpoints import QUANTIZERS
from tests.servers import NO_INTERPRETER, ON_THE_CPU
from tests.support import ROOT

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@pytest.mark.parametrize("batch", [(16, 32), (8, 1200)], ids=["too many requests", "too many tokens"])
def test_a_batch_that_would_run_in_turns_is_not_timed(batch):
    state = {"effective_max_running_requests_per_dp": 15, "memory_usage": {"token_capacity": 10_000}}
    serving.require_room(state, [(15, 512), (1, 9000)])
    with pytest.raises(SystemExit, match=f"too few for {batch[0]} x {batch[1]}"):
        serving.require_room(state, [(1, 32), batch])


@ON_THE_CPU
@pytest.mark.full
def test_the_benchmark_times_a_server_and_sglang_s_client(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B | SMALL))
    monkeypatch.setattr(serving, "QWEN3_8B", tmp_path)
    monkeypatch.setattr(serving, "BATCHES", ((1, 64), (8, 16)))
    monkeypatch.chdir(ROOT)
    # SGLang's client imports datasets, which is installed with the quantizers.
    monkeypatch.syspath_prepend(QUANTIZERS)
    monkeypatch.setenv("PYTHONPATH", str(QUANTIZERS), prepend=os.pathsep)
    for name, value in NO_INTERPRETER.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(serving, "unwind_on_sigterm", lambda: None)
    output = tmp_path / "serving.json"
    monkeypatch.setattr(sys, "argv", ["serving", "--output", str(output), "--arms", "default", "--repeats", "1"])

    serving.main()

    results = json.loads(output.read_text())["results"]
    arm = results["default"]
    assert [batch["shape"] for batch in arm["batches"]] == ["1 x 64", "8 x 16"]
    assert all(batch["decode_step_ms"] > 0 for batch in arm["batches"])
    assert "rms_norm: torch" in arm["routes"]
    assert all(arm["client"][lengths][metric] > 0 for lengths in ("fixed", "mixed") for metric in serving.METRICS)
    assert "| default | mixed |" in serving_sections(results)

"""The comparison on a user's machine: in the verdict, `doctor`, `report` and a first start."""

import json

import pytest

from sglang_amd_layers.preflight import comparison
from sglang_amd_layers.server.launch import ServerFailed
from sglang_amd_layers.settings import SKIP_COMPARISON
from tests import checkpoints, configs
from tests.preflight.test_verdict import explain
from tests.servers import NO_INTERPRETER, ON_THE_CPU, in_process, serve

pytestmark = [ON_THE_CPU, pytest.mark.usefixtures("forked_describer")]
COMPARING = "Comparing a miniature"
# SGLang passes over attention_factor.
MISREAD = {
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024,
        "attention_factor": 1.3,
    }
}  # fmt: skip


@pytest.fixture(autouse=True)
def comparing(monkeypatch):
    monkeypatch.delenv(SKIP_COMPARISON)


@pytest.mark.parametrize("model", ["Qwen3-8B", "Qwen3.5-9B", "Gemma-3-4B", "Devstral-Small-2", "Nemotron-3-Nano"])
def test_the_verdict_on_a_covered_config(tmp_path, model):
    result = in_process("explain", "--model", configs.write(tmp_path, model), "--arch", "gfx1100")
    assert "agrees with transformers" in result.output


def test_the_verdict_heeds_overrides_and_says_what_is_not_compared(tmp_path):
    words = "serve", configs.write(tmp_path), "--dry-run", "--arch", "gfx1100"
    result = in_process(*words, "--json-model-override-args", json.dumps(MISREAD))
    assert result.exit_code == 0 and "not compared with transformers: the sweep has no config like it" in result.output


def test_doctor_finds_a_mismatch_and_the_plan_keeps_it(tmp_path, monkeypatch):
    model = checkpoints.seeded(tmp_path, "llama", **MISREAD)
    monkeypatch.setattr("sglang_amd_layers.cli.doctor.check_routes", lambda *args: [])
    result = in_process("doctor", "--model", model, "--json")
    (why,) = json.loads(result.stdout)["verdict"]["why"]
    assert result.exit_code == 1 and "from position 1 of a prefill, before layer 0's mlp" in why
    assert explain(model, None)["verdict"]["why"] == [why]
    monkeypatch.setattr(comparison, "COMMAND", ("false",))
    assert in_process("doctor", "--model", model).exit_code == 1 and not explain(model, None)["verdict"]["starts"]
    monkeypatch.setenv(SKIP_COMPARISON, "1")
    assert explain(model, None)["verdict"]["starts"]


@pytest.mark.parametrize("code, why", [("exit(3)", "exit code 3"), ("import time; time.sleep(60)", "took too long")])
def test_a_comparison_that_fails_is_no_refusal(tmp_path, monkeypatch, code, why):
    monkeypatch.setattr(comparison, "COMMAND", (comparison.COMMAND[0], "-c", code))
    monkeypatch.setattr("sglang_amd_layers.cli.doctor.check_routes", lambda *args: [])
    result = in_process("doctor", "--model", checkpoints.seeded(tmp_path, "llama", **MISREAD), "--timeout", 1, "--json")
    verdict = json.loads(result.stdout)["verdict"]
    assert verdict["starts"] and verdict["agreement"]["status"] == "not compared" and why in verdict["agreement"]["why"]


def log_of_a_start(model, log):
    with serve(model, "--skip-server-warmup", log=log, env=NO_INTERPRETER):
        return log.read_text()


@pytest.mark.full
def test_only_the_first_start_compares(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "llama", a_new_key=True)
    first, second = (log_of_a_start(model, tmp_path / name) for name in ("first.log", "second.log"))
    assert COMPARING in first and COMPARING not in second
    assert "agrees with transformers" in first and "agrees with transformers" in second


@pytest.mark.full
def test_a_covered_config_is_not_compared_again(tmp_path):
    log = log_of_a_start(checkpoints.seeded(tmp_path / "model", "qwen3"), tmp_path / "log")
    assert COMPARING not in log and "agrees with transformers" in log


@pytest.mark.full
def test_a_mismatch_stops_the_start_and_the_next_before_it_loads(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "llama", **MISREAD)
    for log in (tmp_path / "first.log", tmp_path / "second.log"):
        with pytest.raises(ServerFailed):
            log_of_a_start(model, log)
        assert "from position 1 of a prefill, before layer 0's mlp" in log.read_text()
        assert ("Load weight" in log.read_text()) == (log.name == "first.log")

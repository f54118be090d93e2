"""`sglang-amd validate` on real servers: it passes a sound plugin, and fails and names a faulty layer."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import checkpoints, quantized_checkpoints
from tests.damage import Checkpoint
from tests.released.stored import assert_keeps_the_format
from tests.servers import NO_INTERPRETER, ON_THE_CPU, PROBLEMS, cli, smollm_folder
from tests.support import doubled
from tests.vision_checkpoints import seeded_with_a_tower

pytestmark = [ON_THE_CPU, pytest.mark.full]
SHORT = ["--data-path", PROBLEMS, "--num-shots", 2, "--num-questions", 8, "--margin", 50, "--chunked-prefill-size", 512]


def validate(model, folder, *flags, **variables):
    result = cli(
        "validate", model, *SHORT, "--output", folder, "--json", *flags, env=doubled(**NO_INTERPRETER, **variables)
    )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert report == json.loads((folder / "report.json").read_text())
    return result.returncode, report, {check["name"]: check["verdict"] for check in report["checks"]}


def test_a_model_with_a_tower_is_judged_and_its_prompts_cross_its_lengths(tmp_path):
    model = Checkpoint(seeded_with_a_tower(tmp_path / "source", "mistral3"), tmp_path / "model")
    model.config["text_config"]["rope_parameters"] |= {"original_max_position_embeddings": 2048, "factor": 2.0}
    flags = "--dtype", "float32", "--max-new-tokens", 4, "--mm-attention-backend", "sdpa"
    code, report, verdicts = validate(model.save(), tmp_path / "out", *flags)
    assert code == 0 and verdicts["log-probability drift"] == "passed"
    assert "With a long prompt, passed. From transformers" in str(report["checks"])
    chunks = re.findall(r"#new-token: (\d+)", (tmp_path / "out" / "ours.log").read_text())
    assert "512 512 512 512 199" in " ".join(chunks)


def test_smollm_passes(tmp_path):
    flags = "--dtype", "float32", "--max-new-tokens", 32, "--min-accuracy", 0.1, "--api-key", "sk-not-for-print"
    code, report, verdicts = validate(smollm_folder(), tmp_path, *flags)
    assert not [path for path in tmp_path.iterdir() if "sk-not-for-print" in path.read_text()]
    assert verdicts == dict.fromkeys(["floor", "paired test", "log-probability drift", "routes ran"], "passed")
    assert_keeps_the_format("validate", report)
    assert code == 0 and report["versions"]["sglang"] == "1.0.1"
    assert report["arms"]["stock"]["ranks"][0]["hooks"] == []
    assert "rms_norm: torch" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    "fault, hook, dtype",
    [
        ("norm", "norm", "bfloat16"),
        ("attention", "attention", "float16"),
        ("prefix", "attention", "float16"),
        ("qk_rope", "qk_rope", "float16"),
    ],
)
def test_a_planted_fault_fails_and_is_named(tmp_path, fault, hook, dtype):
    model = checkpoints.seeded(tmp_path / "model")
    # These three hooks only, which saves starting a server to clear each of the others.
    others = {"SGLANG_AMD_LAYERS_STOCK": "linear,lm_head,fp8,int,stand_ins,router,experts,linear_attention"}
    # All the short prompts fit in one such chunk, so none of them has a prefix.
    flags = "--dtype", dtype, "--max-new-tokens", 12, "--chunked-prefill-size", 2048
    code, report, verdicts = validate(model, tmp_path / "out", *flags, PLANTED_FAULT=fault, **others)
    assert (code, verdicts["log-probability drift"], report["hook_at_fault"]) == (1, "failed", hook)
    assert "With a cached prefix, failed. From transformers" in report["checks"][2]["detail"]


def test_a_model_whose_every_logit_is_nan_fails(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    weights = load_file(f"{model}/model.safetensors")
    # In a matrix, since the audit would stop the start for one in a norm or a scale.
    weights["model.layers.0.mlp.down_proj.weight"][3, 0] = torch.nan
    save_file(weights, f"{model}/model.safetensors", {"format": "pt"})
    code, report, verdicts = validate(model, tmp_path / "out", "--max-new-tokens", 4)
    assert (code, verdicts["log-probability drift"], report["hook_at_fault"]) == (1, "failed", None)
    assert "suspect the checkpoint" in report["checks"][2]["detail"]


@pytest.mark.parametrize("name, stock_hooks", [("awq", []), ("compressed-mixed", ["experts", "fp8", "int"])])
def test_a_quantized_checkpoint_is_held_to_its_own_weights(tmp_path, name, stock_hooks):
    """SGLang's own layers serve the first, and cannot serve the second."""
    model, _ = quantized_checkpoints.pair(name)
    code, report, _ = validate(model, tmp_path, "--max-new-tokens", 8, SGLANG_API_KEY="sk-not-for-print")
    assert "'api_key': '<redacted>'" in (tmp_path / "ours.log").read_text()
    assert report["checks"][0]["verdict"] == "not judged" and "--min-accuracy" in report["checks"][0]["detail"]
    assert code == 0 and "From transformers" in report["checks"][2]["detail"]
    assert sorted(report["arms"]["stock"]["ranks"][0]["hooks"]) == stock_hooks
    assert any("the stock server kept" in note for note in report["notes"]) == bool(stock_hooks)


def test_without_transformers_the_stock_server_borrows_no_layer(tmp_path):
    """Nothing would then judge the borrowed ones."""
    model, _ = quantized_checkpoints.pair("compressed-mixed")
    result = cli("validate", model, *SHORT, "--no-transformers", "--output", tmp_path, env=NO_INTERPRETER)
    assert result.returncode == 2 and [path.name for path in tmp_path.glob("*.log")] == ["stock.log"]


def test_a_plugin_that_did_not_load_fails(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    flags = "--attention-backend", "torch_native", "--max-new-tokens", 4
    code, _, verdicts = validate(model, tmp_path / "out", *flags, PLANTED_FAULT="not loaded")
    assert (code, verdicts["routes ran"], verdicts["log-probability drift"]) == (1, "failed", "passed")


def test_a_server_that_dies_shows_the_end_of_its_log(tmp_path):
    result = cli("validate", checkpoints.seeded(tmp_path / "model"), *SHORT, "--no-such-key", "sk-typed", cwd=tmp_path)
    assert result.returncode == 2 and "unrecognized arguments: --no-such-key ***" in result.stderr
    assert "sk-typed" not in next(tmp_path.rglob("stock.log")).read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "terminated"])
def test_nothing_outlives_an_interruption(tmp_path, stop):
    model = checkpoints.seeded(tmp_path / "model")
    command = [sys.executable, "-m", "sglang_amd_layers.cli", "validate", model, *map(str, SHORT)]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | NO_INTERPRETER, **restore) as process:
        while len(started := psutil.Process(process.pid).children(recursive=True)) < 4:
            assert process.poll() is None
            time.sleep(0.5)
        process.send_signal(stop)
    assert process.returncode == 128 + stop
    _, alive = psutil.wait_procs(started, timeout=5)
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]

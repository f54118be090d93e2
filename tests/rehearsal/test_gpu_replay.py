"""The check of the decode graphs at a server's start, on a simulated GPU."""

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints
from tests.rehearsal.test_production import assert_greedy, write_adapter
from tests.servers import serve, simulated_gpu, token_prompts

pytestmark = SIMULATED = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
CHECKED, EAGER = "the decode graphs replay as they run eagerly", "serving eagerly"
PROMPTS = token_prompts(3, 40, 90)
# A decode step is logged, and whether it was a graph's.
EVERY_STEP = "--decode-log-interval", "1"


def radeon(model, *flags, folder, running=4, graphs=(1, 2, 4), arch="gfx1100", aiter=None, **variables):
    """With few graphs and no check of the kernels, which other tests cover."""
    sizes = ["--max-total-tokens", "8192", "--max-running-requests", str(running)]
    sizes += ["--cuda-graph-bs-decode", *map(str, graphs)]
    env = simulated_gpu(arch, aiter, SGLANG_AMD_LAYERS_SKIP_CHECK="1", **variables)
    return serve(model, *flags, *sizes, log=folder / "server.log", env=env)


def test_one_wrong_graph_has_the_server_run_eagerly_and_say_so(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "qwen3_5")
    with radeon(model, *EVERY_STEP, folder=tmp_path, PLANTED_FAULT="stale replay") as server:
        assert server.error(load_reference(model), PROMPTS).within(DRIFT_BOUNDS["float16"])
    log = server.log.read_text()
    assert EAGER in log and "graph for a batch of 4 replays other results" in log and CHECKED not in log
    assert "cuda graph: False" in log and "cuda graph: True" not in log


def test_a_wrong_graph_under_speculation(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", model, *EVERY_STEP]
    with radeon(model, *flags, folder=tmp_path, PLANTED_FAULT="stale replay") as server:
        sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
        replies = server.post("/generate", input_ids=PROMPTS, sampling_params=sampling).json()
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert_greedy(load_reference(model), prompt + reply["output_ids"], 16)
    assert EAGER in server.log.read_text() and "cuda graph: True" not in server.log.read_text()


@pytest.mark.parametrize(
    "family, flags",
    [("qwen3_5_moe", []), ("deepseek_v3", []), ("gemma3", ["--page-size", "16"])],
    ids=["hybrid with experts", "MLA with experts", "windows and pages"],
)
def test_sound_graphs_are_kept_and_the_check_leaves_no_trace(tmp_path, family, flags):
    model = checkpoints.seeded(tmp_path / "model", family)
    if family != "gemma3":
        # Every token takes every expert, so that no near tie adds to the drift.
        experts = 6 if family == "qwen3_5_moe" else 12
        checkpoints.change_config(tmp_path / "model", num_experts_per_tok=experts, topk_group=4)
    with radeon(model, *flags, *EVERY_STEP, folder=tmp_path) as server:
        assert server.error(load_reference(model), PROMPTS).within(DRIFT_BOUNDS["float16"])
    log = server.log.read_text()
    # An idle SGLang counts its pools, and stops if a slot is missing.
    assert CHECKED in log and "cuda graph: True" in log and "memory leak" not in log


def assert_graphs_serve(model, *flags, **options):
    with radeon(model, *flags, *EVERY_STEP, **options) as server:
        server.post("/generate", input_ids=PROMPTS, sampling_params={"max_new_tokens": 8, "ignore_eos": True})
    assert CHECKED in server.log.read_text() and "cuda graph: True" in server.log.read_text()


def test_no_false_alarm_on_dummy_weights(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "qwen3_5_moe", torch.bfloat16)
    assert_graphs_serve(model, "--load-format", "dummy", folder=tmp_path)


def test_no_false_alarm_with_lora(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    write_adapter(tmp_path / "adapter", load_reference(model))
    lora = "--lora-paths", f"tuned={tmp_path / 'adapter'}", "--max-lora-chunk-size", "128"
    assert_graphs_serve(model, *lora, folder=tmp_path)


def test_no_false_alarm_on_aiters_backend(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, head_dim=128)
    assert_graphs_serve(model, "--attention-backend", "aiter", folder=tmp_path, arch="gfx942", aiter="strict")

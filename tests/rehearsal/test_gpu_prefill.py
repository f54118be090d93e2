"""The prefill graphs that a server gets by default, on a simulated GPU."""

import json
import re
from pathlib import Path

import pytest

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference, reference_traces
from sglang_amd_layers.server.defaults import PREFILL_GRAPHS
from tests import checkpoints
from tests.rehearsal.test_gpu_replay import SIMULATED, radeon
from tests.servers import serve, simulated_gpu, token_prompts
from tests.serving.test_images import assert_sees_the_image
from tests.vision_checkpoints import seeded_with_a_tower
from tests.within import compiled_kernels

pytestmark = SIMULATED
CHECKED, EAGER = "the prefill graphs replay as they run eagerly", "serving prompts eagerly"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gpt_oss", "qwen3_5", "qwen3_5_moe")
BOUND = DRIFT_BOUNDS["float16"]


def replayed(server):
    """For each of the prefill steps that began once the server was ready: whether a graph ran it."""
    served = server.log.read_text().partition("fired up")[2]
    return [ran == "True" for ran in re.findall(r"Prefill batch.* graph: (\w+)", served)]


def drift_after_a_cached_prefix(server, reference):
    """A hybrid keeps a state only at whole chunks of 64, so 256 of these 300 tokens can be reused."""
    prefix, added = token_prompts(300, 21)
    server.post("/generate", input_ids=prefix, sampling_params={"max_new_tokens": 1})
    options = parity._options(12) | {"logprob_start_len": len(prefix)}
    meta = server.post("/generate", input_ids=prefix + added, **options).json()["meta_info"]
    assert meta["cached_tokens"] >= 256
    traces = [parity._trace(meta, prefix)]
    return parity.drift(traces, reference_traces(reference, traces))


@pytest.mark.parametrize("family", FAMILIES)
def test_short_prompts_are_replayed_and_agree_with_transformers(tmp_path, family):
    model = checkpoints.seeded(tmp_path / "model", family)
    if family in ("qwen3_moe", "gpt_oss", "qwen3_5_moe"):
        # Every token takes every expert, so that no near tie adds to the drift.
        checkpoints.change_config(tmp_path / "model", num_experts_per_tok=6)
    (architecture,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    (kind,) = (kind for kind, architectures in PREFILL_GRAPHS.items() if architecture in architectures)
    reference = load_reference(model).cuda()
    with radeon(model, folder=tmp_path) as server:
        for lengths in ((3, 40, 90), (2,), (200,), (512,)):
            assert server.error(reference, token_prompts(*lengths)).within(BOUND)
        assert drift_after_a_cached_prefix(server, reference).within(BOUND)
        assert len(replayed(server)) >= 6 and all(replayed(server))
        assert server.error(reference, token_prompts(513)).within(BOUND) and not replayed(server)[-1]
    log = server.log.read_text()
    assert CHECKED in log and f"backend={kind}, num_tokens" in log and "memory leak" not in log
    assert ("inside breakable prefill CUDA graphs: on" in log) == family.startswith("qwen3_5")


def test_a_hybrid_with_its_tower(tmp_path):
    model = seeded_with_a_tower(tmp_path / "model", "qwen3_5")
    with radeon(model, "--mm-attention-backend", "triton_attn", folder=tmp_path) as server:
        assert_sees_the_image(server, model, "qwen3_5")
        assert all(replayed(server)) and replayed(server)
    assert CHECKED in server.log.read_text()


def test_a_wrong_graph_leaves_prompts_to_eager_code_and_the_decode_graphs_on(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    with radeon(model, "--decode-log-interval", "1", folder=tmp_path, PLANTED_FAULT="stale prefill") as server:
        assert server.error(load_reference(model), token_prompts(60)).within(BOUND)
        assert replayed(server) and not any(replayed(server))
    log = server.log.read_text()
    assert EAGER in log and "graph for 64 tokens replays other results" in log
    assert re.search("Decode batch.* graph: True", log)


@pytest.mark.parametrize("family", ["awq", "qwen3_5_moe"])
def test_no_kernel_compiles_once_the_server_is_ready(tmp_path, family):
    model = checkpoints.seeded_awq(tmp_path)[0] if family == "awq" else checkpoints.seeded(tmp_path / "model", family)
    env = simulated_gpu("gfx1100", TRITON_CACHE_DIR=str(tmp_path / "triton"))
    flags = "--max-total-tokens", "16384", "--max-running-requests", "12"
    ways = {"temperature": 0}, {"top_p": 0.9, "sampling_seed": 1}, {"min_p": 0.1, "repetition_penalty": 1.2}
    with serve(model, *flags, log=tmp_path / "server.log", env=env) as server:
        before = compiled_kernels(env)
        for lengths in ((5,), (33,), (77, 2), (1, 1, 1), (1000,), (2048,), (30,) * 7, (64,) * 12, (900, 13, 250, 1)):
            for sampling in ways:
                prompts, sampling = token_prompts(*lengths), sampling | {"max_new_tokens": 5, "ignore_eos": True}
                server.post("/generate", input_ids=prompts, sampling_params=sampling)
        assert server.routes()["draw_tokens"] == server.routes()["penalize"] == {"triton"}
    assert before and sorted(name for name, _ in compiled_kernels(env) - before) == []

"""GGUF files through the real server, against llama.cpp's logits on the same weights, and against transformers."""

import numpy as np
import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests.gguf_models import MODELS, REAL, random_gguf, with_logprobs
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, simulated_gpu, token_prompts
from tests.serving.test_quantized import STRICT
from tests.serving.test_speculation import SAVING_STATES, speculate
from tests.speculating import assert_greedy_is_right
from tests.support import doubled

# SGLang has these only as Triton kernels.
INTERPRETED = ("qwen3_5", "gemma4")
# llama.cpp works GELU out in float16, which alone moves it this far from transformers.
FOR_GELU = 0.0005


def drift_from_llama_cpp(server, text, tokens, expected):
    """The mean over each position's 20 likeliest tokens. The server makes its own tokens of the text."""
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    meta = server.post("/generate", text=text, sampling_params={"max_new_tokens": 1}, **options).json()["meta_info"]
    assert [token for _, token, _ in meta["input_token_logprobs"]] == tokens
    positions = zip(meta["input_top_logprobs"][1:] + meta["output_top_logprobs"], expected, strict=True)
    by_position = [np.mean([abs(value - row[token]) for value, token, _ in top]) for top, row in positions]
    print(f"From llama.cpp: mean {np.mean(by_position):.2g}, median {np.median(by_position):.2g}")
    return by_position


def dtype_for(name, wanted):
    """SGLang builds some of gpt-oss's layers in bfloat16 whatever it is told."""
    return "bfloat16" if name == "gpt_oss" else wanted


@ON_THE_CPU
def test_a_split_file_serves_text_and_stays_packed(tmp_path):
    """SGLang would take a file of this name for Janus-Pro, and pass over its chat template."""
    random_gguf(tmp_path / "janus.gguf", split_max_tensors=10)
    model = str(tmp_path / "janus-00001-of-00003.gguf")
    flags = "--dtype", "float32", "--skip-server-warmup"
    with serve(model, *flags, log=tmp_path / "server.log", env=NO_INTERPRETER | STRICT) as server:
        assert server.error(load_reference(model), token_prompts(3, 40)).within(DRIFT_BOUNDS["float32"])
        reply = server.post("/v1/completions", model=model, prompt="the", max_tokens=2).json()
        assert reply["usage"]["prompt_tokens"] == 2 and server.client.get("/v1/models")["data"][0]["id"] == model
        chat = server.post(
            "/v1/chat/completions", model=model, messages=[{"role": "user", "content": "the"}], max_tokens=1
        )
        assert chat.json()["usage"]["prompt_tokens"] == 3
        assert {"int_linear", "packed_embedding"} <= server.routes().keys() and "linear" not in server.routes()


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("name", [*MODELS, *REAL])
def test_the_logits_are_llama_cpps(tmp_path, name):
    model, *expected = with_logprobs(name, tmp_path)
    is_interpreted = name.startswith(INTERPRETED)
    dtype, env = ("float16", doubled(INTERPRET_HYBRIDS="1")) if is_interpreted else ("float32", NO_INTERPRETER)
    flags = (
        "--dtype",
        (dtype := dtype_for(name, dtype)),
        "--skip-server-warmup",
        "--max-running-requests",
        "2",
        "--disable-radix-cache",
    )
    with serve(model, *flags, log=tmp_path / "server.log", env=env | STRICT) as server:
        bound = DRIFT_BOUNDS[dtype] + FOR_GELU * name.startswith("gemma")
        assert np.mean(drift_from_llama_cpp(server, *expected)) <= bound
        if name in REAL:
            question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
            reply = server.post("/v1/chat/completions", model=model, messages=question, temperature=0, max_tokens=40)
            (choice,) = reply.json()["choices"]
            assert choice["finish_reason"] == "stop" and "Paris" in choice["message"]["content"]
            assert "<|" not in choice["message"]["content"]


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize(
    "name, flags",
    [
        ("llama", "--tp-size 2"),
        ("qwen3_moe", "--tp-size 2"),
        ("mixtral", "--tp-size 2 --ep-size 2"),
        ("qwen2", "--pp-size 2"),
    ],
)
def test_two_ranks_each_read_their_part(tmp_path, name, flags):
    model, *expected = with_logprobs(name, tmp_path)
    env = NO_INTERPRETER | STRICT | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with serve(model, "--dtype", "float32", *flags.split(), log=tmp_path / "server.log", env=env) as server:
        assert np.mean(drift_from_llama_cpp(server, *expected)) <= DRIFT_BOUNDS["float32"]


@ON_THE_CPU
@pytest.mark.full
def test_a_hybrid_drafts_with_the_files_mtp_layer(tmp_path):
    model = str(random_gguf(tmp_path / "tiny.gguf", "qwen3_5_text"))
    with speculate(model, tmp_path, *SAVING_STATES) as server:
        assert_greedy_is_right(server, load_reference(model), token_prompts(9), 6)
    assert "Drafts come from the checkpoint's MTP layer" in server.log.read_text()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
@pytest.mark.parametrize("name", MODELS)
def test_on_a_simulated_radeon(tmp_path, name):
    """The median, since in 16 bits a near tie between two experts may go either way."""
    model, *expected = with_logprobs(name, tmp_path)
    flags = "--cuda-graph-bs-decode", "1", "4", "--max-total-tokens", "8192", "--max-running-requests", "4"
    dtype, env = dtype_for(name, "float16"), simulated_gpu("gfx1100") | STRICT
    with serve(model, "--dtype", dtype, *flags, log=tmp_path / "server.log", env=env) as server:
        bound = DRIFT_BOUNDS[dtype] + FOR_GELU * name.startswith("gemma")
        assert np.median(drift_from_llama_cpp(server, *expected)) <= bound
        assert server.error(load_reference(model), token_prompts(9), 8).decode <= bound
        assert "torch" not in server.routes()["int_linear"] | server.routes()["packed_embedding"]

"""The verdict against real servers with dummy weights, on a GPU whose memory is capped at a Radeon's."""

import os
import subprocess
import sys

import pytest
import torch

from benchmark.common import QWEN3_5_27B
from benchmark.serving.workload import write_dummy_model
from sglang_amd_layers import Machine
from sglang_amd_layers.preflight.ask import describe
from sglang_amd_layers.preflight.description import Request
from tests import checkpoints, configs
from tests.servers import serve, simulated_gpu, token_prompts
from tests.within import answer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
CARDS = {16: ("RX 9070 XT", "gfx1201"), 24: ("RX 7900 XTX", "gfx1100")}


def capped(gib):
    return simulated_gpu(CARDS[gib][1], REHEARSE_MEMORY_GIB=str(gib), REHEARSE_ENFORCE_MEMORY="1", COLLECT_RARELY="")


def test_the_cap_holds():
    program = "__name__ = 'sglang'; import torch; torch.cuda.mem_get_info(); torch.empty(2**32, device='cuda')"
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | capped(16), capture_output=True, text=True
    )
    assert "OutOfMemoryError" in result.stderr


def generate(server, lengths, new_tokens, **options):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.9}
    replies = server.post("/generate", input_ids=token_prompts(*lengths), sampling_params=sampling, **options).json()
    assert [reply["meta_info"]["completion_tokens"] for reply in replies] == [new_tokens] * len(lengths)


@pytest.mark.parametrize(
    "model, form, gib",
    [
        ("Qwen3, 18 GiB", None, 24),
        ("Qwen3-32B", "awq", 24),
        ("Qwen3.5-text", None, 24),
        *(
            (model, form, gib)
            for gib in CARDS
            for model, form in (("Qwen3-8B", "fp8"), ("Llama-3.2-3B", None), ("Gemma-3-text", None))
        ),
    ],
)
def test_the_server_has_the_predicted_memory_and_survives_its_limits(tmp_path, model, form, gib):
    folder = configs.write(tmp_path, model, form)
    checkpoints.save_tokenizer(tmp_path)
    predicted = answer("explain", folder, "--arch", CARDS[gib][0], env={})
    verdict, budget = predicted["verdict"], predicted["budget"]
    with serve(folder, "--load-format", "dummy", log=tmp_path / "server.log", env=capped(gib)) as server:
        info = server.client.get("/server_info")
        used, longest = info["internal_states"][0]["memory_usage"], info["max_req_input_len"] - 8
        print(f"{model} {form} at {gib} GiB: {verdict} {budget}; the server has {used} and takes {longest} tokens")
        assert verdict["weights_gib"] == pytest.approx(used["weight"], rel=0.02)
        assert verdict["kv_tokens"] == pytest.approx(used["token_capacity"], rel=0.1)
        if budget:
            assert "To suit this model and GPU, setting --chunked-prefill-size" in server.log.read_text()
            batch = budget["max_running_requests"]
            generate(server, [longest], 4)
            generate(server, [4096], 1, return_logprob=True, logprob_start_len=0)
            generate(server, [used["token_capacity"] // batch - 80] * (batch + 8), 64)


def test_a_27b_model_speculates_in_24_gib_with_a_long_context(tmp_path):
    folder = str(write_dummy_model(tmp_path / "model", awq=True, shapes=QWEN3_5_27B))
    flags = "--speculate", "--load-format", "dummy"
    verdict = describe(Request(folder, Machine.for_arch("gfx1100"), list(flags), memory_gib=24)).verdict
    with serve(folder, *flags, log=tmp_path / "server.log", env=capped(24)) as server:
        info = server.client.get("/server_info")
        tokens = info["internal_states"][0]["memory_usage"]["token_capacity"]
        print(f"{verdict}; the server has {tokens} tokens")
        assert tokens >= 32768 and verdict.kv_tokens == pytest.approx(tokens, rel=0.1)
        generate(server, [info["max_req_input_len"] - 100], 64)

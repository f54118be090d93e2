"""The real server on the CPU, against transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.preflight.memory import LOGPROB_ROWS
from sglang_amd_layers.server.launch import ServerFailed
from tests import checkpoints, configs
from tests.released.stored import assert_keeps_the_format
from tests.servers import (
    NO_INTERPRETER,
    ON_THE_CPU,
    PROBLEMS,
    SMOLLM,
    cli,
    doubled,
    serve,
    smollm_folder,
    token_prompts,
)

pytestmark = ON_THE_CPU
STRICT = {"SGLANG_AMD_LAYERS_STRICT": "1"}


def assert_greedy_tokens_match(server, reference, prompts, new_tokens):
    for trace in parity.collect(server.client, prompts, new_tokens):
        greedy = reference(torch.tensor([trace.tokens[:-1]])).logits[0].argmax(-1)
        assert trace.tokens[trace.prompt_length :] == greedy[-new_tokens:].tolist()


@pytest.mark.xdist_group("smollm")
class TestSmolLM:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        log = tmp_path_factory.mktemp("smollm") / "server.log"
        env = NO_INTERPRETER | STRICT | {"SGLANG_LOGPROB_CHUNK_SIZE": str(LOGPROB_ROWS)}
        with serve(smollm_folder(), "--dtype", "float32", log=log, env=env) as server:
            yield server

    def test_greedy_tokens_are_those_of_transformers(self, server):
        prompts = [
            "The capital of France is",
            "def fibonacci(n):",
            "The capital of France is Paris, and that of Peru is",
        ]
        assert_greedy_tokens_match(server, load_reference(SMOLLM), prompts, 24)

    def test_log_probabilities_are_right_in_the_parts_that_a_full_card_forms_them_in(self, server):
        """One prompt ends on the border of a part, and another crosses one."""
        prompts, reference = token_prompts(LOGPROB_ROWS, 5, LOGPROB_ROWS + 30), load_reference(SMOLLM)
        options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
        greedy = {"max_new_tokens": 1, "temperature": 0}
        replies = server.post("/generate", input_ids=prompts, sampling_params=greedy, **options).json()
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
            own = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
            best = [top[0][0] for top in reply["meta_info"]["input_top_logprobs"][1:]]
            assert own == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=1e-3)
            assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)

    def test_all_three_subclasses_ran_in_the_scheduler(self, server):
        result = cli("routes", "--port", server.url.rpartition(":")[2], "--json")
        assert_keeps_the_format("routes", json.loads(result.stdout))
        (rank,) = json.loads(result.stdout)["ranks"]
        used = {route["op"]: route["route"] for route in rank["routes"] if route["calls"] and not route["fallback"]}
        assert used == dict.fromkeys(
            ["rms_norm", "linear", "lm_head", "decode_attention", "extend_attention", "store_kv"], "torch"
        )

    def test_start_up_logs_the_table(self, server):
        table = server.log.read_text().partition("AMD layers: routes for cpu")[2].splitlines()[1:7]
        assert [line.split()[:2] for line in table[:3]] == [
            ["layer", "route"],
            ["rms_norm", "torch"],
            ["linear", "torch"],
        ]

    def test_a_seed_decides_the_sample(self, server):
        def sample(seed):
            chat = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
            reply = server.post("/v1/chat/completions", **chat, temperature=5, seed=seed)
            return reply.json()["choices"][0]["message"]["content"]

        assert sample(1) == sample(1) != sample(2)

    @pytest.mark.parametrize(
        "sampling",
        [
            {"top_k": 5, "top_p": 0.9, "sampling_seed": 2**40},
            {"min_p": 0.1, "n": 2},
            {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1, "min_new_tokens": 2},
            {"logit_bias": {"5": 3.0}, "regex": "[a-z]+"},
        ],
        ids=lambda sampling: next(iter(sampling)),
    )
    def test_no_sampling_option_needs_what_a_cpu_lacks(self, server, sampling):
        logprobs = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5], "logprob_start_len": 0}
        reply = server.post(
            "/generate", text="One", sampling_params=sampling | {"max_new_tokens": 2}, **logprobs
        ).json()
        assert all(one["output_ids"] for one in (reply if "n" in sampling else [reply]))

    @pytest.mark.full
    def test_the_classic_score_is_that_of_sglangs_script(self, server, tmp_path):
        flags = ["--data-path", PROBLEMS, "--num-shots", 3, "--num-questions", 12]
        flags += ["--max-new-tokens", 48, "--port", server.url.rpartition(":")[2]]
        theirs = subprocess.run(
            [sys.executable, "-m", "sglang.test.few_shot_gsm8k", *map(str, flags)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        scores = [
            [line for line in run.stdout.splitlines() if line.startswith(("Accuracy:", "Invalid:"))]
            for run in (cli("gsm8k", *flags), theirs)
        ]
        assert scores[0] == scores[1] and len(scores[0]) == 2, theirs.stderr
        assert scores[0][0] != "Accuracy: 0.000"


@pytest.mark.full
def test_our_triton_kernels_serve_a_seeded_qwen3(tmp_path):
    """Through `sglang serve`, from a config saved on Windows, with a chunked prompt and one whose prefix is cached."""
    model = checkpoints.seeded(tmp_path / "model")
    reference, config = load_reference(model), Path(model, "config.json")
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    command = [
        str(Path(sys.executable).with_name("sglang")),
        "serve",
        model,
        "--amd-layers",
        "--chunked-prefill-size",
        "32",
    ]
    with serve(model, log=tmp_path / "qwen3.log", env=STRICT, command=command) as server:
        prompts = token_prompts(5, 70)
        assert_greedy_tokens_match(server, reference, prompts, 8)
        assert server.error(reference, [prompts[1][:50] + prompts[0]], 4).within(DRIFT_BOUNDS["float16"])
        routes = server.routes()
    assert all(
        routes[op] == {"triton"} for op in ("rms_norm", "decode_attention", "extend_attention", "qk_rope", "store_kv")
    )
    assert "triton" in routes["linear"] and "triton" in routes["lm_head"]


@pytest.mark.full
def test_a5_sliding_windows_keep_their_oldest_key(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "gemma2")
    with serve(model, "--chunked-prefill-size", "16", log=tmp_path / "gemma2.log", env=STRICT) as server:
        assert server.error(load_reference(model), token_prompts(3, 40)).within(DRIFT_BOUNDS["float16"])
        assert server.routes()["decode_attention"] == {"triton"}


@pytest.mark.full
def test_pages_of_16_tokens(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    with serve(model, "--page-size", "16", log=tmp_path / "pages.log", env=STRICT) as server:
        reference, prompts = load_reference(model), token_prompts(13, 45)
        assert_greedy_tokens_match(server, reference, prompts, 6)
        # This one finds two of its pages cached.
        assert_greedy_tokens_match(server, reference, [prompts[1][:40] + prompts[0]], 2)
        assert server.routes()["decode_attention"] == server.routes()["extend_attention"] == {"triton"}


@pytest.mark.full
def test_our_triton_kernels_on_real_weights(tmp_path):
    flags = "--dtype", "float16", "--skip-server-warmup", "--watchdog-timeout", "3000"
    # Under the interpreter our GEMM would take minutes for each token.
    env = {"SGLANG_AMD_LAYERS_PREFER": "linear=torch", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    with serve(smollm_folder(), *flags, log=tmp_path / "smollm.log", env=env) as server:
        prompt = "Question: Tom has 3 boxes of 4 pens and gives 5 away. How many are left?\nAnswer:"
        assert server.error(load_reference(SMOLLM), [prompt], 8).within(DRIFT_BOUNDS["float16"])
        assert all(server.routes()[op] == {"triton"} for op in ("rms_norm", "decode_attention", "extend_attention"))


@pytest.mark.full
def test_tensor_parallel_2(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    with serve(
        model, "--tp-size", "2", log=tmp_path / "tp2.log", env=STRICT | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    ) as server:
        assert server.error(load_reference(model), token_prompts(5, 30), 6).within(DRIFT_BOUNDS["float16"])
        assert [rank["tp_rank"] for rank in server.ranks()] == [0, 1]
        assert all(server.routes(rank)["decode_attention"] == {"triton"} for rank in (0, 1))


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["block", "tensor"])
def test_fp8_checkpoints_match_their_dequantized_weights(tmp_path, scheme):
    model, dequantized = checkpoints.seeded_fp8(tmp_path, scheme)
    with serve(model, log=tmp_path / f"fp8-{scheme}.log", env=STRICT) as server:
        assert server.error(load_reference(dequantized), token_prompts(5, 20), 4).within(DRIFT_BOUNDS["float16"])
        assert "triton" in server.routes()["fp8_linear"]


@pytest.mark.full
def test_kv_scales_leave_a_16_bit_pool_alone_and_so_does_a_weight_update(tmp_path):
    model, dequantized = checkpoints.with_kv_scales(tmp_path)
    reference, prompts = load_reference(dequantized), token_prompts(5, 40)
    flags = "--chunked-prefill-size", "16", "--admin-api-key", "test"
    with serve(model, *flags, log=tmp_path / "scales.log", env=NO_INTERPRETER) as server:
        assert "is not loaded" not in server.log.read_text()
        assert server.error(reference, prompts, 4).within(DRIFT_BOUNDS["float16"])
        admin = {"Authorization": "Bearer test"}
        assert server.post("/update_weights_from_disk", admin, model_path=model).json()["success"]
        assert server.error(reference, prompts, 4).within(DRIFT_BOUNDS["float16"])


@pytest.mark.full
def test_a_server_outlives_being_profiled(tmp_path):
    model, admin = checkpoints.seeded(tmp_path / "model"), {"Authorization": "Bearer test"}
    with serve(model, "--admin-api-key", "test", log=tmp_path / "server.log", env=NO_INTERPRETER) as server:
        server.post("/start_profile", admin, output_dir=str(tmp_path / "traces"), with_stack=False)
        server.post("/generate", input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 2})
        server.post("/stop_profile", admin)
        assert server.error(load_reference(model), token_prompts(5), 4).within(DRIFT_BOUNDS["float16"])
    assert any((tmp_path / "traces").iterdir())


@pytest.mark.full
def test_kv_scales_apply_to_both_sides_of_an_fp8_pool(tmp_path):
    model, dequantized = checkpoints.with_kv_scales(tmp_path)
    with serve(model, "--kv-cache-dtype", "fp8_e4m3", log=tmp_path / "fp8-kv.log", env=NO_INTERPRETER) as server:
        error = server.error(load_reference(dequantized), token_prompts(5, 40))
    # A first prefill reads no cache. Decode carries e4m3's rounding, which is 128 times float16's.
    assert error.prefill < DRIFT_BOUNDS["float16"] and error.prefill < error.decode < 128 * error.prefill


@pytest.mark.full
def test_the_scheduler_refuses_before_loading_what_the_launcher_could_not_see(tmp_path):
    """The checkpoint has no weights, so any attempt to read them would fail otherwise."""
    model = configs.write(tmp_path, form="awq gemv", num_hidden_layers=1, vocab_size=320)
    checkpoints.save_tokenizer(tmp_path)
    log = tmp_path / "server.log"
    with pytest.raises(ServerFailed), serve(model, log=log, env=doubled(PLANTED_FAULT="no description")):
        pass
    assert "generic shapes" in log.read_text() and "SGLang reads gemm only" in log.read_text()


@pytest.mark.full
def test_dummy_act_order_weights_serve_with_a_quantized_head_and_cannot_be_updated(tmp_path):
    method = configs.FORMATS["compressed int4"] | {"ignore": []}
    weights = method["config_groups"]["0"]["weights"] | {"actorder": "group", "symmetric": False}
    method["config_groups"] = {"0": {"targets": ["Linear", "lm_head"], "weights": weights}}
    sizes = {"num_hidden_layers": 1, "vocab_size": 320, "hidden_size": 128, "intermediate_size": 128}
    model = configs.write(tmp_path, quantization_config=method, **sizes)
    checkpoints.save_tokenizer(tmp_path)
    flags = "--load-format", "dummy", "--admin-api-key", "key"
    with serve(model, *flags, log=tmp_path / "server.log", env=NO_INTERPRETER | STRICT) as server:
        update, admin = f"{server.url}/update_weights_from_disk", {"Authorization": "Bearer key"}
        assert "cannot be updated" in requests.post(update, json={"model_path": model}, headers=admin, timeout=60).text
        server.post("/generate", input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 2})
        assert server.routes().keys() & {"int_linear", "linear", "lm_head"} == {"int_linear"}

"""The features of a production server, each through the real one under the Radeon rehearsal."""

import json
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import requests
import torch
from safetensors.torch import save_file

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints
from tests.servers import serve, simulated_gpu, token_prompts
from tests.within import compiled_files

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
FP16 = DRIFT_BOUNDS["float16"]
PROMPTS = token_prompts(3, 40, 200)


def radeon(model, *flags, log, **variables):
    return serve(model, *flags, log=log, env=simulated_gpu("gfx1100", **variables))


def assert_greedy(reference, tokens, generated):
    """Each generated token is the reference's best one, to within what float16 can tell apart."""
    rows = reference(torch.tensor([tokens[:-1]])).logits[0, -generated:].detach()
    chosen = rows.gather(1, torch.tensor(tokens[-generated:])[:, None])[:, 0]
    assert (rows.amax(1) - chosen).max() < 3 * FP16


@pytest.mark.parametrize("scheme", ["block", "tensor", "channel"])
def test_fp8_weights(tmp_path, scheme):
    model, dequantized = checkpoints.seeded_fp8(tmp_path, scheme)
    with radeon(model, log=tmp_path / f"fp8-{scheme}.log", SGLANG_AMD_LAYERS_STRICT="1") as server:
        assert server.error(load_reference(dequantized), PROMPTS).within(FP16)
        assert server.routes()["fp8_linear"] == {"triton", "triton_dequantized"}


def test_fp8_kv_cache(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    with radeon(model, "--kv-cache-dtype", "fp8_e4m3", log=tmp_path / "fp8-kv.log") as server:
        error = server.error(load_reference(model), PROMPTS)
        assert server.routes()["decode_attention"] == {"triton"}
    # A first prefill reads no cache. Decode carries e4m3's rounding, which is 128 times float16's.
    assert error.prefill < FP16 and error.prefill < error.decode < 128 * error.prefill


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_speculative_decoding(tmp_path, algorithm):
    model = checkpoints.seeded(tmp_path / "model")
    flags = ["--speculative-algorithm", algorithm, "--speculative-num-draft-tokens", "4"]
    if algorithm == "STANDALONE":
        flags += [
            "--speculative-draft-model-path",
            model,
            "--speculative-num-steps",
            "3",
            "--speculative-eagle-topk",
            "1",
        ]
    with radeon(model, *flags, log=tmp_path / f"{algorithm}.log") as server:
        # The second request can be drafted from the first one's answer.
        sampling = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
        replies = [server.post("/generate", input_ids=PROMPTS[1], sampling_params=sampling).json() for _ in range(2)]
        assert "triton" in server.routes()["extend_attention"]
    assert_greedy(load_reference(model), PROMPTS[1] + replies[1]["output_ids"], 32)
    assert replies[1]["meta_info"]["spec_verify_ct"] < 24


def test_deterministic_mode(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16)
    with radeon(model, "--enable-deterministic-inference", log=tmp_path / "deterministic.log") as server:
        alone = parity.collect(server.client, PROMPTS[1:2])[0]
        for others in (2, 19):
            assert parity.collect(server.client, [*token_prompts(*range(7, 7 + others)), PROMPTS[1]])[-1] == alone
        routes = server.routes()
    assert (routes["rms_norm"], routes["linear"], routes["decode_attention"]) == ({"triton"}, {"torch"}, {"stock"})


def test_torch_compile(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    flags = ["--enable-torch-compile", "--cuda-graph-bs-decode", "4"]
    env = {
        "SGLANG_AMD_LAYERS_PREFER": "linear=triton",
        "SGLANG_TORCH_COMPILE_MODE": "default",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with radeon(model, *flags, log=tmp_path / "compile.log", **env) as server:
        assert server.error(load_reference(model), PROMPTS).within(FP16)
        assert "triton" in server.routes()["linear"]
    # A compiled graph rounds otherwise than the eager step that it is checked against.
    assert "the decode graphs replay as they run eagerly" in server.log.read_text()


def write_adapter(folder, reference):
    """Saves a LoRA adapter, and merges it into the reference."""
    weights, targets = {}, ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]
    for name, module in reference.named_modules():
        if name.rpartition(".")[2] in targets:
            down, up = (
                0.05 * torch.randn(shape).half() for shape in ((8, module.in_features), (module.out_features, 8))
            )
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            module.weight.data += 2 * up.float() @ down.float()
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": targets})
    )


def test_lora(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    merged = load_reference(model)
    write_adapter(tmp_path / "adapter", merged)
    with radeon(model, "--lora-paths", f"tuned={tmp_path / 'adapter'}", log=tmp_path / "lora.log") as server:
        sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
        adapted, base = (
            server.post("/generate", input_ids=PROMPTS[1], sampling_params=sampling, lora_path=name).json()[
                "output_ids"
            ]
            for name in ("tuned", None)
        )
        assert server.routes()["decode_attention"] == {"triton"}
    assert adapted != base
    assert_greedy(merged, PROMPTS[1] + adapted, 16)


def test_weights_updated_in_place(tmp_path):
    (first, _), (second, expected) = (
        checkpoints.seeded_fp8(tmp_path / str(seed), "tensor", seed=seed) for seed in (0, 1)
    )
    with radeon(first, "--admin-api-key", "test", log=tmp_path / "update.log") as server:
        admin = {"Authorization": "Bearer test"}
        assert server.post("/update_weights_from_disk", admin, model_path=second).json()["success"]
        assert server.error(load_reference(expected), PROMPTS).within(FP16)


def one_request(url, draw):
    """Of any length, greedy or sampled; one in five is dropped by its client while it streams."""
    prompt = [draw.randrange(256) for _ in range(int(2 ** draw.uniform(1, 11)))]
    # Not `ignore_eos`, for which SGLang reserves every token in advance and so never has to retract a request.
    no_end = {str(checkpoints.SMALL["eos_token_id"]): -100}
    sampling = {"temperature": draw.choice([0, 0.8]), "max_new_tokens": draw.randint(2, 600), "logit_bias": no_end}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    if draw.random() < 0.2:
        with requests.post(f"{url}/generate", json=body | {"stream": True}, stream=True, timeout=120) as response:
            assert next(response.iter_lines()).startswith(b"data: {")
        return
    logprobs = requests.post(f"{url}/generate", json=body, timeout=120).json()["meta_info"]["output_token_logprobs"]
    assert len(logprobs) == sampling["max_new_tokens"] and all(math.isfinite(entry[0]) for entry in logprobs)


@pytest.mark.parametrize(
    "weights, kv", [*product(["bfloat16", "fp8"], ["auto", "fp8_e4m3", "fp8_e5m2"]), ("4-bit experts", "auto")]
)
def test_mixed_load_on_a_full_pool(tmp_path, weights, kv):
    """Runs of SOAK_SECONDS each: no error, no NaN, no growth in memory and no recompilation of our kernels."""
    seconds, sizes = float(os.environ.get("SOAK_SECONDS", 100)), {"dtype": torch.bfloat16, "head_dim": 128}
    if weights == "4-bit experts":
        model, _ = checkpoints.seeded_awq(tmp_path, family="qwen3_moe", num_experts=32, **sizes)
    elif weights == "fp8":
        model, _ = checkpoints.seeded_fp8(tmp_path, "block", **sizes)
    else:
        model = checkpoints.seeded(tmp_path / "model", **sizes)
    flags = [
        "--kv-cache-dtype",
        kv,
        "--max-total-tokens",
        "6000",
        "--cuda-graph-max-bs-decode",
        "64",
        "--schedule-conservativeness",
        "0.2",
    ]

    def compiled():
        return compiled_files({"TRITON_CACHE_DIR": tmp_path / "triton"})

    def load(seed):
        draw, until, done = random.Random(seed), time.monotonic() + seconds / 3, 0
        while time.monotonic() < until:
            one_request(server.url, draw)
            done += 1
        return done

    env = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "COLLECT_RARELY": ""}
    with radeon(model, *flags, log=tmp_path / f"soak-{weights}-{kv}.log", **env) as server:
        parity.collect(server.client, token_prompts(200), 2)
        at_start, allocated, served = compiled(), [], 0
        for phase in range(3):
            with ThreadPoolExecutor(40) as clients:
                served += sum(clients.map(load, range(100 * phase, 100 * phase + 40)))
            time.sleep(1)
            allocated.append(server.ranks()[0]["allocated_bytes"])
        log = server.log.read_text()
    print(
        f"{served} requests, {log.count('Retract')} retractions, allocated bytes {allocated}, {len(at_start)} kernels"
    )
    assert "KV cache pool is full" in log and "Traceback" not in log
    assert allocated[-1] <= allocated[0] + 2**21
    assert at_start and not compiled() - at_start

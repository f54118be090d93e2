"""SGLang's ROCm code path on an NVIDIA GPU, with the device's identity supplied and nothing else."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints
from tests.servers import PROBLEMS, cli, serve, simulated_gpu, token_prompts
from tests.support import ROOT
from tests.within import answer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
STRICT = {"SGLANG_AMD_LAYERS_STRICT": "1"}
BF16 = DRIFT_BOUNDS["bfloat16"]
PROMPTS = token_prompts(3, 40, 200, 700)


def assert_features_work(server):
    chat = {"model": "default", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "temperature": 0}
    whole = server.post("/v1/chat/completions", **chat).json()["choices"][0]["message"]["content"]
    lines = server.post("/v1/chat/completions", **chat, stream=True).content.split(b"\n")
    chunks = [json.loads(line[6:])["choices"] for line in lines if line.startswith(b"data: {")]
    assert len(chunks) > 1 and "".join(chunk[0]["delta"].get("content") or "" for chunk in chunks if chunk) == whole

    # Hot, because a seeded model with a tied head is all but certain to repeat its last token.
    sampling = {"temperature": 20.0, "top_k": 50, "top_p": 0.95, "max_new_tokens": 16, "ignore_eos": True}
    samples = server.post("/generate", input_ids=[PROMPTS[1]] * 4, sampling_params=sampling).json()
    assert len({tuple(sample["output_ids"]) for sample in samples}) > 1
    assert all(sample["meta_info"]["cached_tokens"] for sample in samples)

    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    # Without the penalty it repeats a space for ever, which the grammar allows.
    sampling = {"temperature": 0, "frequency_penalty": 2, "max_new_tokens": 1000, "json_schema": json.dumps(schema)}
    assert isinstance(
        json.loads(server.post("/generate", text="JSON:", sampling_params=sampling).json()["text"])["ok"], bool
    )


@pytest.mark.parametrize("family", ["qwen3", "llama", "gemma2"])
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201"])
def test_a_radeon_serves_with_nothing_but_the_flag(tmp_path, arch, family):
    # Rows of 2 KiB are padded on gfx1151. The long prompt is over a small card's prefill chunk of 2,048 tokens.
    model = checkpoints.seeded(tmp_path / "model", family, hidden_size=1024)
    with serve(model, log=tmp_path / f"{arch}-{family}.log", env=simulated_gpu(arch, **STRICT)) as server:
        reference = load_reference(model).cuda()
        assert server.error(reference, PROMPTS).within(DRIFT_BOUNDS["float16"])
        assert server.error(reference, token_prompts(2300)).within(DRIFT_BOUNDS["float16"])
        assert_features_work(server)
        routes = server.routes()
    assert all(routes[op] == {"triton"} for op in ("decode_attention", "extend_attention", "act_and_mul"))
    assert "cuda graph: True" in server.log.read_text()


def test_bfloat16_is_as_close_to_transformers_as_stock(tmp_path):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, **sizes)
    reference = load_reference(model).cuda()

    def error(name, **variables):
        with serve(model, log=tmp_path / f"{name}.log", env=simulated_gpu("gfx1100", **variables)) as server:
            return server.error(reference, token_prompts(*range(20, 500, 60)), 64)

    with ThreadPoolExecutor() as pool:
        ours, stock = pool.submit(error, "ours"), pool.submit(error, "stock", SGLANG_AMD_LAYERS_STOCK="all")
    ours, stock = ours.result(), stock.result()
    # Two samples of one rounding noise differ by a few percent.
    assert ours.within(BF16) and ours.prefill <= 1.1 * stock.prefill and ours.decode <= 1.1 * stock.decode


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("head, backend", [(128, "aiter"), (96, "triton")])
def test_instinct_keeps_aiter_inside_its_contract(tmp_path, arch, head, backend):
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, head_dim=head)
    with serve(model, log=tmp_path / f"{arch}-{head}.log", env=simulated_gpu(arch, "strict", **STRICT)) as server:
        assert server.error(load_reference(model), PROMPTS).within(BF16)
        assert server.ranks()[0]["attention_backend"] == backend
        routes = server.routes()
    assert routes["rms_norm"] == {"aiter" if arch == "gfx950" else "triton"}
    # For a few rows, the timing before serving may give the layer to ours.
    assert routes["linear"] - {"triton"} == {"aiter"}
    assert routes.get("decode_attention") == ({"triton"} if backend == "triton" else None)
    assert "contract broken" not in server.log.read_text()


def test_an_fp8_pool_gets_our_backend_on_an_instinct(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", head_dim=128)
    env = simulated_gpu("gfx950", "strict", **STRICT)
    with serve(model, "--kv-cache-dtype", "fp8_e4m3", log=tmp_path / "fp8-kv.log", env=env) as server:
        error = server.error(load_reference(model), PROMPTS)
        assert server.routes()["decode_attention"] == {"triton"}
    # Decode carries e4m3's rounding, which is 128 times float16's.
    assert error.prefill < DRIFT_BOUNDS["float16"] and error.decode < 128 * error.prefill


@pytest.mark.parametrize("fault, status, route", [("", "passed", "stock"), ("fp8:wrong", "barred", "triton")])
def test_ours_serves_block_fp8_if_doctor_disables_sglangs_call_to_aiter(tmp_path, fault, status, route):
    model, dequantized = checkpoints.seeded_fp8(tmp_path, "block", torch.bfloat16, head_dim=96, num_key_value_heads=4)
    env = simulated_gpu("gfx950", "strict", AITER_DOUBLE_FAULT=fault, **STRICT)
    found = {(row["op"], row["library"]): row["status"] for row in answer("doctor", model, env=env)["routes"]}
    assert found.pop(("fp8_linear", "aiter")) == status and set(found.values()) == {"passed"}
    with serve(model, log=tmp_path / "fp8.log", env=env) as server:
        error = server.error(load_reference(dequantized), PROMPTS)
        assert route in server.routes()["fp8_linear"] and ("stock" in server.routes()["fp8_linear"]) == (not fault)
    # SGLang's layer rounds its input to FP8, and ours does not.
    assert error.within(BF16) == bool(fault)


@pytest.mark.parametrize("fault, is_ours", [("", False), ("qk_rope:halved", True)])
def test_ours_norms_and_turns_if_aiters_fused_kernel_fails(tmp_path, fault, is_ours):
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, head_dim=128)
    with serve(
        model, log=tmp_path / "qk.log", env=simulated_gpu("gfx950", "strict", AITER_DOUBLE_FAULT=fault)
    ) as server:
        assert server.error(load_reference(model), PROMPTS).within(BF16)
    assert ("Not using qk_rope on aiter" in server.log.read_text()) == is_ours


def test_a1_a_pool_too_large_for_aiter_gets_our_backend(tmp_path):
    """AITER's fused q/k kernel still runs, so our backend is handed k = v = None."""
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1, num_key_value_heads=8)
    with serve(
        model,
        "--max-total-tokens",
        "4200000",
        log=tmp_path / "pool.log",
        env=simulated_gpu("gfx942", "strict", REHEARSE_MEMORY_GIB="18"),
    ) as server:
        assert server.error(load_reference(model), PROMPTS).within(BF16)
        assert server.routes()["decode_attention"] == {"triton"}
    assert "past AITER's limit" in server.log.read_text()


def test_the_qwen3_8b_scripts_on_a_seeded_checkpoint(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", dtype=torch.bfloat16, head_dim=128)
    env = simulated_gpu("gfx1100", MODEL=model)
    short = ["--data-path", PROBLEMS, "--max-new-tokens", "32", "--margin", "50", "--output", tmp_path / "out"]
    with (
        subprocess.Popen([ROOT / "scripts/validate_qwen3_8b.sh", *short], env=os.environ | env) as validation,
        serve(model, log=tmp_path / "launch.log", env=env, command=[ROOT / "scripts/launch_qwen3_8b.sh"]) as server,
    ):
        assert server.error(load_reference(model), PROMPTS).within(BF16)
    print((tmp_path / "out" / "report.md").read_text())
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert {check["name"]: check["verdict"] for check in report["checks"]} == {
        "floor": "failed", "paired test": "passed", "log-probability drift": "passed", "routes ran": "passed",
    }  # fmt: skip
    assert (validation.returncode, report["hook_at_fault"]) == (1, None)


def test_validate_holds_an_fp8_checkpoint_to_its_own_weights(tmp_path):
    model, _ = checkpoints.seeded_fp8(tmp_path, "block")
    short = ["--data-path", PROBLEMS, "--max-new-tokens", 32, "--margin", 50, "--output", tmp_path / "out"]
    result = cli("validate", model, *short, env=simulated_gpu("gfx1100"))
    print(result.stdout)
    assert result.returncode == 0 and "From transformers" in result.stdout, result.stderr

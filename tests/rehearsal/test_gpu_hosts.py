"""Servers on hosts as people have them, simulated on one NVIDIA GPU."""

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints
from tests.rehearsal import hosts
from tests.servers import serve, simulated_gpu, token_prompts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
FP16 = DRIFT_BOUNDS["float16"]
PROMPTS = token_prompts(3, 40, 200)
# Two layers' keys and values, in two heads of 64 float16s.
TOKEN_BYTES = 2 * 2 * 2 * 64 * 2


def pool_gib(server):
    return server.client.get("/server_info")["max_total_num_tokens"] * TOKEN_BYTES / 2**30


@pytest.mark.parametrize("listed", [{"gfx1100": 8}, {"gfx1100": 8, "gfx1036": 0.5}], ids=["alone", "beside a Ryzen's"])
def test_a_system_rocm_with_hipcc_and_no_ninja_decodes(tmp_path, listed):
    model = checkpoints.seeded(tmp_path / "model")
    env = simulated_gpu("gfx1100", **hosts.system_rocm(tmp_path / "rocm", **listed))
    with serve(model, log=tmp_path / "rocm.log", env=env) as server:
        assert server.error(load_reference(model), PROMPTS).within(FP16)
        assert 2 < pool_gib(server) < 8
    assert not (tmp_path / "rocm" / "bin" / "hipcc.ran").exists()


@pytest.mark.parametrize("split", [(8, 16, 15), (8, 3, 2)], ids=["shared", "carve-out"])
def test_strix_halos_pool_follows_the_gpus_memory(tmp_path, split):
    model = checkpoints.seeded(tmp_path / "model")
    env = simulated_gpu("gfx1151", **hosts.shared_memory(*split), REHEARSE_ENFORCE_MEMORY="1")
    with serve(model, log=tmp_path / "halo.log", env=env) as server:
        assert server.error(load_reference(model), PROMPTS).within(FP16)
        assert 2 < pool_gib(server) < 7.5


def test_gemma_in_an_image_that_holds_vllm(tmp_path):
    model, env = checkpoints.seeded(tmp_path / "model", "gemma2"), simulated_gpu("gfx1100")
    env["PYTHONPATH"] += f":{hosts.VLLM}"
    with serve(model, log=tmp_path / "vllm.log", env=env) as server:
        assert server.error(load_reference(model), PROMPTS).within(FP16)


@pytest.mark.parametrize(
    "arch, flags, variables",
    [
        ("gfx1100", [], {}),
        ("gfx942", [], {}),
        ("gfx1100", [], {"SGLANG_AMD_LAYERS_STOCK": "attention"}),
        ("gfx1100", ["--enable-deterministic-inference"], {}),
    ],
    ids=["ours", "scales doubled for e4m3fnuz", "SGLang's backend", "handed over"],
)
def test_kv_scales_leave_a_16_bit_pool_alone(tmp_path, arch, flags, variables):
    model, dequantized = checkpoints.with_kv_scales(tmp_path)
    env = simulated_gpu(arch, **variables)
    with serve(model, *flags, "--admin-api-key", "test", log=tmp_path / "scales.log", env=env) as server:
        assert "is not loaded" not in server.log.read_text()
        reference = load_reference(dequantized)
        assert server.error(reference, PROMPTS).within(FP16)
        admin = {"Authorization": "Bearer test"}
        assert server.post("/update_weights_from_disk", admin, model_path=model).json()["success"]
        assert server.error(reference, PROMPTS).within(FP16)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_kv_scales_apply_to_both_sides_of_an_fp8_pool(tmp_path, arch):
    model, dequantized = checkpoints.with_kv_scales(tmp_path)
    with serve(model, "--kv-cache-dtype", "fp8_e4m3", log=tmp_path / "fp8-kv.log", env=simulated_gpu(arch)) as server:
        error = server.error(load_reference(dequantized), PROMPTS)
    # A first prefill reads no cache. Decode carries e4m3's rounding, which is 128 times float16's.
    assert error.prefill < FP16 and error.prefill < error.decode < 128 * error.prefill

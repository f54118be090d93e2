"""Under the Radeon rehearsal, where the stand-ins, graphs and compiled kernels all come into play."""

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from tests.servers import simulated_gpu
from tests.within import FAMILIES, assert_serves_within, checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.full,
    pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA"),
]
BATCHES = [[300], [3, 40, 200, 9, 17], range(2, 50)]


def radeon(arch, folder):
    return simulated_gpu(arch, REHEARSE_MEMORY_GIB="6", TRITON_CACHE_DIR=str(folder / "triton"))


@pytest.mark.parametrize(
    "family, arch", [*((family, "gfx1100") for family in FAMILIES), ("fp8", "gfx1201"), ("qwen3", "gfx1151")]
)
def test_a_servers_calls_are_those_explained_and_checked(tmp_path, family, arch):
    # Rows of 2 KiB are padded on gfx1151.
    model, reference = checkpoint(tmp_path, family, **{"hidden_size": 1024} if arch == "gfx1151" else {})
    _, errors = assert_serves_within(tmp_path, model, reference, [], radeon(arch, tmp_path), BATCHES, ["--arch", arch])
    assert all(error.within(DRIFT_BOUNDS["float16"]) for error in errors)


def test_with_an_fp8_kv_cache(tmp_path):
    """On ROCm the pool is e4m3 whatever was asked for, and is written as bytes."""
    model, reference = checkpoint(tmp_path, "qwen3")
    flags, env = ["--kv-cache-dtype", "fp8_e5m2"], radeon("gfx1100", tmp_path)
    (rank,), _ = assert_serves_within(tmp_path, model, reference, flags, env, BATCHES, ["--arch", "gfx1100"])
    assert {site["facts"].get("kv_dtype") for site in rank["sites"]} == {None, "float8_e4m3fn"}

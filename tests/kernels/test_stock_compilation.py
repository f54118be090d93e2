"""The Triton kernels of SGLang's that we hand calls to must fit each AMD target's LDS, and round their products."""

import json
import os
import subprocess
import sys

import pytest
import triton

from sglang_amd_layers.hardware.targets import AMD_TARGETS, COMPILED_TARGETS
from tests.servers import ON_THE_CPU, simulated_gpu
from tests.support import ROOT, slow

pytestmark = ON_THE_CPU
GEMM_AND_LORA = "deterministic GEMM, float16|LoRA, float16, chunk 128"
GEMMA_IMAGE = "masked attention, bfloat16, bfloat16 cache, head 256"


def compile_calls(arch, pattern, *options):
    command = [sys.executable, "-m", "tests.kernels.stock_compiler", pattern, *options]
    env = os.environ | simulated_gpu(arch, SGLANG_AMD_LAYERS="1")
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def code_objects(arch, pattern, *options):
    result = compile_calls(arch, pattern, *options)
    assert result.returncode == 0 and result.stdout, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    "arch, pattern",
    [("gfx1100", f"convolution|{GEMM_AND_LORA}"), *(slow(arch, ".") for arch in COMPILED_TARGETS)],
    ids=["a few", *COMPILED_TARGETS],
)
def test_code_objects(arch, pattern):
    objects = code_objects(arch, pattern)
    assert {"_causal_conv1d_update_kernel", "bmm_kernel_persistent"} <= {found["kernel"] for found in objects}
    assert [found for found in objects if found["lds"] > AMD_TARGETS[arch].lds_bytes or found["truncates"]] == []


@pytest.mark.full
def test_wide_heads_on_a_radeon_stay_small_enough_to_compile_in_seconds():
    """With SGLang's tiles these spill 1,018 to 4,676 registers, and take the compiler up to 15 minutes."""
    objects = code_objects("gfx1100", "masked attention, bfloat16, .* head (256|512)")
    assert len(objects) == 4 and max(found["spills"] for found in objects) < 1000


@pytest.mark.full
@pytest.mark.parametrize(
    "arch, pattern, kernels",
    [
        (
            "gfx1100",
            GEMM_AND_LORA,
            {"matmul_kernel_persistent", "bmm_kernel_persistent", "_chunked_lora_shrink_kernel"},
        ),
        ("gfx1030", GEMMA_IMAGE, {"_fwd_kernel"}),
    ],
    ids=["GEMMs and LoRA", "attention"],
)
def test_stock_still_asks_for_too_much_lds(arch, pattern, kernels):
    objects = code_objects(arch, pattern, "--stock")
    assert {found["kernel"] for found in objects if found["lds"] > AMD_TARGETS[arch].lds_bytes} == kernels


@pytest.mark.full
@pytest.mark.skipif(not triton.__version__.startswith("3.8."), reason="the fault was found in Triton 3.8")
def test_stock_still_truncates_the_convolutions_products():
    assert all(found["truncates"] for found in code_objects("gfx1100", "convolution, bfloat16", "--stock"))


@pytest.mark.full
def test_stock_still_cannot_convolve_a_tree_in_float16():
    assert "redefines it as bf16" in compile_calls("gfx1100", "convolution, float16", "--stock").stderr

"""Every kernel and launch config must make sound code for every listed AMD target."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from sglang_amd_layers.hardware.targets import AMD_TARGETS, COMPILED_TARGETS
from sglang_amd_layers.kernels.attention.heuristics import decode_config, extend_config
from sglang_amd_layers.kernels.quantization.block_layout import BLOCKS
from tests.kernels.amd_compiler import MODELS, QUICK_MODELS, bfloat16_scales_on, gguf_sites, odd_heads_on, sites_on
from tests.support import ROOT, launched_kernels, slow

MATRIX_KERNELS = {"_decode", "_extend", "_gemm", "_experts_gemm"}
READ_EXPERTS = {"_experts_gemv", "_experts_gemm"}
READ_WEIGHTS_OR_KV = {"_decode", "_extend", "_gemm", "_gemv", "_dequantize", "_store_kv", "_rms_norm"}

# (target, model) -> the registers that a tree of drafts spills beside a buffer of 2 GiB. The docs list them.
KNOWN_SPILLS = {
    ("gfx1100", "drafts, a tree, varied"): 5,
    ("gfx1151", "drafts, a tree, varied"): 3,
}


def code_objects(arch, sites):
    command = [sys.executable, "-m", "tests.kernels.amd_compiler", arch]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    piped = msgspec.json.encode(sites).decode()
    result = subprocess.run(command, cwd=ROOT, env=env, input=piped, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    "arch, models",
    [
        ("gfx1100", QUICK_MODELS),
        *(slow(arch, MODELS) for arch in COMPILED_TARGETS),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} models",
)
def test_code_objects(arch, models, forked_describer):
    target = AMD_TARGETS[arch]
    objects = code_objects(arch, sites_on(arch, models))
    assert {found["kernel"] for found in objects} == launched_kernels()
    assert any(found["packed_dot"] for found in objects) == target.is_rdna
    for found in objects:
        known = KNOWN_SPILLS.get((arch, found["call"].partition(":")[0]), 0) if found["huge"] else 0
        assert found["spills"] <= known and not found["truncates"], found
        assert found["lds"] <= target.lds_bytes and found["threads"] <= 1024, found
        if found["kernel"] in MATRIX_KERNELS:
            assert found["matrix"] == ([target.matrix_unit] if target.matrix_unit else []), found
        if found["packed"] or found["kernel"] in READ_EXPERTS:
            # Their scales and zero points are narrow. A few rows are multiplied as subnormal numbers.
            assert found["wide_loads"] >= 1 and found["keeps_subnormals"], found
        elif found["kernel"] == "_delta_step":
            # Its state has no alignment in the kernel's signature, only in a hint. It is loaded as it is stored, and
            # nothing else is stored widely.
            assert found["wide_loads"] >= 4 and found["wide_stores"] >= 4, found
        elif found["kernel"] in READ_WEIGHTS_OR_KV and found["aligned"]:
            # One short load each is for sinks or a short weight. A tile read piecemeal would take dozens.
            # A tree's mask is read a byte at a time, once, in a loop that is unrolled eight times.
            assert found["wide_loads"] >= 1 and found["narrow_loads"] <= 4 + 8 * found["has_tree"], found


@pytest.mark.parametrize("arch", [slow(arch) for arch in ("gfx1030", "gfx1100", "gfx1151")])
def test_odd_heads_fit_the_targets_with_the_fewest_registers(arch, forked_describer):
    objects = code_objects(arch, odd_heads_on(arch))
    assert {"_decode", "_extend"} <= {found["kernel"] for found in objects}
    assert [found for found in objects if found["spills"]] == []


@pytest.mark.parametrize("arch", [slow(arch) for arch in ("gfx1030", "gfx1100", "gfx1201")])
def test_bfloat16_scales_are_multiplied_in_float32(arch, forked_describer):
    objects = code_objects(arch, bfloat16_scales_on(arch))
    assert {"_dequantize", "_experts_gemm"} <= {found["kernel"] for found in objects}
    assert [found for found in objects if found["truncates"]] == []


@pytest.mark.parametrize("arch", [slow(arch) for arch in COMPILED_TARGETS])
def test_the_block_types_of_gguf(arch):
    target, objects = AMD_TARGETS[arch], code_objects(arch, gguf_sites(name.upper() for name in BLOCKS))
    assert {"_gemv", "_dequantize", *READ_EXPERTS} <= {found["kernel"] for found in objects}
    assert any(found["packed_dot"] for found in objects) == target.is_rdna
    assert [
        found for found in objects if found["spills"] or found["truncates"] or found["lds"] > target.lds_bytes
    ] == []
    # A tile of types with groups of 16 has too few codes for 128 bits in each lane.
    vectors = [found for found in objects if found["kernel"].endswith("gemv")]
    assert all(found["wide_loads"] and found["keeps_subnormals"] for found in vectors)


@pytest.mark.parametrize("head", [64, 128, 256])
@pytest.mark.parametrize("arch", COMPILED_TARGETS)
def test_a_part_of_k_gives_each_lane_128_bits(arch, head):
    """V's wide loads would hide narrower ones of K from the test above."""
    target = AMD_TARGETS[arch]
    for config in (decode_config(target, 1, head, 2), extend_config(target, head)):
        assert config.block_kv * min(head, config.block_dk) * 16 >= 128 * config.warps * target.wave_size

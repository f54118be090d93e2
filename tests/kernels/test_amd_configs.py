"""AMD's launch configs, run for their numbers on the GPU at hand, or in float16 under the interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.errors import OutOfResources

from sglang_amd_layers import Machine, decode_attention, explain, fp8_linear, int_linear, linear
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.hardware.targets import AMD_TARGETS, COMPILED_TARGETS, H100
from sglang_amd_layers.kernels.attention.heuristics import decode_config, extend_config
from sglang_amd_layers.kernels.configs import LoopConfig
from sglang_amd_layers.kernels.gemm.heuristics import gemm_config
from sglang_amd_layers.kernels.quantization.format import FP8_BLOCKS
from sglang_amd_layers.routing.op import Findings, adopt
from tests.kernels.amd_compiler import QUICK_MODELS, distinct_calls, odd_heads_on, sites_on
from tests.support import DEVICE, FP8, HALF, assert_close, linear_oracle, quantized_integers, randn, slow

GENERATIONS = ["gfx942", "gfx1100", "gfx1201"]


@pytest.fixture
def configs_of(monkeypatch):
    def take(arch):
        described = replace(Machine.for_arch(arch), interpreted=DEVICE == "cpu")
        monkeypatch.setattr("sglang_amd_layers.hardware.machine._detect", lambda device: described)
        return described

    if not torch.version.hip:
        # The other options are for AMD's compiler, and NVIDIA's refuses them.
        monkeypatch.setattr(
            LoopConfig, "options", lambda config: {"num_warps": config.warps, "num_stages": config.stages}
        )
    return take


def assert_right(label, case, route):
    arguments = case.arguments("cuda")
    expected = expected_of(case.op, arguments)
    result = case.op.function(**arguments, route=route)
    assert mismatch(case.op, outputs_of(case.op, result, arguments), expected) is None, label


@pytest.mark.gpu
@pytest.mark.parametrize("arch", COMPILED_TARGETS)
def test_configs_give_the_right_numbers(arch, configs_of, forked_describer):
    sites = sites_on(arch) | odd_heads_on(arch)
    calls = list(distinct_calls(configs_of(arch), sites))
    assert len(calls) > 20
    for call in calls:
        assert_right(*call)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", GENERATIONS)
def test_what_tune_tries_gives_the_right_numbers(arch, configs_of, monkeypatch, forked_describer):
    sites, right = sites_on(arch, QUICK_MODELS), 0
    described = configs_of(arch)
    for label, case, route in distinct_calls(described, sites):
        op, call = case.op, case.call()
        config = op.choose(call, described, route).config
        for name, varied in config.candidates().items() if isinstance(config, LoopConfig) else ():
            with monkeypatch.context() as patched:
                patched.setitem(op.routes, route, replace(op.routes[route], config=lambda *_, varied=varied: varied))
                adopt(Findings())
                try:
                    assert_right(f"{label}, {name}", case, route)
                    right += 1
                except OutOfResources:
                    print(f"{label}, {name}: too large for this GPU, so `tune` would pass it over")
    assert right > 50


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("arch", GENERATIONS)
def test_gemms_of_any_shape(arch, dtype, configs_of):
    configs_of(arch)

    @settings(max_examples=20)
    @given(
        st.sampled_from([1, 1, 2, 16]), st.sampled_from([3, 48, 130]), st.sampled_from([7, 130, 1000, 1024, 2112]),
        st.sampled_from([0, 1, 64]), st.sampled_from([None, "block", "channel"]),
    )  # fmt: skip
    def run(m, n, k, offset, scheme):
        x, bias = randn(m, k, dtype=dtype), randn(n, dtype=dtype)
        # What lies beside the rows must not be read.
        weight = torch.full((n, k + 2 * offset), torch.nan, device=DEVICE).to(FP8[0] if scheme else dtype)
        weight = weight[:, offset : offset + k].copy_(randn(n, k))
        if scheme is None:
            return assert_close(linear(x, weight, bias, route="triton"), linear_oracle(x, weight, bias), 1)
        rows, columns = (128, 128) if scheme == "block" else (1, k)
        scale = torch.rand(-(-n // rows), -(-k // columns), device=DEVICE) + 0.5
        exact = weight.double() * scale.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
        assert_close(fp8_linear(x, weight, scale, bias, route="triton"), linear_oracle(x, exact, bias), 1)

    run()


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("arch", [*GENERATIONS, slow("gfx1030")])
def test_integer_gemms_of_any_shape(arch, dtype, configs_of):
    configs_of(arch)

    @settings(max_examples=12)
    @given(
        st.sampled_from([1, 2, 3, 7, 17]), st.sampled_from([3, 48, 70]), st.sampled_from([4, 8]), st.booleans(),
        st.sampled_from([(32, 32), (96, 96), (352, 32), (576, 64), (1024, 128), (2304, 256), (2112, 2112)]),
    )  # fmt: skip
    def run(m, n, bits, zeros, k_and_group):
        k, group = k_and_group
        *weight, exact = quantized_integers(n, k, bits, group, zeros)
        x, bias = randn(m, k, dtype=dtype), randn(n, dtype=dtype)
        # On RDNA the default for a few rows is the packed dot product.
        for route in {"triton", explain(int_linear, x, *weight, bias).route}:
            assert_close(int_linear(x, *weight, bias, route=route), linear_oracle(x, exact, bias), 1)

    run()


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("fp8", FP8, ids=str)
@pytest.mark.parametrize("rows", [1, 4])
def test_every_byte_reads_rightly_at_every_place_in_a_word(configs_of, dtype, fp8, rows):
    configs_of("gfx1100")
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0, 0, 0)
    weight = torch.stack([values.roll(37 * place) for place in range(64)], dim=1).to(DEVICE)
    picks, scale = torch.eye(4, 64, dtype=dtype, device=DEVICE), torch.ones(1, 1, device=DEVICE)
    assert explain(fp8_linear, picks, weight.to(fp8), scale).config.fp8_words
    result = torch.cat([fp8_linear(x, weight.to(fp8), scale) for x in picks.split(rows)])
    assert torch.equal(result.float(), weight[:, :4].T)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_a_nan_key_is_not_rounded_away(configs_of, dtype):
    configs_of("gfx1100")
    q, keys, values = randn(1, 4, 64, dtype=dtype), *randn(2, 9, 1, 64, dtype=dtype)
    keys[3] = torch.nan
    indptr, indices = torch.tensor([0, 9], device=DEVICE), torch.arange(9, device=DEVICE)
    assert decode_attention(q, keys, values, indptr, indices, route="triton").isnan().all()


def test_only_cdna_gets_options_that_nvidias_compiler_would_refuse():
    for target in (H100, *AMD_TARGETS.values()):
        for config in (
            gemm_config(target, 16, 4096, 4096, FP8_BLOCKS),
            decode_config(target, 1, 128, 1),
            extend_config(target, 128),
        ):
            names = {name for one in (config, *config.candidates().values()) for name in one.options()}
            assert names == {"num_warps", "num_stages"} or target.matrix_unit == "mfma"


def test_tune_tries_on_amd_what_was_only_estimated():
    mi300x, radeon = AMD_TARGETS["gfx942"], AMD_TARGETS["gfx1100"]
    assert {"fewer programs", "more programs", "FP8 by bytes"} <= gemm_config(
        mi300x, 16, 4096, 4096, FP8_BLOCKS
    ).candidates().keys()
    assert {"fewer rows", "larger matrix instructions", "fewer registers"} <= extend_config(
        mi300x, 128
    ).candidates().keys()
    assert {"whole heads", "more waves"} <= decode_config(radeon, 1, 128, 2).candidates().keys()
    assert gemm_config(H100, 16, 4096, 4096, FP8_BLOCKS).candidates().keys() == {"one more stage", "more columns"}

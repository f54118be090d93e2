"""The double is as inexact as AITER's source says. On an Instinct, it is held to the real library."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from sglang_amd_layers import Machine, decode_attention, rms_norm
from sglang_amd_layers.models.dense import dense_model
from sglang_amd_layers.models.model import FALLBACK_SHAPES
from sglang_amd_layers.server import defaults
from tests.support import ROOT, Pool, attention_oracle, doubled, norm_oracle, randn


def relative(actual, exact):
    """(RMS error, bias)"""
    error = actual.double() - exact
    return float(error.norm() / exact.norm()), float((error * exact.sign()).sum() / exact.abs().sum())


def norm_errors(dtype):
    x, weight = randn(64, 1024, dtype=dtype), randn(1024, dtype=dtype)
    return relative(rms_norm(x, weight, route="aiter"), norm_oracle(x, weight))


def decode_errors(kv_dtype):
    pool, q = Pool([300] * 16, 2, 128, kv_dtype), randn(16, 8, 128, dtype=torch.bfloat16) * 2
    exact = torch.cat([attention_oracle(q[i : i + 1], *pool.request(i)) for i in range(len(q))])
    return relative(decode_attention(q, pool.k, pool.v, pool.indptr, pool.indices, route="aiter"), exact)


@pytest.mark.parametrize("arch, truncates", [("gfx942", True), ("gfx950", False)])
def test_n6_its_norm_truncates_bfloat16_before_cdna4(pretend, arch, truncates):
    pretend(arch, "strict")
    assert (norm_errors(torch.bfloat16)[1] < -0.002) == truncates and abs(norm_errors(torch.float16)[1]) < 1e-5


def test_its_decode_works_in_fp8_on_an_fp8_pool_so_our_backend_is_the_default(pretend):
    pretend("gfx942", "strict")
    model = dense_model(replace(FALLBACK_SHAPES, kv_dtype="fp8_e4m3"), Machine.detect())
    assert defaults.attention_backend(Machine.for_arch("gfx942", {"aiter"}), model).backend == "triton"
    assert defaults.attention_backend(Machine.for_arch("gfx942", {"aiter"}), model, "aiter").backend == "aiter"
    assert decode_errors(torch.bfloat16)[0] < 0.004 and 0.03 < decode_errors(torch.float8_e4m3fnuz)[0] < 0.09


def test_an_empty_request_gets_zeros_though_the_kernel_leaves_nan(pretend, monkeypatch):
    aiter, left = pretend("gfx942", "strict"), []
    kernel = aiter.paged_attention_ragged
    monkeypatch.setattr(
        aiter, "paged_attention_ragged", lambda out, *rest: left.append((kernel(out, *rest), out.clone()))
    )
    pool = Pool([5, 0], 2, 64)
    result = decode_attention(randn(2, 8, 64), pool.k, pool.v, pool.indptr, pool.indices, route="aiter")
    assert left[0][1][1].isnan().all() and not result[1].any() and result[0].isfinite().all()


def inexactness():
    torch.manual_seed(0)
    fp8 = Machine.detect().pool_dtype(torch.float8_e4m3fn)
    norms = {f"norm in {dtype}": norm_errors(dtype) for dtype in (torch.float16, torch.bfloat16)}
    return norms | {f"decode on {dtype}": decode_errors(dtype) for dtype in (torch.bfloat16, fp8)}


def doubles_inexactness(arch, **variables):
    env = os.environ | doubled("strict", AITER_DOUBLE_ARCH=arch, **variables)
    output = subprocess.check_output([sys.executable, "-m", "tests.ops.test_aiter_double"], env=env, cwd=ROOT)
    return json.loads(output.splitlines()[-1])


def unlike(real, double):
    return [
        name
        for name, (rms, bias) in real.items()
        if not 2 / 3 < double[name][0] / rms < 3 / 2 or abs(double[name][1] - bias) > rms / 4
    ]


@pytest.mark.gpu
def test_the_double_errs_as_the_real_aiter_does():
    machine = Machine.detect()
    if not machine.target.suits_aiter or machine.lacks("aiter"):
        pytest.skip("needs AITER, on gfx942 or gfx950")
    assert not unlike(inexactness(), doubles_inexactness(machine.target.name))


@pytest.mark.full
def test_that_comparison_tells_one_targets_double_from_anothers(pretend):
    pretend("gfx942", "strict")
    real = inexactness()
    assert not unlike(real, doubles_inexactness("gfx942", REHEARSE_ROUTES_ONLY="gfx942"))
    cdna4 = doubles_inexactness("gfx950", REHEARSE_ROUTES_ONLY="gfx950")
    assert unlike({name: real[name] for name in real.keys() & cdna4}, cdna4) == ["norm in torch.bfloat16"]


if __name__ == "__main__":
    print(json.dumps(inexactness()))

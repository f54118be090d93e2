import pytest
import torch

from sglang_amd_layers import (
    Machine,
    decode_attention,
    explain,
    extend_attention,
    fp8_linear,
    int_linear,
    linear,
    rms_norm,
)
from sglang_amd_layers.ops.norm import RMS_NORM
from sglang_amd_layers.routing.op import Findings, adopt, call_of
from sglang_amd_layers.settings import settings
from tests.support import DEVICE, indptr, meta, quantized_integers, randn

POOL, INDEX = meta(100_000, 8, 128), meta(9, dtype=torch.int32)
CALLS = {
    "dense norm": (rms_norm, meta(8, 4096), meta(4096)),
    "strided norm": (rms_norm, meta(2048, 48, 128)[:, :32], meta(128)),
    "few rows": (linear, meta(4, 4096), meta(6144, 4096)),
    "strided rows": (linear, meta(64, 8192)[:, :4096], meta(6144, 4096)),
    "huge output": (linear, meta(41944, 5120), meta(51200, 5120)),
    "decode": (decode_attention, meta(8, 32, 128), POOL, POOL, INDEX, INDEX),
}
PORTABLE = ["triton", "triton", "torch", "torch", "torch_chunked", "triton"]
WITH_AITER = ["aiter", "triton", "aiter", "aiter_copy", "aiter_chunked", "aiter"]


@pytest.mark.parametrize(
    "arch, libraries, routes",
    [
        ("gfx942", {"aiter"}, ["triton", *WITH_AITER[1:]]),
        ("gfx950", {"aiter", "flashinfer"}, WITH_AITER),
        ("gfx942", set(), PORTABLE),
        *(
            (arch, {"aiter", "flashinfer"}, PORTABLE)
            for arch in ("gfx90a", "gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
        ),
        ("sm90", {"flashinfer"}, ["flashinfer", "triton", "torch", "torch", "torch", "triton"]),
        ("sm90", set(), ["triton", "triton", "torch", "torch", "torch", "triton"]),
        ("cpu", set(), ["torch"] * 6),
    ],
)
def test_golden_routes(arch, libraries, routes):
    machine = Machine.for_arch(arch, libraries=libraries)
    assert [explain(*call, machine=machine).route for call in CALLS.values()] == routes


def test_findings_reorder_and_disabling_but_never_enable(pretend, monkeypatch):
    monkeypatch.setenv("SGLANG_AMD_LAYERS_PREFER", "linear=aiter")
    pretend("gfx950", "strict")
    dense, odd = (rms_norm, randn(4, 64), randn(64)), (rms_norm, randn(4, 63), randn(63))
    keys = [call_of(*call)[1].timing_key for call in (dense, odd)]
    adopt(
        Findings(
            fastest={"rms_norm": dict(zip(keys, ["torch", "aiter"], strict=True))},
            configs={"rms_norm": {keys[1]: [{"block_m": 0}]}},
        )
    )
    assert [explain(*call).route for call in (dense, odd)] == ["torch", "triton"]
    assert explain(*CALLS["huge output"]).route == "aiter_chunked"
    adopt(Findings(disabled={"rms_norm": {"aiter": "it hung"}}))
    decision = explain(*dense)
    assert decision.route == "triton" and "it hung" in decision.rejected["aiter_copy"]
    assert explain(*dense, machine=Machine.for_arch("gfx950", {"aiter"})).route == "aiter"


def test_strict_mode_refuses_an_unplanned_route(pretend, monkeypatch):
    monkeypatch.setenv("SGLANG_AMD_LAYERS_STRICT", "1")
    pretend("gfx942", "strict")
    assert settings().strict
    RMS_NORM.planned = {"aiter"}
    rms_norm(randn(4, 64), randn(64))
    with pytest.raises(RuntimeError, match=r"fell back to triton \(AITER would need a copy"):
        rms_norm(randn(4, 128)[:, :64], randn(64))


def test_explain_takes_only_our_ops():
    with pytest.raises(ValueError, match="not a routed op"):
        explain(torch.nn.functional.linear, meta(1, 8), meta(8, 8))


def test_the_ops_compile_as_one_graph():
    gain, weight, cache = randn(64), randn(64, 64), randn(9, 1, 32)
    quantized, scale = weight.to(torch.float8_e4m3fn), torch.ones(1, 1, device=DEVICE)
    integers = quantized_integers(64, 64, 4, 32)[:3]
    bounds, tokens, slots = indptr([4, 5]), indptr([1, 1]), torch.arange(9, device=DEVICE)

    def block(x):
        y, residual = rms_norm(rms_norm(x, gain), gain, residual=x)
        q = fp8_linear(int_linear(linear(y, weight), *integers) / 8, quantized, scale).view(2, 2, 32) / 64
        q = decode_attention(q, cache, cache, bounds, slots)
        return extend_attention(q, cache[:2], cache[:2], cache, cache, tokens, bounds, slots), residual

    x = randn(2, 64)
    assert all(map(torch.equal, torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x)))

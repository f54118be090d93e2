import pytest
import torch

from sglang_amd_layers import explain, fp8_linear
from tests.support import DEVICE, FP8, HALF, assert_close, linear_oracle, randn

N, K = 272, 640
SCALES = {"block": ((3, 5), (128, 128)), "channel": ((N, 1), (1, K)), "tensor": ((1, 1), (N, K))}


def quantized(scheme, fp8):
    shape, (rows, columns) = SCALES[scheme]
    weight, scale = (torch.randn(N, K) * 30).to(fp8), (torch.rand(shape) + 0.5) / 300
    exact = weight.double() * scale.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:N, :K]
    return weight.to(DEVICE), scale.to(DEVICE), exact.to(DEVICE)


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("scheme, fp8", [*((scheme, FP8[0]) for scheme in SCALES), ("block", FP8[1])], ids=str)
@pytest.mark.parametrize("m", [1, 16, 40, 130])
def test_every_route_matches_the_dequantized_weight(dtype, scheme, fp8, m):
    weight, scale, exact = quantized(scheme, fp8)
    x, bias = randn(m, K, dtype=dtype), randn(N, dtype=dtype)
    assert explain(fp8_linear, x, weight, scale, bias).route == ("triton" if m <= 128 else "triton_dequantized")
    for route in (None, "triton_dequantized", "torch"):
        assert_close(fp8_linear(x, weight, scale, bias, route=route), linear_oracle(x, exact, bias), 2)


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("fp8", FP8, ids=str)
@pytest.mark.parametrize("route", ["triton", "triton_dequantized"])
def test_l8_every_byte_reads_as_its_own_format(pretend, dtype, fp8, route):
    pretend("gfx942")
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0, 0, 0)
    weight = values.view(16, 16).to(fp8).to(DEVICE)
    result = fp8_linear(torch.eye(16, dtype=dtype, device=DEVICE), weight, torch.ones(1, 1, device=DEVICE), route=route)
    assert torch.equal(result.T.flatten().float().cpu(), values)


@pytest.mark.parametrize("scheme", SCALES)
def test_a_large_weight_is_widened_piece_by_piece(monkeypatch, scheme):
    monkeypatch.setattr("sglang_amd_layers.ops.quantization.linear.COPY_BYTES", 128 * K * 2)
    weight, scale, exact = quantized(scheme, FP8[0])
    x = randn(2, 70, K)
    assert_close(fp8_linear(x, weight, scale), linear_oracle(x, exact), 2)


def test_scales_of_another_shape_are_refused():
    weight, _, _ = quantized("block", FP8[0])
    with pytest.raises(ValueError, match="one scale per 128 x 128 block"):
        fp8_linear(randn(1, K), weight, torch.ones(9, 20, device=DEVICE))


@pytest.mark.parametrize("route", [None, "triton_dequantized", "torch"])
@pytest.mark.parametrize("n, k", [(0, 128), (128, 0)])
def test_an_empty_weight_gives_the_bias(route, n, k):
    weight, bias = randn(n, k, dtype=FP8[0]), randn(n)
    result = fp8_linear(randn(3, k), weight, torch.ones(1, 1, device=DEVICE), bias, route=route)
    assert torch.equal(result, bias.expand(3, n))

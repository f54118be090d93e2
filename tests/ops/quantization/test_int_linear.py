import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_amd_layers import explain, int_linear, pack_int_weight
from sglang_amd_layers.ops.gemm import chunking
from tests.support import DEVICE, HALF, assert_close, linear_oracle, meta, quantized_integers, randn, views

N, K = 136, 384


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize(
    "bits, group, zeros", [(4, 32, False), (4, 64, True), (4, 128, True), (4, K, True), (8, K, False)]
)
@pytest.mark.parametrize("m", [1, 2, 16, 40, 257])
def test_every_route_matches_the_dequantized_weight(dtype, bits, group, zeros, m):
    *weight, exact = quantized_integers(N, K, bits, group, zeros)
    x, bias = randn(m, K, dtype=dtype), randn(N, dtype=dtype)
    assert explain(int_linear, x, *weight, bias).route == ("triton" if m <= 256 else "triton_dequantized")
    for route in (None, "triton_dequantized", "torch"):
        assert_close(int_linear(x, *weight, bias, route=route), linear_oracle(x, exact, bias), 2)


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("scale_dtype", HALF, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("route, rows", [("triton", 2), ("triton", 32), ("triton_dequantized", 32), ("torch", 32)])
def test_every_code_reads_exactly_at_every_place_from_both_ends_of_the_zero_points(
    dtype, scale_dtype, bits, route, rows
):
    every = torch.arange(2**bits, device=DEVICE)
    codes = torch.stack([every.roll(5 * place) for place in range(32)], dim=1).repeat(2, 1)
    zero = every[[0, -1]].repeat_interleave(2**bits).to(torch.uint8)[None]
    scale = torch.tensor([[0.5, -2]], dtype=scale_dtype, device=DEVICE).repeat(1, 2**bits)
    picks, weight = torch.eye(32, dtype=dtype, device=DEVICE), pack_int_weight(codes, bits)
    result = torch.cat([int_linear(x, weight, scale, zero, route=route) for x in picks.split(rows)])
    assert torch.equal(result.float(), (codes.T - zero) * scale.float())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [32, 257])
def test_a_code_times_a_bfloat16_scale_is_rounded_to_nearest(rows):
    weight = pack_int_weight(torch.full((N, 32), 11, device=DEVICE), 4)
    scale = torch.full((1, N), 1.0078125, dtype=torch.bfloat16, device=DEVICE)
    picks = torch.eye(32, dtype=torch.bfloat16, device=DEVICE).repeat(9, 1)[:rows]
    assert int_linear(picks, weight, scale).unique().tolist() == [3.03125]


@pytest.mark.parametrize("dtype", [torch.float32 if DEVICE == "cpu" else torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**48])
def test_one_row_keeps_its_precision_far_from_1(dtype, size):
    *weight, exact = quantized_integers(N, K, 4, 128)
    x = randn(1, K, dtype=dtype) * size
    assert_close(int_linear(x, *weight, route="triton"), linear_oracle(x, exact))


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(rows, value):
    x = randn(rows + 1, K)
    x[0, -1] = value
    finite = int_linear(x, *quantized_integers(N, K, 4, 128)[:3]).isfinite()
    assert not finite[0].any() and finite[1:].all()


@settings(max_examples=15)
@given(st.sampled_from([(64,), (0, 64), (3, 64), (2, 3, 64)]).flatmap(views))
def test_any_view_of_x_is_read_rightly_and_left_alone(x):
    *weight, exact = quantized_integers(24, 64, 4, 32)
    before = x.clone()
    assert_close(int_linear(x, *weight), linear_oracle(x, exact), 2)
    assert torch.equal(x, before)


@pytest.mark.parametrize("route", ["triton_dequantized", "torch"])
def test_a_large_weight_is_widened_piece_by_piece(monkeypatch, route):
    monkeypatch.setattr("sglang_amd_layers.ops.quantization.linear.COPY_BYTES", 128 * K * 2)
    *weight, exact = quantized_integers(N, K, 4, 64)
    x, bias = randn(2, 70, K), randn(N)
    assert explain(int_linear, x, *weight, route=route).config.columns == 128
    assert_close(int_linear(x, *weight, bias, route=route), linear_oracle(x, exact, bias), 2)


def test_no_call_reaches_the_size_limit(pretend, monkeypatch):
    pretend("gfx1100")
    monkeypatch.setattr(chunking, "LIMIT_BYTES", 100 * K * 2)
    *weight, exact = quantized_integers(N, K, 4, 128)
    x = randn(250, K)
    decision = explain(int_linear, x, *weight)
    assert "reach 2^31 bytes" in decision.rejected["triton"] and decision.config.rows == 99
    assert_close(int_linear(x, *weight), linear_oracle(x, exact), 2)


def test_strided_scales_are_served_by_torch():
    weight, scale, zero, exact = quantized_integers(N, K, 4, 128)
    x, scale = randn(3, K), scale.T.contiguous().T
    assert explain(int_linear, x, weight, scale, zero).route == "torch"
    assert_close(int_linear(x, weight, scale, zero), linear_oracle(x, exact), 2)


def test_a_weight_with_no_rows_gives_no_columns():
    assert int_linear(randn(3, K), *quantized_integers(0, K, 4, 128)[:3]).shape == (3, 0)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"x": meta(2, 200)}, "K a positive multiple of 32"),
        ({"x": meta(2, 0)}, "K a positive multiple of 32"),
        ({"weight": meta(8, 12, dtype=torch.int32)}, "with pack_int_weight"),
        ({"weight": meta(8, 24, dtype=torch.uint8)}, "with pack_int_weight"),
        ({"scale": meta(8, 3)}, r"\[groups, 8\]"),
        ({"scale": meta(2, 8)}, "2 groups do not suit K = 192"),
        ({"scale": meta(12, 8)}, "12 groups do not suit K = 192"),
        ({"scale": meta(0, 8)}, "0 groups do not suit K = 192"),
        ({"zero": meta(3, 8, dtype=torch.int8)}, "zero must be uint8"),
        ({"bias": meta(9)}, "bias must be"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(changes, message):
    arguments = {"x": meta(2, 192), "weight": meta(8, 24, dtype=torch.int32), "scale": meta(3, 8)}
    assert explain(int_linear, **arguments).route
    with pytest.raises(ValueError, match=message):
        explain(int_linear, **arguments | changes)


@pytest.mark.parametrize(
    "codes, bits, message",
    [
        (torch.full((2, 32), -1), 4, "Add 8 to signed ones"),
        (torch.full((2, 32), 16), 4, "run from 0 to 15"),
        (torch.full((2, 32), 1.0), 4, "must be integers"),
        (torch.full((2, 40), 1), 4, "a multiple of 32"),
        (torch.full((2, 32), 1), 3, "4 or 8"),
    ],
)
def test_codes_that_would_not_read_back_are_not_packed(codes, bits, message):
    with pytest.raises(ValueError, match=message):
        pack_int_weight(codes, bits)


def test_the_packed_layout_stays_as_users_may_have_stored_it():
    codes = torch.arange(32)[None]
    assert pack_int_weight(codes // 2, 4).numpy().view("u4").tolist() == [
        [0xC840C840, 0xD951D951, 0xEA62EA62, 0xFB73FB73]
    ]
    packed_bytes = pack_int_weight(codes, 8).view(torch.uint8).flatten().tolist()
    assert packed_bytes[:18] == [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15, 16, 24]

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_amd_layers import Machine, explain, rms_norm
from tests.support import DEVICE, HALF, assert_close, meta, norm_oracle, randn, views

LAYOUTS = {
    "dense": lambda dtype: randn(5, 256, dtype=dtype),
    "one dimension": lambda dtype: randn(64, dtype=dtype),
    "N1 heads of packed qkv": lambda dtype: randn(6, 12, 64, dtype=dtype)[:, 8:10],
    "N2 leading one": lambda dtype: randn(1, 9, 5120, dtype=dtype),
    "N3 huge stride of a size-1 dimension": lambda dtype: randn(4096, dtype=dtype).as_strided(
        (32, 1, 128), (128, 4194304, 1)
    ),
    "row strided": lambda dtype: randn(4, 512, dtype=dtype)[:, 128:256],
    "unaligned": lambda dtype: randn(4 * 64 + 1, dtype=dtype)[1:].view(4, 64),
    "transposed": lambda dtype: randn(64, 7, dtype=dtype).T,
    "broadcast": lambda dtype: randn(1, 64, dtype=dtype).expand(3, 64),
    "three strides": lambda dtype: randn(3, 4, 5, 32, dtype=dtype)[:, :3, :2],
    "N4 odd width": lambda dtype: randn(7, 769, dtype=dtype),
    "N7 no rows": lambda dtype: randn(0, 128, dtype=dtype),
    "N7 no tokens": lambda dtype: randn(0, 8, 128, dtype=dtype),
}


def check(x, weight, residual=None, route=None):
    inputs = [x, weight] if residual is None else [x, weight, residual]
    before = [tensor.clone() for tensor in inputs]
    result = rms_norm(x, weight, 1e-5, residual=residual, route=route)
    if residual is None:
        assert_close(result, norm_oracle(x, weight, 1e-5))
    else:
        total = x.double() + residual.double()
        assert_close(result[0], norm_oracle(total, weight, 1e-5))
        assert_close(result[1], total)
        assert result[0].dtype == result[1].dtype == x.dtype
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("dtype", [*HALF, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fused", [False, True])
def test_every_route_is_right_or_refuses_with_its_reason(pretend, layout, dtype, fused):
    pretend("gfx950", aiter="strict")
    x = LAYOUTS[layout](dtype)
    residual = LAYOUTS[layout](dtype) if fused else None
    weight = randn(x.shape[-1], dtype=dtype)
    rejected = explain(rms_norm, x, weight, residual=residual).rejected
    assert "triton_copy" not in rejected
    for route in ("aiter", "aiter_copy", "triton", "triton_copy", "torch"):
        if route in rejected:
            with pytest.raises(ValueError, match="cannot run") as refusal:
                rms_norm(x, weight, residual=residual, route=route)
            assert rejected[route] in str(refusal.value)
        else:
            check(x, weight, residual, route)


@pytest.mark.parametrize("layout", ["dense", "N2 leading one", "N3 huge stride of a size-1 dimension"])
def test_aiter_gets_dense_input_without_a_copy(pretend, monkeypatch, layout):
    aiter = pretend("gfx942", aiter="strict")
    pointers, kernel = [], aiter.rmsnorm2d_fwd
    monkeypatch.setattr(aiter, "rmsnorm2d_fwd", lambda x, *rest: pointers.append(x.data_ptr()) or kernel(x, *rest))
    x = LAYOUTS[layout](torch.float16)
    check(x, randn(x.shape[-1]))
    assert pointers == [x.data_ptr()]


@pytest.mark.parametrize(
    "weight_dtype, residual_dtype", [(torch.float32, torch.float16), (torch.float16, torch.float32)]
)
def test_n5_mixed_dtypes_avoid_aiter(pretend, weight_dtype, residual_dtype):
    aiter = pretend("gfx950", aiter="strict")
    check(randn(4, 128), randn(128, dtype=weight_dtype), randn(4, 128, dtype=residual_dtype))
    assert not aiter.calls


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_n6_rounding_has_no_bias_over_a_chain(dtype):
    rows = 512 if DEVICE == "cuda" else 2
    x, residual, weight = randn(rows, 4096, dtype=dtype), randn(rows, 4096, dtype=dtype), randn(4096, dtype=dtype)
    bias = []
    for _ in range(72):
        total = x.double() + residual.double()
        x, residual = rms_norm(x, weight, residual=residual, route="triton")
        for actual, exact in ((x, norm_oracle(total, weight)), (residual, total)):
            bias.append(((actual.double() - exact) * exact.sign()).sum() / exact.abs().sum())
    # Truncation would give about -0.35 of eps.
    assert torch.stack(bias).mean().abs() < 0.02 * torch.finfo(dtype).eps


def test_no_layout_reaches_aiter_outside_its_contract(pretend):
    aiter = pretend("gfx942", aiter="strict")

    @settings(max_examples=250 if DEVICE == "cpu" else 25)
    @given(st.data())
    def run(data):
        shape = (*data.draw(st.lists(st.integers(0, 3), max_size=3)), data.draw(st.sampled_from([64, 64, 40, 36])))
        x, weight = data.draw(views(shape)), data.draw(views(shape[-1:]))
        residual = data.draw(st.none() | views(shape))
        rejected = explain(rms_norm, x, weight, residual=residual).rejected
        for route in (None, *{"aiter", "aiter_copy"} - set(rejected)):
            check(x, weight, residual, route)

    run()
    assert aiter.calls["rmsnorm"] > 0


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: rms_norm(randn(2, 8), randn(4)), "must match the width"),
        (lambda: rms_norm(randn(2, 8), randn(8), residual=randn(1, 8)), "must have the shape"),
        (lambda: rms_norm(randn(2, 8), meta(8)), "one device"),
        (lambda: rms_norm(randn(2, 8), randn(8), route="cuda"), "Choose from: aiter"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_real_flashinfer(layout, dtype):
    if why := Machine.detect().lacks("flashinfer"):
        pytest.skip(why)
    x = LAYOUTS[layout](dtype)
    weight = randn(x.shape[-1], dtype=dtype)
    decision = explain(rms_norm, x, weight)
    assert (decision.route == "flashinfer") == layout.startswith(("dense", "one dimension", "N2", "N3"))
    check(x, weight)
    check(x, weight, randn(*x.shape, dtype=dtype), decision.route)


@pytest.mark.gpu(gib=8)
def test_offsets_past_2_to_the_31_and_no_allocation_but_the_output():
    q = torch.empty(360_000, 48, 128, dtype=torch.bfloat16, device=DEVICE).normal_()[:, :32]
    weight = randn(128, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = rms_norm(q, weight, route="triton")
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 2**21
    assert_close(out[-64:], norm_oracle(q[-64:], weight))

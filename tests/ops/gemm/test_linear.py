import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from sglang_amd_layers import explain, linear
from sglang_amd_layers.ops.gemm import chunking
from sglang_amd_layers.ops.gemm.linear import LINEAR
from tests.support import DEVICE, HALF, assert_close, linear_oracle, meta, randn, views

LAYOUTS = {
    "one row": lambda dtype: (randn(1, 1024, dtype=dtype), randn(96, 1024, dtype=dtype)),
    "ragged tiles": lambda dtype: (randn(13, 200, dtype=dtype), randn(50, 200, dtype=dtype)),
    "odd depth": lambda dtype: (randn(3, 77, dtype=dtype), randn(5, 77, dtype=dtype)),
    "batched": lambda dtype: (randn(2, 3, 64, dtype=dtype), randn(32, 64, dtype=dtype)),
    "vector": lambda dtype: (randn(64, dtype=dtype), randn(32, 64, dtype=dtype)),
    "many rows": lambda dtype: (randn(40, 64, dtype=dtype), randn(32, 64, dtype=dtype)),
    "no rows": lambda dtype: (randn(0, 64, dtype=dtype), randn(32, 64, dtype=dtype)),
    "L4 one sliced row": lambda dtype: (randn(1, 6288, dtype=dtype)[:, 6144:6272], randn(32, 128, dtype=dtype)),
    "L4 four sliced rows": lambda dtype: (randn(4, 6288, dtype=dtype)[:, 6144:6272], randn(32, 128, dtype=dtype)),
    "L5 padded weight": lambda dtype: (randn(2, 1024, dtype=dtype), randn(48, 1088, dtype=dtype)[:, :1024]),
    "L6 eight columns": lambda dtype: (randn(1, 5120, dtype=dtype), randn(8, 5120, dtype=dtype)),
    "transposed weight": lambda dtype: (randn(2, 64, dtype=dtype), randn(64, 32, dtype=dtype).T),
}


class GemmSizes(TorchFunctionMode):
    """Records the largest operand, in bytes, of each GEMM."""

    def __init__(self):
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is F.linear:
            self.sizes.append(max(args[0].nbytes, args[1].nbytes, result.nbytes))
        return result


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("biased", [False, True])
def test_every_route_is_right_or_refuses(pretend, layout, dtype, biased):
    pretend("gfx950", aiter="strict")
    x, weight = LAYOUTS[layout](dtype)
    bias = randn(len(weight), dtype=dtype) if biased else None
    rejected = explain(linear, x, weight, bias).rejected
    assert ("triton" in rejected) == (layout in ("many rows", "no rows", "transposed weight"))
    for route in LINEAR.routes:
        if route in rejected:
            with pytest.raises(ValueError, match="cannot run"):
                linear(x, weight, bias, route=route)
        else:
            # A library may round before the bias, or between the halves of a split K.
            assert_close(
                linear(x, weight, bias, route=route), linear_oracle(x, weight, bias), 1 if route == "triton" else 2
            )


def test_no_layout_reaches_aiter_outside_its_contract(pretend):
    aiter = pretend("gfx950", aiter="strict")

    @settings(max_examples=200)
    @given(st.data())
    def run(data):
        k, n = data.draw(st.sampled_from([64, 64, 36])), data.draw(st.sampled_from([1, 40]))
        x = data.draw(views((*data.draw(st.lists(st.integers(0, 3), max_size=2)), k)))
        weight, bias = data.draw(views((n, k))).to(x.dtype), data.draw(st.none() | views((n,)))
        bias = None if bias is None else bias.to(x.dtype)
        rejected = explain(linear, x, weight, bias).rejected
        for route in (None, *{"aiter", "aiter_copy", "aiter_chunked"} - set(rejected)):
            error = linear(x, weight, bias, route=route) - linear_oracle(x, weight, bias)
            assert (error.abs() < 0.05).all()

    run()
    assert aiter.calls["gemm"] > 0


@pytest.mark.parametrize(
    "arch, aiter", [("gfx950", "strict"), ("gfx942", "strict"), ("gfx1100", None), ("gfx1250", None)]
)
@pytest.mark.parametrize(
    "m, n, k",
    [(41944, 51200, 5120), (175000, 4096, 12288), (43691, 24576, 4096), (3, 262144, 8192)],
    ids=["L1", "L2", "L3", "huge weight"],
)
def test_no_call_reaches_2_to_the_31_bytes(pretend, arch, aiter, m, n, k):
    pretend(arch, aiter)
    assert explain(linear, meta(m, k), meta(n, k)).route == ("aiter_chunked" if aiter else "torch_chunked")
    with GemmSizes() as gemms:
        assert linear(meta(m, k), meta(n, k)).shape == (m, n)
    assert len(gemms.sizes) > 1 and max(gemms.sizes) < 2**31


def test_one_layer_just_under_the_limit_and_then_at_it(pretend):
    aiter = pretend("gfx950", aiter="strict")
    weight = meta(32768, 4096)
    linear(meta(32767, 4096), weight)
    assert aiter.calls["gemm"] == 1
    linear(meta(32768, 4096), weight)
    assert aiter.calls["gemm"] == 3
    assert {route: count.calls for route, count in LINEAR.counts.items()} == {"aiter": 1, "aiter_chunked": 1}


@pytest.mark.parametrize("route", ["aiter_chunked", "torch_chunked"])
def test_pieces_land_in_the_right_place(pretend, monkeypatch, route):
    pretend("gfx950", aiter="strict")
    monkeypatch.setattr(chunking, "LIMIT_BYTES", 2**16)
    x, weight, bias = randn(3, 50, 80)[..., :64], randn(1100, 64), randn(1100)
    with GemmSizes() as gemms:
        result = linear(x, weight, bias, route=route)
    assert len(gemms.sizes) == 6 * 5
    assert_close(result, linear_oracle(x, weight, bias), 2)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: linear(randn(2, 8), randn(4, 16)), r"must be \[N, K\]"),
        (lambda: linear(randn(2, 8), randn(4, 8), randn(5)), "bias must be"),
        (lambda: linear(randn(2, 8), randn(4, 8).float()), "Cast one"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu(gib=18)
@pytest.mark.parametrize("arch, aiter", [("gfx950", "strict"), ("gfx1100", None)])
def test_real_outputs_past_2_to_the_31(pretend, arch, aiter):
    pretend(arch, aiter)
    x, weight = randn(41944, 5120, dtype=torch.bfloat16), randn(51200, 5120, dtype=torch.bfloat16)
    result = linear(x, weight)
    rows = torch.cat([torch.arange(0, 41944, 997), torch.tensor([20735, 20736, 41943])])
    assert_close(result[rows], linear_oracle(x[rows], weight), 2)


@pytest.mark.gpu
def test_l7_a_captured_graph_replays():
    x, weight = randn(4, 4096), randn(512, 4096)
    linear(x, weight, route="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = linear(x, weight, route="triton")
    for _ in range(3):
        x.copy_(torch.randn_like(x, device=DEVICE))
        graph.replay()
        assert_close(result, linear_oracle(x, weight))

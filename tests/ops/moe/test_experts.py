"""`experts` and `choose_experts` against float64, on inputs that their own examples do not make."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sglang_amd_layers import Machine, choose_experts, experts, explain, pack_mxfp4_weight
from sglang_amd_layers.kernels.moe.pairs import launch_sort
from sglang_amd_layers.ops.moe.examples import example
from sglang_amd_layers.ops.moe.experts import routed_experts
from sglang_amd_layers.routing.examples import Tensors
from sglang_amd_layers.routing.op import call_of
from tests.support import DEVICE, HALF, assert_close, meta, quantized_integers, randn

ROUTES = ["triton", "torch"]
F32, I32, U8 = torch.float32, torch.int32, torch.uint8


def oracle(x, shares, ids, gate_up, down):
    """One token and one expert at a time."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for token, slot in ((ids >= 0) & (ids < len(down))).nonzero().tolist():
        gate, up = (gate_up[ids[token, slot]].double() @ x[token].double()).chunk(2)
        total[token] += shares[token, slot] * (down[ids[token, slot]].double() @ (gate * gate.sigmoid() * up))
    return total


def plain(count, hidden=64, width=32, dtype=torch.float16):
    return randn(count, 2 * width, hidden, dtype=dtype) / hidden**0.5, randn(count, hidden, width, dtype=dtype) / 4


def choices(tokens, count, top_k):
    return choose_experts(randn(tokens, count), top_k, route="torch")


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_any_sizes_and_ids(route, dtype):
    @settings(max_examples=12)
    @given(st.sampled_from([1, 2, 5, 40]), st.sampled_from([1, 3, 17]), st.integers(1, 3), st.sampled_from([72, 264]))
    def check(tokens, count, top_k, hidden):
        x, weights = randn(tokens, 2 * hidden, dtype=dtype)[:, ::2], plain(count, hidden, 40, dtype)
        # Repeated, of another rank, and past the last: none may be read from.
        ids = torch.randint(-1, count + 1, (tokens, top_k), dtype=I32, device=DEVICE)
        shares = torch.rand(tokens, top_k, device=DEVICE)
        assert_close(experts(x, shares, ids, *weights, route=route), oracle(x, shares, ids, *weights), roundings=4)

    check()


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("route", ROUTES)
def test_integers_as_the_dense_op_packs_them(route, tokens):
    stored = {"gate_up": (128, 96), "down": (96, 64)}
    stacked = {
        name: [torch.stack(parts) for parts in zip(*(quantized_integers(n, k, 4, 32) for _ in range(3)), strict=True)]
        for name, (n, k) in stored.items()
    }
    parts = ("", "_scale", "_zero")
    arguments = {name + part: one for name in stored for part, one in zip(parts, stacked[name], strict=False)}
    x, chosen = randn(tokens, 96) / 4, choices(tokens, 3, 2)
    exact = oracle(x, *chosen, stacked["gate_up"][-1], stacked["down"][-1])
    assert_close(experts(x, *chosen, **arguments, route=route), exact, roundings=4)


@pytest.mark.parametrize("tokens", [1, 9, 40])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_mxfp4_as_transformers_reads_it(route, dtype, tokens):
    arguments, exact = {}, []
    for name, n, k in (("gate_up", 128, 96), ("down", 96, 64)):
        blocks, scales = torch.randint(256, (2, n, k // 32, 16)).byte(), torch.randint(121, 125, (2, n, k // 32)).byte()
        exact.append(convert_moe_packed_tensors(blocks, scales, dtype=F32).mT.to(DEVICE))
        codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(2)
        arguments[name] = torch.stack([pack_mxfp4_weight(one) for one in codes]).to(DEVICE)
        arguments[f"{name}_scale"] = scales.mT.contiguous().to(DEVICE)
    x, chosen = randn(tokens, 96, dtype=dtype), choices(tokens, 2, 2)
    assert_close(experts(x, *chosen, **arguments, route=route), oracle(x, *chosen, *exact), roundings=4)


def test_the_mxfp4_layout_stays_as_users_may_have_stored_it():
    packed = pack_mxfp4_weight(torch.arange(32)[None] // 2)
    assert packed.numpy().view("u4").tolist() == [[0x89088908, 0x9B1A9B1A, 0xAD2CAD2C, 0xBF3EBF3E]]


@pytest.mark.parametrize("tokens, count", [(2, 32), (20, 4)])
@pytest.mark.parametrize("route", ROUTES)
def test_a_graphs_padding_reaches_no_real_token(route, tokens, count):
    x, logits, weights = randn(tokens, 64), randn(tokens, count), plain(count)
    x[-1] = logits[-1] = torch.nan
    shares, ids = choose_experts(logits, 2, route=route)
    assert ids.min() >= 0 and ids.max() < count
    result = experts(x, shares, ids, *weights, route=route)
    assert_close(result[:-1], oracle(x, shares, ids, *weights)[:-1], roundings=4)


@pytest.mark.parametrize("tokens, count", [(1, 32), (2, 32), (20, 4)])
@pytest.mark.parametrize("route", ROUTES)
def test_the_share_of_an_absent_expert_is_never_read(route, tokens, count):
    x, weights = randn(tokens, 64), plain(count)
    ids = torch.tensor([[1, -1, count, -1]] * tokens, dtype=I32, device=DEVICE)
    shares = torch.tensor([[0.5, torch.nan, torch.inf, -torch.inf]] * tokens, device=DEVICE)
    assert_close(experts(x, shares, ids, *weights, route=route), oracle(x, shares, ids, *weights), roundings=4)


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_batch(route):
    shares, ids = choose_experts(randn(0, 4), 2, route=route)
    assert experts(randn(0, 64), shares, ids, *plain(4), route=route).shape == (0, 64) and ids.shape == (0, 2)


@pytest.mark.parametrize("pairs, rows", [(1, 16), (2500, 16), (2500, 64)])
def test_the_sort_gives_each_pair_one_place_in_a_block_of_its_expert(pairs, rows):
    # One expert has more blocks than are written at once, and another has no pair.
    ids = torch.multinomial(torch.tensor([1, 30, 0, 1, 1.0]), pairs, True).int().to(DEVICE) - 1
    order, blocks = (tensor.tolist() for tensor in launch_sort(ids[:, None], 4, rows))
    found = [(expert, pair) for expert, at, count in blocks for pair in order[at : at + max(0, min(count, rows))]]
    assert found == sorted((expert, pair) for pair, expert in enumerate(ids.tolist()) if expert >= 0)


def test_deterministic_mode_has_one_launch_config():
    def config(tokens):
        chosen, weights = (meta(tokens, 2, dtype=dtype) for dtype in (F32, I32)), (meta(8, 64, 64), meta(8, 64, 32))
        op, call = call_of(experts, meta(tokens, 64), *chosen, *weights)
        return op.choose(type(call)(**vars(call) | {"batch_invariant": True}), Machine.for_arch("gfx1100")).config

    assert len({config(tokens) for tokens in (1, 13, 5000)}) == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_tie_goes_to_the_lower_id(route):
    logits = torch.tensor([[0.0, 1, 1, 0, 1, 1]], device=DEVICE)
    assert choose_experts(logits, 3, route=route)[1].tolist() == [[1, 2, 4]]
    shares, ids = choose_experts(logits, 2, groups=3, kept_groups=1, route=route)
    assert ids.tolist() == [[1, 0]] and shares.tolist() == [pytest.approx([0.731059, 0.268941], abs=1e-6)]


def test_they_are_custom_ops_under_torch_compile():
    def layer(x, logits, gate_up, down):
        return experts(x, *choose_experts(logits, 2), gate_up, down)

    arguments = randn(5, 64), randn(5, 4), *plain(4)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(*arguments), layer(*arguments))


def test_a_layers_call_is_one_too():
    make = Tensors(torch.float16, torch.float16, torch.device(DEVICE))
    arguments = example(make, 5, experts=3, top_k=2, hidden=64, width=32, format="int4 1x32 float16 zero_point")

    def layer(x):
        return routed_experts(**arguments | {"x": x})

    x = arguments["x"]
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("route", ROUTES)
def test_gpt_oss_clamps_its_gate_and_its_up_projection(route, tokens):
    x, (gate_up, down), (weights, ids) = 2 * randn(tokens, 64), plain(1), choices(tokens, 1, 1)
    gate, up = (x.double() @ gate_up[0].double().T).chunk(2, 1)
    gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
    exact = (gate * (1.25 * gate).sigmoid() * (up + 1)) @ down[0].double().T
    result = experts(x, weights, ids, gate_up, down, activation="clamped", alpha=1.25, limit=1.5, route=route)
    assert_close(result, exact, roundings=4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("route", ROUTES)
def test_a_graph_follows_new_choices_and_repeats_its_result(route, tokens):
    x, (shares, ids), weights, graph = randn(tokens, 64), choices(tokens, 8, 2), plain(8), torch.cuda.CUDAGraph()
    experts(x, shares, ids, *weights, route=route)
    with torch.cuda.graph(graph):
        result = experts(x, shares, ids, *weights, route=route)
    ids.copy_(7 - ids)
    replays = [graph.replay() or result.clone() for _ in range(20)]
    assert_close(replays[0], oracle(x, shares, ids, *weights), roundings=4)
    assert all(torch.equal(replay, replays[0]) for replay in replays)


@pytest.mark.gpu(gib=8)
@pytest.mark.parametrize("tokens", [1, 600])
def test_experts_past_two_to_the_31_elements(tokens):
    gate_up, down = (torch.empty(1100, n, k, dtype=torch.float16, device=DEVICE) for n, k in ((512, 4096), (4096, 256)))
    gate_up[-2:], down[-2:] = plain(2, 4096, 256)
    x, (shares, ids) = randn(tokens, 4096), choices(tokens, 2, 2)
    result = experts(x, shares, ids + 1098, gate_up, down, route="triton")
    assert_close(result[:8], oracle(x[:8], shares, ids[:8], gate_up[-2:], down[-2:]), roundings=4)


PACKED = {
    "gate_up": meta(4, 128, 12, dtype=I32), "gate_up_scale": meta(4, 3, 128),
    "down": meta(4, 96, 8, dtype=I32), "down_scale": meta(4, 1, 96),
}  # fmt: skip


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"x": meta(2, 1, 96)}, r"x must be floats \[tokens, hidden\]"),
        ({"ids": meta(2, 2, dtype=torch.int64)}, "float32 and int32"),
        ({"shares": meta(2, 3, dtype=F32)}, "float32 and int32"),
        ({"activation": "relu"}, "Choose from: silu"),
        ({"gate_up": meta(4, 128, 96, dtype=torch.float16)}, "in x's dtype"),
        ({"gate_up": meta(4, 128, 9, dtype=I32)}, "not 4 weights"),
        ({"down": meta(4, 96, 64)}, "in one format"),
        ({"down": meta(3, 96, 8, dtype=I32)}, "not 4 weights"),
        ({"down_scale": None}, r"down_scale must be .* \[4, groups, 96\]"),
        ({"gate_up_scale": meta(4, 3, 1)}, "gate_up_scale must be"),
        ({"gate_up_scale": meta(4, 2, 128)}, "2 groups do not suit K = 96"),
        ({"down_zero": meta(4, 2, 96, dtype=U8)}, "down_zero is for integers"),
        ({"down_scale": meta(4, 1, 96, dtype=U8), "down_zero": meta(4, 1, 96, dtype=U8)}, "down_zero is for integers"),
        ({"down_bias": meta(4, 96)}, "down_bias must be float32"),
        ({"gate_up": meta(4, 128, 96), "down": meta(4, 96, 64)}, "leave out its scale"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(changes, message):
    arguments = {"x": meta(2, 96), "shares": meta(2, 2, dtype=F32), "ids": meta(2, 2, dtype=I32), **PACKED}
    assert explain(experts, **arguments).route
    with pytest.raises(ValueError, match=message):
        explain(experts, **arguments | changes)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"logits": meta(12)}, "logits must be floats"),
        ({"scoring": "tanh"}, "Choose from: softmax"),
        ({"bias": meta(11)}, r"shape \(12,\)"),
        ({"groups": 5}, "do not make 5 groups"),
        ({"groups": 12, "kept_groups": 4, "bias": meta(12)}, "two experts or more"),
        ({"groups": 6, "kept_groups": 1}, "top_k must be from 1 to 2"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        explain(choose_experts, **{"logits": meta(2, 12), "top_k": 3} | changes)

"""The fused decode step of the gated delta net, held to transformers' own steps."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated, torch_recurrent_gated_delta_rule

from sglang_amd_layers.ops.attention.delta_step import delta_step, example
from sglang_amd_layers.routing.examples import Tensors
from tests.support import DEVICE, HALF, assert_close

K_HEADS, V_HEADS, HEAD = 2, 6, 128
ROUTES = pytest.mark.parametrize("route", ["triton", "torch"])


def arguments(dtype=torch.float16, hidden=320):
    """Rows 0 and 2 are requests, and row 1 pads a graph."""
    return example(Tensors(dtype, dtype, torch.device(DEVICE)), 3, K_HEADS, V_HEADS, HEAD, HEAD, "float32", hidden)


def by_transformers(call, row):
    """In float32. Returns the output and the next state."""
    qkv, z, x = (call[name][row].float() for name in ("qkv", "z", "x"))
    b, a = (x if call["ba_weight"] is None else call["ba_weight"].float() @ x).view(2, 1, 1, V_HEADS)
    q, k, v = qkv.view(1, 1, -1, HEAD).split([K_HEADS, K_HEADS, V_HEADS], 2)
    read, state = torch_recurrent_gated_delta_rule(
        *(heads.repeat_interleave(V_HEADS // K_HEADS, 2) for heads in (q, k)), v,
        g=-call["a_log"].exp() * F.softplus(a + call["dt_bias"]), beta=b.sigmoid(),
        initial_state=call["states"][call["slots"][row], None].mT.clone(), output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    norm = Qwen3_5RMSNormGated(HEAD, call["eps"])
    norm.weight.data = call["gain"].float()
    return norm(read[0, 0], z.view(V_HEADS, HEAD)).flatten().double(), state[0].mT


def assert_steps_as_transformers(call, route):
    expected, states = {}, call["states"].clone()
    for row in (0, 2):
        expected[row], states[call["slots"][row]] = by_transformers(call, row)
    delta_step(**call, route=route)
    torch.testing.assert_close(call["states"], states, rtol=1e-5, atol=1e-6)
    assert_close(call["out"][list(expected)], torch.stack([*expected.values()]))
    assert not call["out"][1].any()


@ROUTES
@pytest.mark.parametrize("hidden", [0, 320], ids=["b and a given", "b and a projected"])
@pytest.mark.parametrize("dtype", HALF)
def test_a_step_is_that_of_transformers(dtype, hidden, route):
    assert_steps_as_transformers(arguments(dtype, hidden), route)


@ROUTES
def test_a_padding_row_of_nan_spoils_nothing(route):
    call = arguments()
    for name in ("qkv", "z", "x"):
        call[name][1] = torch.nan
    assert_steps_as_transformers(call, route)


def test_gates_far_past_where_exp_overflows():
    call = arguments(hidden=0)
    call["x"] = call["x"].sign() * 300
    assert_steps_as_transformers(call, "triton")


def test_a_pool_with_other_layers_states_between_its_slots():
    call = arguments()
    pool = torch.stack([call["states"]] * 2, dim=1)
    untouched = call["states"]
    assert_steps_as_transformers(call | {"states": pool[:, 1]}, "triton")
    assert torch.equal(pool[:, 0], untouched)


@pytest.mark.gpu
def test_a_slot_past_two_to_the_31_values():
    call = arguments()
    first = 2**31 // call["states"][0].numel()
    pool = call["states"].new_zeros(first + len(call["states"]), *call["states"].shape[1:])
    pool[first:] = call["states"]
    far = call | {"states": pool, "slots": call["slots"].where(call["slots"] < 0, call["slots"] + first)}
    far["out"] = torch.empty_like(call["out"])
    for one in call, far:
        delta_step(**one, route="triton")
    assert torch.equal(far["out"], call["out"]) and torch.equal(pool[first:], call["states"])

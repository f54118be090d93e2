import pytest
import torch
import torch.nn.functional as F

from sglang_amd_layers.ops.activation import act_and_mul
from sglang_amd_layers.ops.attention.rope import qk_rope, store_kv
from tests.support import DEVICE, HALF, assert_close, norm_oracle, randn

pytestmark = [pytest.mark.parametrize("route", ["triton", "torch"]), pytest.mark.parametrize("dtype", HALF, ids=str)]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def angles(rotated):
    phase = torch.rand(50, rotated // 2, device=DEVICE) * 6
    return torch.cat([phase.cos(), phase.sin()], 1)


def rope_oracle(heads, cos_sin, neox):
    turn = torch.complex(*cos_sin.double()[:, None].chunk(2, -1))
    part, rest = heads.double().split([cos_sin.shape[1], heads.shape[-1] - cos_sin.shape[1]], -1)
    turned = turn * (torch.complex(*part.chunk(2, -1)) if neox else torch.complex(part[..., ::2], part[..., 1::2]))
    return torch.cat(
        [torch.cat([turned.real, turned.imag], -1) if neox else torch.view_as_real(turned).flatten(-2), rest], -1
    )


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 2100), (2, 2, 64), (0, 64)])
def test_act_and_mul(route, dtype, kind, shape):
    x, out = randn(*shape[:-1], 2 * shape[-1], dtype=dtype) * 4, randn(*shape, dtype=dtype)
    act_and_mul(x, kind, out, route)
    gate, up = x.double().chunk(2, -1)
    assert_close(out, ACTIVATIONS[kind](gate) * up, 1 if route == "triton" else 2)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("head, rotated", [(128, 128), (80, 20)])
def test_rope_turns_q_and_k_in_place_and_leaves_v(route, dtype, neox, head, rotated):
    qkv, table, positions = randn(5, 15, head, dtype=dtype), angles(rotated), torch.randperm(50, device=DEVICE)[:5]
    before = qkv.clone()
    qk_rope(qkv[:, :9], qkv[:, 9:12], table, positions, neox=neox, route=route)
    assert_close(qkv[:, :12], rope_oracle(before[:, :12], table[positions], neox))
    assert torch.equal(qkv[:, 12:], before[:, 12:])


@pytest.mark.parametrize("head", [96, 128])
def test_norm_rope_and_kv_write_from_packed_qkv(route, dtype, head):
    qkv, table, positions = randn(4, 28, head, dtype=dtype), angles(head), torch.tensor([7, 0, 49, 3], device=DEVICE)
    q, k, v = qkv.split([10, 9, 9], 1)
    q_weight, k_weight = randn(2, head, dtype=dtype)
    expected = [rope_oracle(norm_oracle(*pair), table[positions], True) for pair in ((q, q_weight), (k, k_weight))]
    k_cache, v_cache = caches = randn(2, 20, 9, head, dtype=dtype)
    slots, written = torch.tensor([19, 2, 11, 1], device=DEVICE), caches.clone()
    qk_rope(
        q,
        k,
        table,
        positions,
        q_weight=q_weight,
        k_weight=k_weight,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        route=route,
    )
    assert_close(q, expected[0])
    assert_close(k, expected[1])
    written[:, slots] = torch.stack([k, v])
    assert torch.equal(caches, written)


def test_a_gemma_norm_and_a_partial_rope_on_three_axes_reach_the_cache(route, dtype):
    qkv, table, axes = randn(4, 9, 256, dtype=dtype), angles(64), torch.arange(32, device=DEVICE) % 3
    # As in a graph's buffer, which is wider than the batch.
    positions = torch.randint(50, (3, 7), device=DEVICE)[:, :4]
    (q, k, v), weights = qkv.split([5, 2, 2], 1), randn(2, 256, dtype=dtype)
    by_axis = torch.stack([table[positions[axes[column % 32]], column] for column in range(64)], 1)
    normed = (norm_oracle(heads, 1 + weight.double()) for heads, weight in zip((q, k), weights, strict=True))
    expected = [*(rope_oracle(heads, by_axis, True) for heads in normed), norm_oracle(v, torch.ones_like(weights[0]))]
    caches, slots = randn(2, 20, 2, 256, dtype=dtype), torch.tensor([19, 2, 11, 1], device=DEVICE)
    qk_rope(
        q, k, table, positions, q_weight=weights[0], k_weight=weights[1], shift=1, axes=axes, v=v, norm_v=True,
        k_cache=caches[0], v_cache=caches[1], slots=slots, route=route,
    )  # fmt: skip
    assert_close(qkv, torch.cat(expected, 1))
    assert torch.equal(caches[:, slots], torch.stack([k, v]))


def test_store_kv_writes_its_slots_only(route, dtype):
    k, v = randn(3, 20, 128, dtype=dtype)[:, 2:].chunk(2, 1)
    caches = randn(2, 10, 9, 128, dtype=dtype)
    written = caches.clone()
    written[:, [9, 4]] = torch.stack([k, v])[:, :2]
    store_kv(k, v, *caches, torch.tensor([9, 4, -1], device=DEVICE), route)
    assert torch.equal(caches[:, 1:], written[:, 1:])

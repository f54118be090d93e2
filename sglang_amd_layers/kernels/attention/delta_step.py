"""A decode step of the gated delta net after its convolution: the gates, the delta rule and the gated norm.

A program takes one value head of one request, and so has the whole row that the norm needs. The convolution stays a
launch of its own: several value heads read one key head's history, which it overwrites.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...hardware.targets import Target
from ..activation import gated

# A program holds one head's state in registers.
MAX_STATE = 128 * 128
# That takes 99 registers on gfx1100, and twice as much takes 180.
_STATE_PER_LANE = 32


@dataclass(frozen=True)
class DeltaStepConfig:
    warps: int

    def candidates(self) -> dict[str, "DeltaStepConfig"]:
        return {"fewer waves": DeltaStepConfig(max(1, self.warps // 2)), "more waves": DeltaStepConfig(2 * self.warps)}


def delta_step_config(hardware: Target, state_size: int) -> DeltaStepConfig:
    return DeltaStepConfig(max(1, state_size // (_STATE_PER_LANE * hardware.wave_size)))


@triton.jit
def _b_and_a(
    x: tl.tensor, ba_weight: tl.tensor, weight_stride: tl.tensor, head: tl.tensor, V_HEADS: tl.constexpr,
    HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if ba_weight is None:
        b, a = tl.load(x + head).to(tl.float32), tl.load(x + V_HEADS + head).to(tl.float32)
    else:
        columns = tl.arange(0, BLOCK_K)
        mask = columns < HIDDEN
        inputs = tl.load(x + columns, mask=mask, other=0.0)
        b_row = tl.load(ba_weight + head * weight_stride + columns, mask=mask, other=0.0)
        a_row = tl.load(ba_weight + (V_HEADS + head) * weight_stride + columns, mask=mask, other=0.0)
        b = tl.sum(inputs.to(tl.float32) * b_row.to(tl.float32))
        a = tl.sum(inputs.to(tl.float32) * a_row.to(tl.float32))
    return b, a


@triton.jit
def _unit(head: tl.tensor) -> tl.tensor:
    head = head.to(tl.float32)
    return head * tl.rsqrt(tl.sum(head * head, axis=1, keep_dims=True) + 1e-6)


# One compiled form then serves pools under and over 2 GiB.
@triton.jit(do_not_specialize=["states", "slots"])
def _delta_step(
    qkv: tl.tensor,  # [batch, 2 * K_HEADS * HEAD + V_HEADS * VALUE_HEAD]
    z: tl.tensor, z_stride: tl.tensor,  # [batch, V_HEADS * VALUE_HEAD]
    x: tl.tensor, x_stride: tl.tensor,  # [batch, HIDDEN]
    ba_weight: tl.tensor, weight_stride: tl.tensor,  # [2 * V_HEADS, HIDDEN], or None if x is already the product
    a_log: tl.tensor, dt_bias: tl.tensor,  # [V_HEADS]
    gain: tl.tensor, eps: tl.tensor,  # [VALUE_HEAD]
    states: tl.tensor, slot_stride: tl.tensor,  # [pool, V_HEADS, VALUE_HEAD, HEAD]
    slots: tl.tensor,  # [batch]; negative for a row that pads a graph
    out: tl.tensor,  # [batch, V_HEADS * VALUE_HEAD]
    K_HEADS: tl.constexpr, V_HEADS: tl.constexpr, HEAD: tl.constexpr, VALUE_HEAD: tl.constexpr,
    HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    request, head = (tl.program_id(0) // V_HEADS).to(tl.int64), tl.program_id(0) % V_HEADS
    rows, columns = tl.arange(0, VALUE_HEAD)[:, None], tl.arange(0, HEAD)[None, :]
    key_at, value_at = head // (V_HEADS // K_HEADS) * HEAD + columns, head * VALUE_HEAD + rows

    # Every load is under way before the first sum waits for one.
    slot = tl.load(slots + request).to(tl.int64)
    own_state = tl.multiple_of(states + tl.maximum(slot, 0) * slot_stride, 16) + value_at * HEAD + columns
    state = tl.load(own_state)
    qkv += request * (2 * K_HEADS * HEAD + V_HEADS * VALUE_HEAD)
    q, k = tl.load(qkv + key_at), tl.load(qkv + K_HEADS * HEAD + key_at)
    v = tl.load(qkv + 2 * K_HEADS * HEAD + value_at)
    gate, own_gain = tl.load(z + request * z_stride + value_at), tl.load(gain + rows)
    log_speed, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    b, a = _b_and_a(x + request * x_stride, ba_weight, weight_stride, head, V_HEADS, HIDDEN, BLOCK_K)

    a += bias.to(tl.float32)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    state = state.to(tl.float32) * tl.exp(-tl.exp(log_speed.to(tl.float32)) * softplus)
    q, k = _unit(q) * HEAD**-0.5, _unit(k)
    surprise = v.to(tl.float32) - tl.sum(state * k, axis=1, keep_dims=True)
    state += tl.sigmoid(b) * surprise * k
    tl.store(own_state, state, mask=slot >= 0)

    read = tl.sum(state * q, axis=1, keep_dims=True)
    read *= tl.rsqrt(tl.sum(read * read, axis=0, keep_dims=True) / VALUE_HEAD + eps)
    read *= gated(gate.to(tl.float32), own_gain.to(tl.float32), "silu")
    tl.store(out + request * V_HEADS * VALUE_HEAD + value_at, tl.where(slot >= 0, read, 0.0))


def launch_delta_step(
    qkv: torch.Tensor, z: torch.Tensor, x: torch.Tensor, ba_weight: torch.Tensor | None, a_log: torch.Tensor,
    dt_bias: torch.Tensor, gain: torch.Tensor, eps: float, states: torch.Tensor, slots: torch.Tensor,
    out: torch.Tensor, config: DeltaStepConfig,
) -> None:
    """`z`, `x`, `ba_weight` and `states` may have gaps along their first dimension. The others are contiguous."""
    (_, v_heads, value_head, head), hidden = states.shape, x.shape[1]
    k_heads = (qkv.shape[1] - v_heads * value_head) // (2 * head)
    _delta_step[(len(qkv) * v_heads,)](
        qkv, z, z.stride(0), x, x.stride(0), ba_weight, 0 if ba_weight is None else ba_weight.stride(0), a_log, dt_bias,
        gain, eps, states, states.stride(0), slots, out,
        k_heads, v_heads, head, value_head, hidden, triton.next_power_of_2(hidden), num_warps=config.warps,
    )

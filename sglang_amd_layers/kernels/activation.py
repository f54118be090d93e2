"""A gated MLP's activation(gate) * up."""

import torch
import triton
import triton.language as tl

_BLOCK_N = 2048


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr = None, LIMIT: tl.constexpr = None
) -> tl.tensor:
    if KIND == "silu":
        gain = tl.sigmoid(gate)
    elif KIND == "gelu":
        gain = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5957... is 2 * sqrt(2 / pi).
        gain = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        gain = tl.sigmoid(gate * ALPHA)
    return gate * gain * up


@triton.jit
def _act_and_mul(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < WIDTH
    gate = tl.load(x + row * x_stride + columns, mask=mask).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + columns, mask=mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gated(gate, up, KIND), mask=mask)


def launch_act_and_mul(x: torch.Tensor, kind: str, out: torch.Tensor) -> None:
    width = out.shape[-1]
    rows = x.view(-1, 2 * width)
    _act_and_mul[(len(rows) * triton.cdiv(width, _BLOCK_N),)](rows, rows.stride(0), out, width, kind, _BLOCK_N)

"""A decode step of the gated delta net, from the convolution's output to the input of the last projection."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.attention import reference
from ...kernels.attention.delta_step import MAX_STATE, DeltaStepConfig, delta_step_config, launch_delta_step
from ...routing.examples import EPS, Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import Layout, dtype_name, layout_key
from ..activation import activation_oracle
from ..gates import never, no_triton, outside_a_server
from .delta_rule import follow_delta_rule


@dataclass(frozen=True)
class DeltaStepCall(Call):
    """A server asks before it projects and convolves, so it knows no activation yet."""

    gain: Layout
    states: Layout
    in_server: bool = False

    @property
    def state_size(self) -> int:
        return self.states.shape[2] * self.states.shape[3]

    @property
    def timing_key(self) -> str:
        return f"{'x'.join(map(str, self.states.shape[1:]))} {dtype_name(self.states.dtype)}"


def _triton_refusal(call: DeltaStepCall, machine: Machine) -> str | None:
    states, size = call.states, call.state_size
    if size > MAX_STATE or size != triton.next_power_of_2(size):
        return f"our kernel takes heads whose state is a power of two, up to {MAX_STATE} values"
    if states.strides[1:] != (size, states.width, 1) or not states.aligned or states.strides[0] % 16:
        return "our kernel needs each request's state packed and aligned"
    return no_triton(machine, call.gain, states)


def _config(call: DeltaStepCall, machine: Machine) -> DeltaStepConfig:
    return delta_step_config(machine.hardware, call.state_size)


def example(
    make: Tensors, rows: int, k_heads: int, v_heads: int, head: int, value_head: int, state_dtype: str,
    hidden: int = 0, padding: int = 0,
) -> Arguments:  # fmt: skip
    """With `hidden`, the op projects b and a itself. Of several rows, the second pads a graph."""
    width, slots = 2 * k_heads * head + v_heads * value_head, make.slots(rows).int()
    slots[1:2] = -1
    qkvz = make.random(rows, width + v_heads * value_head)
    ba_weight = (make.random(2 * v_heads, hidden + padding) * hidden**-0.5)[:, :hidden] if hidden else None
    return {
        # Small enough that the norm's epsilon counts.
        "qkv": qkvz[:, :width] / 16, "z": qkvz[:, width:],
        "x": make.random(rows, hidden or 2 * v_heads), "ba_weight": ba_weight,
        "a_log": make.random(v_heads, dtype=torch.float32) - 1, "dt_bias": make.random(v_heads),
        "gain": make.random(value_head), "eps": EPS,
        "states": make.random(rows + 1, v_heads, value_head, head, dtype=getattr(torch, state_dtype)) / 16,
        "slots": slots, "out": make.random(rows, v_heads * value_head),
    }  # fmt: skip


def _oracle(arguments: Arguments) -> list[Tensor]:
    names = "qkv", "z", "x", "a_log", "dt_bias", "gain", "states", "out"
    qkv, z, x, a_log, dt_bias, gain, states, out = (arguments[name].to(torch.float64, copy=True) for name in names)
    b, a = (x if arguments["ba_weight"] is None else x @ arguments["ba_weight"].double().T).chunk(2, dim=1)
    out.zero_()
    for row, slot in enumerate(arguments["slots"].tolist()):
        if slot >= 0:
            read = follow_delta_rule(qkv[row, None], a[row, None], b[row, None], a_log, dt_bias, states[slot])[0]
            normed = read / (read.square().mean(-1, keepdim=True) + arguments["eps"]).sqrt() * gain
            out[row] = normed.flatten() * activation_oracle(z[row], "silu")
    return [out, states]


def _bytes_moved(arguments: Arguments) -> int:
    return 2 * int((arguments["slots"] >= 0).sum()) * arguments["states"][0].nbytes


_SMALL = {"k_heads": 2, "v_heads": 6, "head": 32, "value_head": 64, "rows": 4}
DELTA_STEP = Op(
    "delta_step",
    DeltaStepCall,
    [
        Route("triton", _triton_refusal, launch_delta_step, _config),
        Route("stock", outside_a_server, hand_over),
        Route("torch", never, reference.delta_step),
    ],
    Examples(
        example,
        decode_rows=(1, 13),
        prefill_rows=(),
        timed=True,
        mutates=("out", "states"),
        oracle=_oracle,
        options=(_SMALL | {"state_dtype": "float32", "hidden": 200, "padding": 8}, _SMALL | {"state_dtype": "float16"}),
        bytes_moved=_bytes_moved,
    ),
)


def select_delta_step(gain: Tensor, states: Tensor, in_server: bool, route: str | None = None) -> Callable[..., None]:
    return DELTA_STEP.select(layout_key(gain), layout_key(states), in_server, route)


@DELTA_STEP.entry_point
def delta_step(
    qkv: Tensor, z: Tensor, x: Tensor, ba_weight: Tensor | None, a_log: Tensor, dt_bias: Tensor, gain: Tensor,
    eps: float, states: Tensor, slots: Tensor, out: Tensor, *, route: str | None = None,
) -> None:  # fmt: skip
    """Moves `states[slots]` on by one token, and writes `out = rms_norm(what q reads from them) * gain * silu(z)`.

    The inputs of the gates, b and then a, are `x @ ba_weight.T`, or `x` itself with no weight. A row with a negative
    slot changes no state and gets zeros.
    """
    select_delta_step(gain, states, False, route)(qkv, z, x, ba_weight, a_log, dt_bias, gain, eps, states, slots, out)

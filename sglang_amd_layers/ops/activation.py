"""The gated activations of dense MLPs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..hardware.machine import Machine
from ..kernels import reference
from ..kernels.activation import launch_act_and_mul
from ..routing.examples import Arguments, Examples, Tensors
from ..routing.op import Call, Op, Route
from ..utils.layout import Layout, layout_key
from .compiling import custom_op
from .gates import never, no_triton

KINDS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class ActivationCall(Call):
    x: Layout
    kind: str
    out: Layout

    def validate(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"Unknown activation {self.kind!r}. Choose from: {', '.join(KINDS)}.")
        if tuple(self.x.shape) != (*self.out.shape[:-1], 2 * self.out.width):
            raise ValueError(f"x {tuple(self.x.shape)} must be twice as wide as out {tuple(self.out.shape)}.")


def _triton_refusal(call: ActivationCall, machine: Machine) -> str | None:
    if not (call.x.has_unit_stride and call.x.row_stride is not None and call.out.is_dense):
        return "our kernel needs evenly spaced, packed rows and a dense output"
    return no_triton(machine, call.x, call.out)


def example(make: Tensors, rows: int, width: int, kind: str) -> Arguments:
    x = make.random(rows, 2 * width)
    if make.has_values:
        # Around -2.5 the two forms of GELU are 3% apart. At 100, an exponential overflows float32.
        x[1::4, :width] = x[1::4, :width] / 16 - 2.5
        x[2::4, :width] *= 64
    return {"x": x, "kind": kind, "out": make.random(rows, width)}


def activation_oracle(gate: Tensor, kind: str) -> Tensor:
    if kind == "silu":
        return gate / (1 + (-gate).exp())
    if kind == "gelu":
        return gate * torch.erfc(-gate / math.sqrt(2)) / 2
    return gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2


def _oracle(arguments: Arguments) -> Tensor:
    gate, up = arguments["x"].double().chunk(2, -1)
    return up * activation_oracle(gate, arguments["kind"])


_OPTIONS = tuple({"width": 2100, "kind": kind} for kind in KINDS)
ACT_AND_MUL = Op(
    "act_and_mul",
    ActivationCall,
    [Route("triton", _triton_refusal, launch_act_and_mul), Route("torch", never, reference.act_and_mul)],
    examples=Examples(example, decode_rows=(1, 13), mutates=("out",), oracle=_oracle, options=_OPTIONS),
)


@ACT_AND_MUL.entry_point
@custom_op("act_and_mul", mutates=("out",))
def act_and_mul(x: Tensor, kind: str, out: Tensor, route: str | None = None) -> None:
    """out = activation(first half of x) * second half."""
    if x.numel():
        ACT_AND_MUL.select(layout_key(x), kind, layout_key(out), route)(x, kind, out)

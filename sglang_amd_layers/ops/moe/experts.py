"""A layer's routed experts: the weighted sum of the gated MLPs that were chosen for each token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.gemm.epilogue import Gating
from ...kernels.moe import reference
from ...kernels.moe.experts import launch_experts
from ...kernels.moe.heuristics import ExpertsConfig, block_m_for, expert_config
from ...kernels.quantization.weight import Weight, flatten, unflatten
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import Layout, dense_rows, layout_key, shown
from ..activation import KINDS
from ..compiling import custom_op
from ..gates import never, no_triton_dot
from .examples import EXAMPLES

ACTIVATIONS = (*KINDS, "clamped", "relu2")


@dataclass(frozen=True)
class ExpertsCall(Call):
    x: Layout
    topk_weights: Layout
    topk_ids: Layout
    gate_up: Weight
    down: Weight
    gate_up_bias: Layout | None
    down_bias: Layout | None
    gating: Gating
    batch_invariant: bool = False
    has_stock: bool = False
    """Whether the caller is a layer that can hand the call to SGLang's own kernels."""

    @property
    def experts(self) -> int:
        return self.down.codes.shape[0]

    @property
    def block_m(self) -> int:
        """In deterministic mode, the same at every batch size."""
        tokens, top_k = self.topk_ids.shape
        return block_m_for(2**20 if self.batch_invariant else tokens, top_k, self.experts, self.gate_up.format.bits)

    @property
    def timing_key(self) -> str:
        formats = " and ".join(dict.fromkeys(weight.format.name for weight in (self.gate_up, self.down)))
        weights = f"{self.experts} x {self.x.width} x {self.down.k} in {formats}"
        rows = "one token" if self.x.rows == 1 else f"blocks of {self.block_m} rows"
        return f"{weights}, {self.topk_ids.width} a token, {rows}"

    def validate(self) -> None:
        x, weights, ids = self.x, self.topk_weights, self.topk_ids
        shapes_suit = len(ids.shape) == 2 and ids.shape == weights.shape and ids.rows == x.rows and ids.width
        if not shapes_suit or (weights.dtype, ids.dtype) != (torch.float32, torch.int32):
            raise ValueError(
                f"shares and ids must be float32 and int32 [{x.rows}, top_k], not {shown(weights)} and {shown(ids)}."
            )
        if self.gating.kind not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.gating.kind!r}. Choose from: {', '.join(ACTIVATIONS)}.")
        self._validate_projection("gate_up", self.gating.rows_per_output * self.down.k, x.width)
        self._validate_projection("down", x.width, self.down.k)

    def _validate_projection(self, name: str, n: int, k: int) -> None:
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
        rows, group = weight.format.block(n, k)
        if (weight.codes.shape[:-1], weight.k) != ((self.experts, n), k) or n % rows or k % min(k, group):
            raise ValueError(
                f"{name} is not {self.experts} weights [{n}, {k}] in whole blocks of {weight.format.name}."
            )
        weight.validate()
        if bias and (bias.shape, bias.dtype) != ((self.experts, n), torch.float32):
            raise ValueError(f"{name}_bias must be float32 {(self.experts, n)}, not {shown(bias)}.")


def _triton_refusal(call: ExpertsCall, machine: Machine) -> str | None:
    stored = (*call.gate_up.tensors, *call.down.tensors, call.gate_up_bias, call.down_bias)
    if not all(tensor.is_dense for tensor in stored if tensor):
        return "our kernels need weights, scales and biases that are contiguous, and start on 16 bytes"
    if call.x.width % 8 or call.down.k % 8:
        return "our kernels need a hidden size and an expert width that are multiples of 8"
    return no_triton_dot(machine, call.x)


def _stock_refusal(call: ExpertsCall, machine: Machine) -> str | None:
    if not (call.has_stock and machine.hardware.is_gpu):
        return "SGLang's kernels take only a server's 16-bit experts, on a GPU"
    return None


def _config(call: ExpertsCall, machine: Machine) -> ExpertsConfig:
    return ExpertsConfig(
        expert_config(machine.hardware, call.block_m, call.gate_up.k, call.gate_up.format, slots=1),
        expert_config(machine.hardware, call.block_m, call.down.k, call.down.format, slots=call.topk_ids.width),
    )


def _triton(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *layer: Any, config: ExpertsConfig) -> Tensor:
    out = fake_experts(x)
    launch_experts(dense_rows(x), dense_rows(topk_weights), dense_rows(topk_ids), out, config, *layer)
    return out


def fake_experts(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


EXPERTS = Op(
    "experts",
    ExpertsCall,
    [
        Route("triton", _triton_refusal, _triton, _config),
        Route("stock", _stock_refusal, hand_over),
        Route("torch", never, reference.experts),
    ],
    EXAMPLES,
)


@EXPERTS.entry_point
def routed_experts(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Weight, down: Weight, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, gating: Gating, batch_invariant: bool = False, has_stock: bool = False, *,
    route: str | None = None,
) -> Any:  # fmt: skip
    """A tensor like `x`. With `has_stock` it may be None, which leaves the call to SGLang."""
    if torch.compiler.is_compiling():
        weights, (kind, alpha, limit, interleaved) = flatten((gate_up, down)), gating
        return _compiled(
            x, topk_weights, topk_ids, *weights, gate_up_bias, down_bias, kind, alpha, limit, interleaved,
            batch_invariant,
        )  # fmt: skip
    run = EXPERTS.select(
        layout_key(x), layout_key(topk_weights), layout_key(topk_ids), gate_up.key(), down.key(),
        layout_key(gate_up_bias), layout_key(down_bias), gating, batch_invariant, has_stock, route,
    )  # fmt: skip
    if run is hand_over:
        return None
    if not len(x):
        return fake_experts(x)
    return run(x, topk_weights, topk_ids, gate_up, down, gate_up_bias, down_bias, gating)


@custom_op("routed_experts", fake=fake_experts)
def _compiled(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, formats: str, tensors: list[Tensor | None],
    gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: str, alpha: float, limit: float,
    interleaved: bool, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    (gate_up, down), gating = unflatten(formats, tensors), Gating(activation, alpha, limit, interleaved)
    return routed_experts(x, topk_weights, topk_ids, gate_up, down, gate_up_bias, down_bias, gating, batch_invariant)

"""What the ops that multiply by a weight share, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.attention.configs import GemmTiles, gemm_tiles
from ...routing.examples import Arguments, Tensors
from ...routing.op import Call
from ...utils.layout import Layout
from .chunking import max_rows, over_limit

# Float64 is too slow on a Radeon to check every row, and a whole LM head in it would not fit.
_CHECKED_ROWS = 64
_EXACT_COLUMNS = 4096


@dataclass(frozen=True)
class GemmCall(Call):
    x: Layout
    weight: Layout

    def limit_tokens(self, machine: Machine) -> int | None:
        return max_rows(self.x, self.weight.rows) + 1 if machine.target.is_amd else None


def validate_gemm(x: Layout, weight: Layout, bias: Layout | None) -> None:
    if len(weight.shape) != 2 or not x.shape or x.width != weight.width:
        raise ValueError(f"x {tuple(x.shape)} must be [..., K] and weight {tuple(weight.shape)} must be [N, K].")
    validate_bias(x, weight, bias)


def validate_bias(x: Layout, weight: Layout, bias: Layout | None) -> None:
    if bias and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype):
        raise ValueError(f"bias must be {x.dtype} of shape ({weight.rows},), not {bias.dtype} {tuple(bias.shape)}.")


def not_fusable(call: GemmCall, machine: Machine, most_rows: int, batch_invariant: bool) -> str | None:
    """Why a kernel that decodes a quantized weight as it multiplies cannot take the call."""
    if batch_invariant:
        return "deterministic mode needs the same kernel at every batch size"
    if not 0 < call.x.rows <= most_rows:
        return f"our fused kernel takes 1 to {most_rows} rows"
    return over_limit(call.x, call.weight, machine)


def skinny_tiles(call: GemmCall, machine: Machine) -> GemmTiles:
    aligned = call.x.suits_wide_loads and call.weight.suits_wide_loads
    n, k = call.weight.shape
    return gemm_tiles(machine.hardware, call.x.rows, n, k, call.weight.dtype.itemsize, aligned)


def fake_gemm(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def gemm_inputs(make: Tensors, rows: int, n: int, k: int, bias: bool) -> Arguments:
    """The first and last channels are outliers, and the bias is as large as the product, so that none can be lost."""
    x, added = make.random(rows, k), make.random(n) if bias else None
    if make.has_values:
        x[:, :: max(1, k - 1)] *= k**0.5 / 2
        added = None if added is None else added * k**0.5
    return {"x": x, "bias": added}


def sampled_rows(rows: Tensor) -> Tensor:
    """Evenly spaced rows, the first and last among them."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _CHECKED_ROWS), dtype=torch.float64).long()]


def exact_gemm(arguments: Arguments, weight_rows: Callable[[slice], Tensor]) -> Tensor:
    """The sampled rows of the result. `weight_rows` gives a part of the weight in float64."""
    x, bias = sampled_rows(arguments["x"]).double(), arguments.get("bias")
    starts = range(0, len(arguments["weight"]), _EXACT_COLUMNS)
    product = torch.cat([x @ weight_rows(slice(start, start + _EXACT_COLUMNS)).T for start in starts], dim=1)
    return product if bias is None else product + bias.double()

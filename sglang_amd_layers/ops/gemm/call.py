"""What the ops that multiply by a weight share, whatever its format."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.gemm.configs import GemmConfig
from ...kernels.gemm.heuristics import gemm_config
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments, Tensors
from ...utils.layout import Layout
from .chunking import max_rows

# Float64 is too slow on a Radeon to check every row, and a whole LM head in it would not fit.
_CHECKED_ROWS = 64
_ORACLE_COLUMNS = 4096


def rows_past_the_limit(x: Layout, n: int, machine: Machine) -> int | None:
    return max_rows(x, n) + 1 if machine.target.is_amd else None


def validate_gemm(x: Layout, weight: Weight, bias: Layout | None) -> None:
    if len(weight.codes.shape) != 2 or not x.shape or x.width != weight.k:
        raise ValueError(f"x {tuple(x.shape)} must be [..., K] and weight {tuple(weight.codes.shape)} must be [N, K].")
    if bias and (bias.shape != (weight.n,) or bias.dtype != x.dtype):
        raise ValueError(f"bias must be {x.dtype} of shape ({weight.n},), not {bias.dtype} {tuple(bias.shape)}.")


def config_for(x: Layout, weight: Weight, machine: Machine) -> GemmConfig:
    aligned = x.suits_wide_loads and weight.codes.suits_wide_loads
    return gemm_config(machine.hardware, x.rows, weight.n, weight.k, weight.format, aligned)


def rows_bucket(rows: int, bounds: tuple[int, ...]) -> str:
    """For a timing key."""
    return next((f"up to {bound} rows" for bound in bounds if rows <= bound), f"over {bounds[-1]} rows")


def fake_gemm(x: Tensor, weight: Tensor, *_: object, **__: object) -> Tensor:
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


def gemm_oracle(arguments: Arguments, n: int, weight_rows: Callable[[slice], Tensor]) -> Tensor:
    """The sampled rows of the result. `weight_rows` gives a part of the weight in float64."""
    x, bias = sampled_rows(arguments["x"]).double(), arguments.get("bias")
    starts = range(0, n, _ORACLE_COLUMNS)
    product = torch.cat([x @ weight_rows(slice(start, start + _ORACLE_COLUMNS)).T for start in starts], dim=1)
    return product if bias is None else product + bias.double()

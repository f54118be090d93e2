"""RMSNorm, plain or fused with the residual add, reading strided views in place."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..hardware.targets import Target
from ..utils.layout import row_groups


class NormForm(NamedTuple):
    """How a model's RMSNorm differs from the plain one, which rounds once, at the end."""

    shift: float = 0.0
    """Added to the weight: Gemma's gain is 1 + w."""
    rounds_sum: bool = False
    """Whether x + residual is rounded before it is normalised."""
    rounds_before_gain: bool = False
    measured: int = 0
    """The root mean square is of this many leading values; 0 for all."""


PLAIN = NormForm()


@dataclass(frozen=True)
class NormConfig:
    block_m: int
    warps: int

    def candidates(self) -> dict[str, "NormConfig"]:
        return {"fewer waves": replace(self, warps=max(1, self.warps // 2))}


def norm_config(hardware: Target, width: int) -> NormConfig:
    columns = triton.next_power_of_2(width)
    rows = max(1, 2048 // columns)
    lanes = min(1024, rows * columns // 16)
    return NormConfig(rows, max(1, lanes // hardware.wave_size))


@triton.jit
def _load_rows(source: tl.tensor, layout: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    inner_rows, outer_stride, inner_stride, column_stride = layout
    starts = (rows // inner_rows).to(tl.int64) * outer_stride + (rows % inner_rows).to(tl.int64) * inner_stride
    offsets = starts[:, None] + columns[None, :].to(tl.int64) * column_stride
    return tl.load(source + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm(
    x: tl.tensor, x_layout: tl.tuple, residual: tl.tensor, residual_layout: tl.tuple, weight: tl.tensor,
    out: tl.tensor, residual_out: tl.tensor, row_count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, FORM: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    dense = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]

    gain = tl.load(weight + columns[None, :], mask=(columns < WIDTH)[None, :], other=0.0)
    values = _load_rows(x, x_layout, rows, columns, mask)
    if residual is not None:
        values += _load_rows(residual, residual_layout, rows, columns, mask)
        tl.store(residual_out + dense, values, mask=mask)
        if FORM.rounds_sum:
            values = values.to(out.dtype.element_ty).to(tl.float32)
    # Float32 throughout, the sum included. Each rounding is to nearest even.
    if FORM.measured:
        mean_square = tl.sum(tl.where(columns[None, :] < FORM.measured, values * values, 0.0), axis=1) / FORM.measured
    else:
        mean_square = tl.sum(values * values, axis=1) / WIDTH
    values *= tl.rsqrt(mean_square + eps)[:, None]
    if FORM.rounds_before_gain:
        values = values.to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + dense, values * (gain.to(tl.float32) + FORM.shift), mask=mask)


def _layout(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    groups = row_groups(tensor.shape, tensor.stride())
    outer_stride = groups[0][1] if groups else 0
    inner_rows, inner_stride = groups[1] if len(groups) == 2 else (1, 0)
    return inner_rows, outer_stride, inner_stride, tensor.stride(-1)


def launch_rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None,
    out: torch.Tensor, residual_out: torch.Tensor | None, config: NormConfig, form: NormForm = PLAIN,
) -> None:
    """`x` and `residual` have at most two `row_groups` each; the outputs are dense."""
    width = x.shape[-1]
    row_count = x.numel() // width
    _rms_norm[(triton.cdiv(row_count, config.block_m),)](
        x, _layout(x), residual, None if residual is None else _layout(residual), weight,
        out, residual_out, row_count, eps,
        width, triton.next_power_of_2(width), config.block_m, FORM=form, num_warps=config.warps,
    )

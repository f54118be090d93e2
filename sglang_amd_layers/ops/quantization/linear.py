"""A linear layer whose weight stays quantized. Its activations stay in 16 bits, so it needs no FP8 or INT8 matrix unit.

There is one op for FP8 and one for packed codes, since a failed check disables a whole op.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels import reference
from ...kernels.activation import launch_act_and_mul
from ...kernels.gemm.configs import PAIRS_ROWS, GemmConfig
from ...kernels.gemm.epilogue import Gating
from ...kernels.gemm.gemm import launch_gemm
from ...kernels.gemm.heuristics import pairs_config
from ...kernels.quantization.dequantize import launch_dequantize
from ...kernels.quantization.format import FP8_BLOCK, WeightFormat
from ...kernels.quantization.weight import Weight, flatten, unflatten
from ...routing.op import Call, Op, Route
from ...utils.layout import Layout, dense_rows, layout_key
from ..activation import KINDS
from ..compiling import custom_op
from ..gates import goes_to_aiter, never, no_triton_dot
from ..gemm.call import config_for, rows_bucket, rows_past_the_limit, validate_gemm
from ..gemm.chunking import Chunks, chunks_for, in_chunks, too_many_rows
from .examples import FP8_EXAMPLES, PACKED_EXAMPLES

MLA_READS_WEIGHTS = "MLA models read their FP8 weights back"
LEFT_TO_AITER = "AITER multiplies in FP8 on this GPU's matrix units"
# Each range of rows is timed apart. Our kernels decode the weight again for each block of rows, so past the last bound
# one passing 16-bit copy is less work. On an H100 an FP8 copy takes 1.3 to 1.8 times as long at 128 rows, but hardly
# grows, while the kernel's time doubles.
_FP8_ROWS, _PACKED_ROWS = (1, 8, 16, 32, 128), (1, 2, 4, 8, 16, 32, 64, 128, 256)
# A 16 GB card must find room for the copy beside its KV pool.
COPY_BYTES = 256 * 2**20
# A copy that stays in a CPU's cache is about twice as fast.
_CPU_COPY_BYTES = 2 * 2**20


@dataclass(frozen=True)
class QuantizedLinearCall(Call):
    x: Layout
    weight: Weight
    bias: Layout | None
    batch_invariant: bool = False
    activation: str = ""
    """With one, the first half of the weight's rows gates the second."""

    def validate(self) -> None:
        validate_gemm(self.x, self.weight, self.bias)
        self.weight.validate()
        if not self.x.dtype.is_floating_point:
            raise ValueError(f"x must hold floating-point values, not {self.x.dtype}.")
        if self.activation and (self.activation not in KINDS or self.weight.n % 2):
            raise ValueError(f"An activation is one of {', '.join(KINDS)}, and needs a weight with an even N.")

    @property
    def row_bounds(self) -> tuple[int, ...]:
        return _PACKED_ROWS if self.weight.format.is_packed else _FP8_ROWS

    @property
    def timing_key(self) -> str:
        weight = self.weight
        return f"{weight.n} x {weight.k} in {weight.format.name}, {rows_bucket(self.x.rows, self.row_bounds)}"

    def limit_tokens(self, machine: Machine) -> int | None:
        return rows_past_the_limit(self.x, self.weight.n, machine)


def _triton_dequantized_refusal(call: QuantizedLinearCall, machine: Machine) -> str | None:
    weight = call.weight
    if weight.format.is_packed:
        if not all(tensor.is_dense for tensor in weight.tensors if tensor):
            return "our kernels need a weight, scales and zero points that are contiguous, and start on 16 bytes"
    elif not weight.codes.has_unit_stride or (weight.scale.shape[0] > 1 and weight.scale.strides[0] != 1):
        return "our kernels need a weight and scales that are packed along K"
    return no_triton_dot(machine, call.x)


def _triton_refusal(call: QuantizedLinearCall, machine: Machine) -> str | None:
    x, most_rows = call.x, call.row_bounds[-1]
    if why := _triton_dequantized_refusal(call, machine):
        return why
    if call.batch_invariant:
        return "deterministic mode needs the same kernel at every batch size"
    if not 0 < x.rows <= most_rows:
        return f"our fused kernel takes 1 to {most_rows} rows"
    if not call.weight.format.is_packed and (not x.has_unit_stride or x.row_stride is None):
        return "our fused kernel needs evenly spaced rows that are packed along K"
    return too_many_rows(x, call.weight.n, machine)


def _pairs_refusal(call: QuantizedLinearCall, machine: Machine) -> str | None:
    format, dtype, hardware = call.weight.format, call.x.dtype, machine.hardware
    if not (hardware.is_rdna or machine.interpreted):
        return "only RDNA's packed dot product can be used"
    if not (format.code == "int" or format.block_type) or not 2 <= call.x.rows <= PAIRS_ROWS:
        return f"our packed dot product takes 2 to {PAIRS_ROWS} rows and integer weights"
    is_wide = format.bits == 8 or (format.block_type and format.block_type.has_levels)
    if dtype != torch.float16 and (dtype != torch.bfloat16 or is_wide or hardware.family == "RDNA2"):
        return "our packed dot product takes float16, or from RDNA3 on bfloat16 with weights of under 8 bits"
    return _triton_refusal(call, machine)


def _pairs_config(call: QuantizedLinearCall, machine: Machine) -> GemmConfig:
    return pairs_config(machine.hardware, call.x.rows, call.weight.n, call.weight.k, call.weight.format)


def _new_output(x: Tensor, n: int, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], n // 2 if activation else n))


def _triton(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str, out: Tensor | None, config: GemmConfig
) -> Tensor:
    rows = dense_rows(x) if weight.format.is_packed else x.view(-1, x.shape[-1])
    out = _new_output(x, weight.n, activation) if out is None else out
    bias = None if bias is None else bias.contiguous()
    launch_gemm(rows, weight, bias, out.view(-1, out.shape[-1]), config, Gating(activation))
    return out


def _dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    out = weight.codes.new_empty((weight.n, weight.k), dtype=dtype)
    launch_dequantize(weight, out, Machine.detect(out.device).hardware)
    return out


def _chunks(call: QuantizedLinearCall, machine: Machine) -> Chunks:
    """The parts in which the weight is copied into 16 bits."""
    row_bytes = max(1, call.x.width) * call.x.dtype.itemsize
    copy_bytes = COPY_BYTES if machine.hardware.is_gpu else min(COPY_BYTES, _CPU_COPY_BYTES)
    # No part begins inside a block of scales.
    columns = max(1, copy_bytes // row_bytes // FP8_BLOCK) * FP8_BLOCK
    return replace(chunks_for(call.x, call.weight.n, row_bytes), columns=columns)


def _through_copy(
    dequantize: Callable[[Weight, torch.dtype], Tensor], act_and_mul: Callable[[Tensor, str, Tensor], None],
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str, out: Tensor | None, config: Chunks,
) -> Tensor:  # fmt: skip
    def piece(rows: Tensor, columns: slice) -> Tensor:
        return F.linear(rows, dequantize(weight.rows(columns), x.dtype), None if bias is None else bias[columns])

    is_one_piece = x.numel() <= config.rows * x.shape[-1] and weight.n <= config.columns
    result = piece(x, slice(None)) if is_one_piece else in_chunks(x, weight.n, config, piece)
    if activation:
        gate_up, result = result, _new_output(x, weight.n, activation)
        act_and_mul(gate_up, activation, result)
    return result if out is None else out.copy_(result)


def _int_order(call: QuantizedLinearCall, machine: Machine) -> tuple[str, ...]:
    others = "triton", "triton_dequantized", "torch"
    return ("triton_dot2", *others) if machine.hardware.is_rdna and not _pairs_refusal(call, machine) else others


_ROUTES = [
    Route("triton", _triton_refusal, _triton, lambda call, machine: config_for(call.x, call.weight, machine)),
    Route(
        "triton_dequantized", _triton_dequantized_refusal, partial(_through_copy, _dequantize, launch_act_and_mul),
        _chunks, variant_of="triton",
    ),
    Route("torch", never, partial(_through_copy, Weight.dequantize, reference.act_and_mul), _chunks),
]  # fmt: skip
# Its one instruction has run on no GPU of ours. So it is checked apart, and a failure leaves the other kernels on.
_PAIRS = Route("triton_dot2", _pairs_refusal, _triton, _pairs_config)
FP8_LINEAR = Op("fp8_linear", QuantizedLinearCall, _ROUTES, FP8_EXAMPLES)
INT_LINEAR = Op("int_linear", QuantizedLinearCall, [_PAIRS, *_ROUTES], PACKED_EXAMPLES, _int_order)


def op_for(format: WeightFormat) -> Op[Any]:
    return INT_LINEAR if format.is_packed else FP8_LINEAR


def stock_fp8_reason(machine: Machine) -> str | None:
    """Why FP8 layers are better left to SGLang's own kernels on this machine, if they are."""
    if machine.target.family == "NVIDIA":
        return "SGLang has FP8 kernels for NVIDIA GPUs"
    return LEFT_TO_AITER if goes_to_aiter(FP8_LINEAR.name, machine) else None


def _select(
    x: Tensor, weight: Weight, bias: Tensor | None, batch_invariant: bool, activation: str, route: str | None = None
) -> Callable[..., Tensor]:
    facts = layout_key(x), weight.key(), layout_key(bias), batch_invariant, activation
    return op_for(weight.format).select(*facts, route)


@FP8_LINEAR.entry_point
@INT_LINEAR.entry_point
def quantized_linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, activation: str = "", *, route: str | None = None
) -> Tensor:
    run = _select(x, weight, bias, False, activation, route)
    if not weight.codes.numel():
        # An empty weight leaves nothing to decode, and the result is the bias, or has no columns.
        return F.linear(x, x.new_empty(weight.n, weight.k), bias)
    return run(x, weight, bias, activation, None)


def sharded_linear(
    x: Tensor, shards: Sequence[Weight], bias: Tensor | None, batch_invariant: bool, activation: str = ""
) -> Tensor:
    """A layer's call. Its shards, such as q, k and v, may differ in format, and each writes its own columns.

    An activation needs the gate and the up rows in one shard.
    """
    if torch.compiler.is_compiling():
        return _compiled(x, *flatten(shards), bias, batch_invariant, activation)
    if len(shards) == 1:
        return _select(x, shards[0], bias, batch_invariant, activation)(x, shards[0], bias, activation, None)
    widths = [shard.n for shard in shards]
    out = x.new_empty((*x.shape[:-1], sum(widths)))
    biases = [None] * len(shards) if bias is None else bias.split(widths)
    for shard, own_bias, columns in zip(shards, biases, out.split(widths, -1), strict=True):
        _select(x, shard, own_bias, batch_invariant, "")(x, shard, own_bias, "", columns)
    return out


def _fake(x: Tensor, formats: str, tensors: list[Any], bias: Any, batch_invariant: bool, activation: str) -> Tensor:
    return _new_output(x, sum(shard.n for shard in unflatten(formats, tensors)), activation)


@custom_op("sharded_linear", fake=_fake)
def _compiled(
    x: Tensor, formats: str, tensors: list[Tensor | None], bias: Tensor | None, batch_invariant: bool, activation: str
) -> Tensor:
    return sharded_linear(x, unflatten(formats, tensors), bias, batch_invariant, activation)

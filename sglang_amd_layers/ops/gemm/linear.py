"""x @ weight.T + bias, unquantized."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.gemm.configs import GemmConfig
from ...kernels.gemm.gemm import launch_gemm
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments, Build, Examples, Tensors
from ...routing.op import Call, Op, Route
from ...utils.layout import Layout, dense_rows, layout_key
from ..compiling import custom_op
from ..gates import never, no_aiter, no_triton_dot, not_one_half_dtype
from .call import (
    config_for,
    fake_gemm,
    gemm_inputs,
    gemm_oracle,
    rows_bucket,
    rows_past_the_limit,
    sampled_rows,
    validate_gemm,
)
from .chunking import Chunks, chunks_for, in_chunks, over_limit, too_many_rows

MAX_TRITON_ROWS = 32


@dataclass(frozen=True)
class LinearCall(Call):
    x: Layout
    weight: Layout
    bias: Layout | None
    torch_only: str | None = None
    """Why only torch's GEMM will do, if that is so."""

    def validate(self) -> None:
        validate_gemm(self.x, Weight.plain(self.weight), self.bias)
        if self.x.dtype != self.weight.dtype:
            raise ValueError(f"x is {self.x.dtype} but weight is {self.weight.dtype}. Cast one of them.")

    @property
    def is_empty(self) -> bool:
        return not (self.x.rows and self.x.width and self.weight.rows)

    @property
    def timing_key(self) -> str:
        return f"{self.weight.rows} x {self.weight.width}, {rows_bucket(self.x.rows, (1, 4, 16, MAX_TRITON_ROWS, 256))}"

    def limit_tokens(self, machine: Machine) -> int | None:
        return rows_past_the_limit(self.x, self.weight.rows, machine)


def _aiter_chunked_refusal(call: LinearCall, machine: Machine) -> str | None:
    if why := no_aiter(machine) or call.torch_only or not_one_half_dtype(call.x):
        return why
    if call.is_empty:
        return "an empty operand: the launch grid would be empty"
    if call.x.width % 8:
        return f"K = {call.x.width} is no multiple of 8, so rows would not start on 16 bytes"
    if not call.weight.is_dense or (call.bias and not call.bias.is_dense):
        return "AITER ignores strides, and a strided weight or bias is not copied on every call"
    return None


def _aiter_copy_refusal(call: LinearCall, machine: Machine) -> str | None:
    return _aiter_chunked_refusal(call, machine) or over_limit(call.x, call.weight, machine)


def _aiter_refusal(call: LinearCall, machine: Machine) -> str | None:
    return _aiter_copy_refusal(call, machine) or (None if call.x.is_dense else "AITER ignores the strides of x")


def _aiter(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from aiter.tuned_gemm import tgemm

    return tgemm.mm(dense_rows(x), dense_rows(weight), bias, otype=x.dtype).view(*x.shape[:-1], -1)


def _triton_refusal(call: LinearCall, machine: Machine) -> str | None:
    if why := no_triton_dot(machine, call.x) or call.torch_only:
        return why
    if call.is_empty or call.x.rows > MAX_TRITON_ROWS:
        return f"our kernel takes 1 to {MAX_TRITON_ROWS} rows of a non-empty GEMM"
    if not (call.x.has_unit_stride and call.weight.has_unit_stride) or call.x.row_stride is None:
        return "our kernel needs evenly spaced rows that are packed along K"
    return too_many_rows(call.x, call.weight.rows, machine)


def _triton(x: Tensor, weight: Tensor, bias: Tensor | None, config: GemmConfig) -> Tensor:
    out, bias = fake_gemm(x, weight), None if bias is None else bias.contiguous()
    launch_gemm(x.view(-1, x.shape[-1]), Weight.plain(weight), bias, out.view(-1, len(weight)), config)
    return out


def _chunked(gemm: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, config: Chunks) -> Tensor:
    def piece(rows: Tensor, columns: slice) -> Tensor:
        return gemm(rows, weight[columns], None if bias is None else bias[columns])

    return in_chunks(x, len(weight), config, piece)


def _chunks(call: LinearCall, machine: Machine) -> Chunks:
    return chunks_for(call.x, call.weight.rows, call.weight.row_bytes)


def _order(call: LinearCall, machine: Machine) -> tuple[str, ...]:
    if machine.target.suits_aiter:
        return "aiter", "aiter_copy", "aiter_chunked", "torch", "torch_chunked"
    # On a GPU our kernel leads only where it has been timed ahead, or where torch would have to split a huge head.
    # The interpreter is there to test it.
    if machine.interpreted and not machine.target.is_gpu:
        return "triton", "torch"
    return "torch", "triton", "torch_chunked"


def example(make: Tensors, rows: int, n: int, k: int, bias: bool = False, padding: int = 0) -> Arguments:
    return gemm_inputs(make, rows, n, k, bias) | {"weight": make.random(n, k + padding)[:, :k]}


def _oracle(arguments: Arguments) -> Tensor:
    return gemm_oracle(arguments, len(arguments["weight"]), lambda rows: arguments["weight"][rows].double())


def _sliced_rows(make: Tensors) -> Arguments:
    return {"x": make.random(4, 6288)[:, 6144:6272], "weight": make.random(1536, 128)}


def _faults(machine: Machine, facts: Mapping[str, Any]) -> Iterator[tuple[str, Build]]:
    yield "sliced rows", _sliced_rows
    yield "eight columns", partial(example, rows=1, n=8, k=5120)
    if machine.hardware.is_gpu and machine.target.is_amd:
        yield "output over 2 GiB", partial(example, rows=43700, n=24576, k=256)


_ROUTES = [
    Route("aiter", _aiter_refusal, _aiter),
    Route("aiter_copy", _aiter_copy_refusal, _aiter, variant_of="aiter", copies=True),
    Route("aiter_chunked", _aiter_chunked_refusal, partial(_chunked, _aiter), _chunks, variant_of="aiter", splits=True),
    Route(
        "triton", _triton_refusal, _triton, lambda call, machine: config_for(call.x, Weight.plain(call.weight), machine)
    ),
    Route("torch", lambda call, machine: over_limit(call.x, call.weight, machine), F.linear),
    Route("torch_chunked", never, partial(_chunked, F.linear), _chunks, variant_of="torch", splits=True),
]
# Whole tiles, and ragged ones.
_OPTIONS = (
    {"n": 128, "k": 1024, "bias": True, "padding": 64},
    {"n": 72, "k": 328, "bias": True},
    {"n": 70, "k": 2064, "bias": True, "padding": 64, "rows": 1},
)
_EXAMPLES = Examples(
    example, (1, 13, 24, 40), timed=True, oracle=_oracle, sample=sampled_rows, faults=_faults, options=_OPTIONS
)
# Prefill computes logits for each request's last token only, unless the prompt's log-probabilities are asked for.
_HEAD_EXAMPLES = replace(_EXAMPLES, prefill_rows=(256, 320))
LINEAR = Op("linear", LinearCall, _ROUTES, _EXAMPLES, _order)
LM_HEAD = Op("lm_head", LinearCall, _ROUTES, _HEAD_EXAMPLES, _order, checked_as="linear")


def row_padding(k: int, dtype: torch.dtype, machine: Machine) -> int:
    """On gfx115x SGLang adds 128 bytes to 16-bit weight rows that are a multiple of 2 KiB."""
    return 64 if machine.target.family == "RDNA3.5" and dtype.itemsize == 2 and k % 1024 == 0 else 0


@custom_op("linear", fake=fake_gemm)
def routed_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_lm_head: bool, torch_only: str | None, route: str | None
) -> Tensor:
    op = LM_HEAD if is_lm_head else LINEAR
    return op.select(layout_key(x), layout_key(weight), layout_key(bias), torch_only, route)(x, weight, bias)


@LINEAR.entry_point
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, route: str | None = None) -> Tensor:
    """`x` is [..., K] and `weight` is [N, K]."""
    return routed_linear(x, weight, bias, False, None, route)


def linear_into(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """For 2-D `x`. Only torch's GEMM can write to the caller's buffer; the other routes' results are copied."""
    run = LINEAR.select_by_name(x=layout_key(x), weight=layout_key(weight), bias=layout_key(bias))
    if run is not F.linear or not out.is_contiguous():
        return out.copy_(run(x, weight, bias))
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)

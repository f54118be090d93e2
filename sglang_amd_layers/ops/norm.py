"""RMSNorm, with or without the residual add."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from ..hardware.machine import Machine
from ..kernels import reference
from ..kernels.norm import PLAIN, NormConfig, NormForm, launch_rms_norm, norm_config
from ..routing.examples import EPS, Arguments, Build, Examples, Tensors
from ..routing.op import Call, Op, Route
from ..utils.layout import Layout, dense_rows, layout_key, row_groups
from .compiling import custom_op
from .gates import never, no_aiter, no_triton, not_one_half_dtype

# A row lives in one program's registers.
MAX_TRITON_WIDTH = 32768
# Past this, AITER changes to a second kernel, which older releases lack.
MAX_AITER_WIDTH = 8192

Normed = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class NormCall(Call):
    x: Layout
    weight: Layout
    residual: Layout | None
    batch_invariant: bool = False
    shift: float = 0.0
    rounds_sum: bool = False
    rounds_before_gain: bool = False
    measured: int = 0

    def validate(self) -> None:
        if not self.x.shape or self.weight.shape != self.x.shape[-1:] or not self.x.width:
            raise ValueError(f"weight {tuple(self.weight.shape)} must match the width of x {tuple(self.x.shape)}.")
        if self.residual and self.residual.shape != self.x.shape:
            raise ValueError(f"residual {tuple(self.residual.shape)} must have the shape of x {tuple(self.x.shape)}.")
        if not self.x.dtype.is_floating_point:
            raise ValueError(f"x must hold floating-point values, not {self.x.dtype}.")
        if not 0 <= self.measured <= self.x.width:
            raise ValueError(f"measured is {self.measured}. Pass up to the width, {self.x.width}, or 0 for all of it.")

    @property
    def form(self) -> NormForm:
        return NormForm(self.shift, self.rounds_sum, self.rounds_before_gain, self.measured)

    @property
    def inputs(self) -> list[Layout]:
        return [self.x, self.residual] if self.residual else [self.x]

    @property
    def timing_key(self) -> str:
        rows = "up to 256 rows" if self.x.rows <= 256 else "over 256 rows"
        layout = "dense" if self.x.is_dense else "strided"
        return f"{self.x.width} wide, {layout}{', residual' if self.residual else ''}, {rows}"


def _library_refusal(call: NormCall) -> str | None:
    """AITER and FlashInfer load 16 bytes at a time and check neither dtypes nor alignment."""
    if call.batch_invariant:
        return "deterministic mode needs a kernel that is known not to vary with the batch"
    if call.form != PLAIN:
        return "the library's gain or rounding is not this norm's"
    if not call.x.rows:
        return "no rows: the launch grid would be empty"
    if call.x.width % 8:
        return f"width {call.x.width} is no multiple of 8, so 16-byte accesses would cross rows"
    if not call.weight.is_dense:
        return "the weight is strided or unaligned"
    return not_one_half_dtype(call.x, call.weight, call.residual)


def _aiter_copy_refusal(call: NormCall, machine: Machine) -> str | None:
    too_wide = f"width {call.x.width} is over {MAX_AITER_WIDTH}" if call.x.width > MAX_AITER_WIDTH else None
    return no_aiter(machine) or _library_refusal(call) or too_wide


def _aiter_refusal(call: NormCall, machine: Machine) -> str | None:
    strided = None if all(x.is_dense for x in call.inputs) else "AITER would need a copy of this strided input"
    return _aiter_copy_refusal(call, machine) or strided


def _aiter_needs_check(call: NormCall, machine: Machine) -> str | None:
    """CDNA4 converts in hardware. Before it, AITER's build drops the low bits (ROCm/aiter#5151)."""
    if call.x.dtype == torch.bfloat16 and machine.target.family == "CDNA3":
        return f"AITER's norm is built to truncate bfloat16 on {machine.target.name}"
    return None


def _aiter(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Normed:
    import aiter

    rows = dense_rows(x)
    if residual is None:
        return aiter.rmsnorm2d_fwd(rows, weight, eps).view(x.shape)
    out, residual_out = torch.empty_like(rows), torch.empty_like(rows)
    # Six arguments only: the seventh changed its meaning between releases.
    aiter.rmsnorm2d_fwd_with_add(out, rows, dense_rows(residual), residual_out, weight, eps)
    return out.view(x.shape), residual_out.view(x.shape)


def _flashinfer_refusal(call: NormCall, machine: Machine) -> str | None:
    if machine.target.family != "NVIDIA" and not machine.target.suits_aiter:
        return f"FlashInfer has no build for {machine.target.name}"
    if not call.x.is_dense:
        return machine.lacks("flashinfer") or "FlashInfer would need a copy of this strided input"
    too_large = "FlashInfer's offsets are 32-bit" if call.x.rows * call.x.width >= 2**31 else None
    return machine.lacks("flashinfer") or _library_refusal(call) or too_large


def _flashinfer(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Normed:
    from flashinfer import norm

    if residual is None:
        return norm.rmsnorm(dense_rows(x), weight, eps).view(x.shape)
    out, residual_out = dense_rows(x).clone(), dense_rows(residual).clone()
    norm.fused_add_rmsnorm(out, residual_out, weight, eps)
    return out.view(x.shape), residual_out.view(x.shape)


def _triton_copy_refusal(call: NormCall, machine: Machine) -> str | None:
    if call.x.width > MAX_TRITON_WIDTH or call.x.rows >= 2**31:
        return f"our kernel takes widths up to {MAX_TRITON_WIDTH} and under 2^31 rows"
    return no_triton(machine, call.x, call.weight, call.residual)


def _triton_refusal(call: NormCall, machine: Machine) -> str | None:
    if call.x.rows and any(len(row_groups(x.shape, x.strides)) > 2 for x in call.inputs):
        return _triton_copy_refusal(call, machine) or "the rows need more than two strides"
    return _triton_copy_refusal(call, machine)


def _triton(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, config: NormConfig, form: NormForm = PLAIN
) -> Normed:
    out = x.new_empty(x.shape)
    residual_out = None if residual is None else x.new_empty(x.shape)
    if x.numel():
        launch_rms_norm(x, weight.contiguous(), eps, residual, out, residual_out, config, form)
    return out if residual_out is None else (out, residual_out)


def _triton_copy(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, **options: Any) -> Normed:
    return _triton(x.contiguous(), weight, eps, None if residual is None else residual.contiguous(), **options)


def _config(call: NormCall, machine: Machine) -> NormConfig:
    return norm_config(machine.hardware, call.x.width)


def _order(call: NormCall, machine: Machine) -> tuple[str, ...]:
    # FlashInfer's fused form works in place, so keeping the inputs unchanged would cost it two copies.
    if machine.target.family == "NVIDIA" and not call.residual:
        return "flashinfer", "triton", "triton_copy", "torch"
    if machine.target.suits_aiter:
        return "aiter", "triton", "aiter_copy", "triton_copy", "flashinfer", "torch"
    return "triton", "triton_copy", "flashinfer", "torch"


def example(
    make: Tensors, rows: int, width: int, residual: bool = False, heads: int = 1, beside: int = 0,
    weight_dtype: str | None = None, residual_dtype: str | None = None, **form: Any,
) -> Arguments:  # fmt: skip
    """Each token has `heads` rows, and then `beside` other values, as when q is cut from packed QKV."""
    x = make.activations(rows, heads * width + beside)[:, : heads * width]
    x = x.unflatten(1, (heads, width)) if heads > 1 else x
    weight = make.random(width, dtype=getattr(torch, weight_dtype) if weight_dtype else None)
    added = make.activations(*x.shape).to(getattr(torch, residual_dtype or "", make.dtype)) if residual else None
    return {"x": x, "weight": weight, "eps": EPS, "residual": added} | form


def _oracle(arguments: Arguments) -> list[Tensor]:
    residual = arguments.get("residual")
    total = arguments["x"].double() + (0 if residual is None else residual.double())

    def rounded(values: Tensor, option: str) -> Tensor:
        return values.to(arguments["x"].dtype).double() if arguments.get(option) else values

    summed = rounded(total, "rounds_sum")
    part = summed[..., : arguments.get("measured") or None]
    size = ((part * part).sum(-1, keepdim=True) / part.shape[-1] + arguments.get("eps", 1e-6)).sqrt()
    normed = rounded(summed / size, "rounds_before_gain") * (arguments["weight"].double() + arguments.get("shift", 0))
    return [normed] if residual is None else [normed, total]


def _stray_stride(make: Tensors) -> Arguments:
    return {"x": make.random(64 * 128).as_strided((64, 1, 128), (128, 4194304, 1)), "weight": make.random(128)}


def _faults(machine: Machine, facts: Mapping[str, Any]) -> Iterator[tuple[str, Build]]:
    yield "q sliced from packed QKV", partial(example, rows=64, width=128, heads=32, beside=2048)
    yield "stray stride", _stray_stride
    yield "odd width", partial(example, rows=7, width=769)


_OPTIONS = (
    {"width": 328, "residual": True},
    {"width": 64, "heads": 3, "beside": 128},
    {"width": 64, "residual": True, "shift": 1.0, "rounds_sum": True, "rounds_before_gain": True, "measured": 24},
)
RMS_NORM = Op(
    "rms_norm",
    NormCall,
    [
        Route("aiter", _aiter_refusal, _aiter, needs_check=_aiter_needs_check),
        Route(
            "aiter_copy", _aiter_copy_refusal, _aiter, variant_of="aiter", copies=True, needs_check=_aiter_needs_check
        ),
        Route("flashinfer", _flashinfer_refusal, _flashinfer),
        Route("triton", _triton_refusal, _triton, _config),
        Route("triton_copy", _triton_copy_refusal, _triton_copy, _config, variant_of="triton", copies=True),
        Route("torch", never, reference.rms_norm),
    ],
    order=_order,
    examples=Examples(example, timed=True, oracle=_oracle, unbiased=True, faults=_faults, options=_OPTIONS),
)


def _fake(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for one in (x, residual) if one is not None]


@custom_op("rms_norm", fake=_fake)
def _results(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, batch_invariant: bool, route: str | None,
    shift: float, rounds_sum: bool, rounds_before_gain: bool, measured: int,
) -> list[Tensor]:  # fmt: skip
    """A custom op returns one kind of thing, so a single result comes in a list too."""
    form = NormForm(shift, rounds_sum, rounds_before_gain, measured)
    run = RMS_NORM.select(layout_key(x), layout_key(weight), layout_key(residual), batch_invariant, *form, route)
    # The libraries' routes take no form.
    normed = run(x, weight, eps, residual) if form == PLAIN else run(x, weight, eps, residual, form=form)
    return [normed] if residual is None else list(normed)


def routed_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, batch_invariant: bool, route: str | None = None,
    form: NormForm = PLAIN,
) -> Normed:  # fmt: skip
    results = _results(x, weight, float(eps), residual, batch_invariant, route, *form)
    return results[0] if residual is None else (results[0], results[1])


@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, route: str | None = ..., shift: float = ...,
    rounds_before_gain: bool = ..., measured: int = ...,
) -> Tensor: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, residual: Tensor | None, route: str | None = ...,
    shift: float = ..., rounds_sum: bool = ..., rounds_before_gain: bool = ..., measured: int = ...,
) -> Normed: ...  # fmt: skip
@RMS_NORM.entry_point
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None, route: str | None = None,
    shift: float = 0.0, rounds_sum: bool = False, rounds_before_gain: bool = False, measured: int = 0,
) -> Normed:  # fmt: skip
    """Normalises the last dimension. With `residual`, returns (norm(x + residual), x + residual).

    Inputs are left unchanged; outputs are dense and have the dtype of `x`. The gain is `weight + shift`, and the root
    mean square is that of the first `measured` values, or of all. Only the result is rounded, unless `rounds_sum` or
    `rounds_before_gain` asks for more.
    """
    form = NormForm(float(shift), bool(rounds_sum), bool(rounds_before_gain), measured)
    return routed_norm(x, weight, eps, residual, False, route, form)

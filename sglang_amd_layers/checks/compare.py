"""Holds a route's result against float64 torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.reference import dequantize
from ..ops.fp8_linear import block_of
from .cases import Arguments

# In units of one rounding. Each rounding adds 0.42 of RMS error in quadrature; in bfloat16 a 1% error is 2.6.
_RMS_LIMIT = 1.5
_LARGEST_LIMIT = 5
# Truncating where one should round gives 0.7, and the bias then grows along the residual stream.
_BIAS_LIMIT = 0.25
_GEMMS = ("linear", "fp8_linear")
_GEMM_ROWS = 64


def _sampled(rows: Tensor) -> Tensor:
    """Evenly spaced rows, the first and last among them. Float64 is too slow on a Radeon to take them all."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _GEMM_ROWS), dtype=torch.float64).long()]


def outputs_of(function: Callable[..., Any], result: Any, arguments: Arguments) -> list[Tensor]:
    if result is None:  # It works in place.
        return [arguments[name] for name in ("q", "k", "k_cache", "v_cache", "out") if name in arguments]
    if function.__name__ in _GEMMS:
        return [_sampled(result)]
    return list(result) if isinstance(result, tuple) else [result]


def expected_of(function: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    """Call this first: some ops change their arguments."""
    if function.__name__ in _GEMMS:
        x, weight, parts = _sampled(arguments["x"]).double(), arguments["weight"], []
        for start in range(0, len(weight), 4096):
            part = weight[start : start + 4096]
            if (scale := arguments.get("scale")) is not None:
                block = block_of(weight.shape, scale.shape)
                part = dequantize(part, scale[start // block[0] :], block, torch.float64)
            parts.append(x @ part.double().T)
        return [torch.cat(parts, dim=1)]
    wide = {
        name: value.double()
        if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
        else value
        for name, value in arguments.items()
    }
    return outputs_of(function, function(**wide, route="torch"), wide)


def mismatch(function: Callable[..., Any], outputs: list[Tensor], expected: list[Tensor]) -> str | None:
    for actual, exact in zip(outputs, expected, strict=True):
        unit = max(torch.finfo(actual.dtype).eps / 2, 1e-5)
        error = actual.double().view(exact.shape) - exact
        if not error.isfinite().all():
            return "NaN or infinity in the output"
        if (rms := error.norm() / exact.norm()) > _RMS_LIMIT * unit:
            return f"wrong numbers: {rms:.2%} RMS error"
        if (largest := error.abs().max() / exact.abs().max()) > _LARGEST_LIMIT * unit:
            return f"wrong numbers: an element is off by {largest:.2%} of the largest"
        bias = (error * exact.sign()).sum() / exact.abs().sum()
        if function.__name__ == "rms_norm" and exact.numel() >= 4096 and bias.abs() > _BIAS_LIMIT * unit:
            return f"biased rounding: {bias:+.3%} on average"
    return None

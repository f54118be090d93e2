"""Holds a route's result against float64 torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..examples import Arguments, Examples
from ..ops import all_ops

# In units of one rounding. Each rounding adds 0.42 of RMS error in quadrature; in bfloat16 a 1% error is 2.6.
_RMS_LIMIT = 1.5
_LARGEST_LIMIT = 5
# Truncating where one should round gives 0.7, and the bias then grows along the residual stream.
_BIAS_LIMIT = 0.25


def _examples(function: Callable[..., Any]) -> Examples:
    return all_ops()[function.__name__].examples


def outputs_of(function: Callable[..., Any], result: Any, arguments: Arguments) -> list[Tensor]:
    examples = _examples(function)
    if examples.mutates:
        return [arguments[name] for name in examples.mutates if name in arguments]
    return [examples.sample(output) for output in (result if isinstance(result, tuple) else [result])]


def _widened(value: Any) -> Any:
    """In float64 where it can be, and never the caller's tensor if an op may write to it."""
    if not isinstance(value, Tensor):
        return value
    return value.double() if value.is_floating_point() and value.itemsize > 1 else value.clone()


def expected_of(function: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    """Call this first: some ops change their arguments."""
    if exact := _examples(function).exact:
        return [exact(arguments)]
    wide = {name: _widened(value) for name, value in arguments.items()}
    return outputs_of(function, function(**wide, route="torch"), wide)


def mismatch(function: Callable[..., Any], outputs: list[Tensor], expected: list[Tensor]) -> str | None:
    for actual, exact in zip(outputs, expected, strict=True):
        if not actual.is_floating_point():
            if not torch.equal(actual, exact):
                return "wrong bytes"
            continue
        unit = max(torch.finfo(actual.dtype).eps / 2, 1e-5)
        error = actual.double().view(exact.shape) - exact
        if not error.isfinite().all():
            return "NaN or infinity in the output"
        if (rms := error.norm() / exact.norm()) > _RMS_LIMIT * unit:
            return f"wrong numbers: {rms:.2%} RMS error"
        if (largest := error.abs().max() / exact.abs().max()) > _LARGEST_LIMIT * unit:
            return f"wrong numbers: an element is off by {largest:.2%} of the largest"
        bias = (error * exact.sign()).sum() / exact.abs().sum()
        if _examples(function).unbiased and exact.numel() >= 4096 and bias.abs() > _BIAS_LIMIT * unit:
            return f"biased rounding: {bias:+.3%} on average"
    return None

"""Compares a route's result with its op's float64 oracle."""

from typing import Any

import torch
from torch import Tensor

from ..routing.examples import Arguments, tensors_in
from ..routing.op import Op

# In units of one rounding. Each rounding adds 0.42 of RMS error in quadrature; in bfloat16 a 1% error is 2.6.
_RMS_LIMIT = 1.5
_LARGEST_LIMIT = 5
# Truncating where one should round gives 0.7, and the bias then grows along the residual stream.
_BIAS_LIMIT = 0.25
# In a shorter row every value may happen to cancel, so such a result is judged as one row.
_NARROWEST_ROW = 32
# A row is measured against no less than this share of the median row. Below it, float16 runs out of exponent.
_FAINTEST_ROW = 2**-8
_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def outputs_of(op: Op[Any], result: Any, arguments: Arguments) -> list[Tensor]:
    examples = op.examples
    if examples.mutates:
        return [arguments[name] for name in examples.mutates if name in arguments]
    returned = result if isinstance(result, tuple) else [result]
    return [examples.sample(output) for output in returned if output is not None]


def input_checksums(op: Op[Any], arguments: Arguments) -> dict[str, int]:
    """Of the tensors that the op must leave as they are. Copies would double the memory of an LM head."""
    return {
        name: sum(int(part.sum()) for part in value.view(_WHOLE_NUMBERS[value.itemsize]).split(4096))
        for name, value in tensors_in(arguments).items()
        if name not in op.examples.mutates
    }


def expected_of(op: Op[Any], arguments: Arguments) -> list[Tensor]:
    """Call this first: some ops change their arguments."""
    result = op.examples.oracle(arguments)
    return result if isinstance(result, list) else [result]


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=max(float(sizes.median()) * _FAINTEST_ROW, 1e-30))


def _numeric_mismatch(actual: Tensor, exact: Tensor, unbiased: bool, least_unit: float = 0) -> str | None:
    """Each row is measured against its own size, so that neither an outlier nor a large batch hides a wrong one."""
    unit = max(torch.finfo(actual.dtype).eps / 2, 1e-5, least_unit)
    width = exact.shape[-1] if exact.shape[-1] >= _NARROWEST_ROW else exact.numel()
    exact = exact.double().reshape(-1, width)
    error = actual.double().reshape(exact.shape) - exact
    if not error.isfinite().all():
        return "NaN or infinity in the output"
    norms = _floored(exact.norm(dim=1))
    if (rms := (error.norm(dim=1) / norms).square().mean().sqrt()) > _RMS_LIMIT * unit:
        return f"wrong numbers: {rms:.2%} RMS error"
    if (largest := (error.abs().amax(1) / _floored(exact.abs().amax(1))).max()) > _LARGEST_LIMIT * unit:
        return f"wrong numbers: an element is off by {largest:.2%} of the largest in its row"
    if unbiased and exact.numel() >= 4096:
        bias = ((error * exact.sign()).sum(1) / norms).sum() / (exact.abs().sum(1) / norms).sum()
        if bias.abs() > _BIAS_LIMIT * unit:
            return f"biased rounding: {bias:+.3%} on average"
    return None


def chained_unit(rounded_steps: int, dtype: torch.dtype) -> float:
    """The one rounding that errs as much as these. They add in quadrature, and the limits already allow for two."""
    return (rounded_steps / 2) ** 0.5 * torch.finfo(dtype).eps / 2


def mismatch(op: Op[Any], outputs: list[Tensor], expected: list[Tensor], least_unit: float = 0) -> str | None:
    if not outputs or not all(output.numel() for output in outputs):
        return "nothing was compared: the op returned no result, and `mutates` names none of its arguments"
    if len(outputs) != len(expected):
        return f"{len(outputs)} results, where the exact answer has {len(expected)}"
    examples = op.examples
    if examples.mismatch:
        return examples.mismatch(*outputs, *expected)
    chained = examples.rounded_steps and chained_unit(examples.rounded_steps, outputs[0].dtype)
    for actual, exact in zip(outputs, expected, strict=True):
        if not actual.is_floating_point():
            if not torch.equal(actual, exact):
                return "wrong bytes"
        elif problem := _numeric_mismatch(actual, exact, examples.unbiased, max(chained, least_unit)):
            return problem
    return None

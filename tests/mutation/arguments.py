"""Ways for a route to get one argument wrong, worked out from the argument's value."""

import inspect
from functools import partial, wraps

import torch


def _with_one_entry_moved(tensor, at, step):
    """It stays an index of the same pool."""
    moved = tensor.clone()
    moved[at] += step if 0 <= moved[at] + step <= tensor.max() else -step
    return moved


def _without_the_last_column(tensor):
    cut = tensor.clone()
    cut[..., -1].zero_()
    return cut


def _tensor_faults(tensor):
    if tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == 1:
        yield "first entry off by one", partial(_with_one_entry_moved, at=0, step=1)
        yield "last entry off by one", partial(_with_one_entry_moved, at=-1, step=-1)
        return
    yield "last column lost", _without_the_last_column
    if len(tensor) > 1:
        yield "rows shifted", lambda tensor: torch.cat([tensor[1:], tensor[:1]])


def faults_of(op, name, value, other_values):
    """(what goes wrong, value -> wrong value). `other_values` are those that the op's other examples pass."""
    default = inspect.signature(op.function).parameters[name].default
    if value is None or (not isinstance(value, torch.Tensor | bool) and value == default):
        return
    if name in op.examples.mutates:
        yield "not written", torch.clone
        return
    if default is not inspect.Parameter.empty and not isinstance(value, bool):
        yield "dropped", lambda value: default
    if isinstance(value, torch.Tensor):
        yield from _tensor_faults(value)
    elif isinstance(value, bool):
        yield "flipped", lambda value: not value
    elif isinstance(value, int):
        yield "one more", lambda value: value + 1
        yield "one less", lambda value: value - 1
    elif isinstance(value, float):
        yield "a quarter larger", lambda value: value * 1.25
    else:
        for other in sorted(set(other_values) - {value}):
            yield f"{value} taken for {other}", lambda value, other=other: other


def with_fault(function, name, spoil):
    @wraps(function)
    def faulty(**arguments):
        return function(**arguments | {name: spoil(arguments[name])})

    return faulty

"""Ways for a route to get one argument wrong, worked out from the argument's value."""

import copy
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


def leaves(arguments):
    """By name, as in "weight.scale" for a field of a named tuple."""
    nested = {name: value._asdict() for name, value in arguments.items() if hasattr(value, "_asdict")}
    fields = {f"{name}.{field}": value for name in nested for field, value in nested[name].items()}
    return {name: value for name, value in arguments.items() if name not in nested} | fields


def faults_of(op, name, value, other_values):
    """(what goes wrong, value -> wrong value). `other_values` are those that the op's other examples pass."""
    parameter = inspect.signature(op.function).parameters.get(name)
    default = parameter.default if parameter else inspect.Parameter.empty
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
        for other in sorted(set(other_values) - {value}, key=str):
            yield f"{value} taken for {other}", lambda value, other=other: other


def with_fault(op, leaf, spoil):
    name, _, field = leaf.partition(".")

    @wraps(op.function)
    def faulty(**arguments):
        value = arguments[name]
        spoilt = value._replace(**{field: spoil(getattr(value, field))}) if field else spoil(value)
        return op.function(**arguments | {name: spoilt})

    planted = copy.copy(op)
    planted._function = faulty
    return planted

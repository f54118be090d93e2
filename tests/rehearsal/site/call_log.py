"""Writes each distinct routed call, and each distinct form of our Triton kernels, to the folder in CALL_LOG."""

import inspect
import json
import os
from pathlib import Path

_written = set()
# They steer a server's choice of route, or hold live lengths, and reach no kernel.
_NOT_FACTS = ("in_backend", "in_server", "torch_only", "batch_invariant", "has_stock", "kv_indices")


def _as_text(value):
    """A format's decoder is passed to a kernel, and the interpreter would print its address."""
    return f"{value.fn.__module__}.{value.fn.__name__}" if hasattr(value, "fn") else str(value)


def write(*entry):
    if (line := json.dumps(entry, default=_as_text)) not in _written:
        _written.add(line)
        with Path(os.environ["CALL_LOG"], f"{os.getpid()}.jsonl").open("a") as file:
            print(line, file=file)


def read(folder, kind):
    lines = {line for path in Path(folder).glob("*.jsonl") for line in path.read_text().splitlines()}
    return {line for line in lines if json.loads(line)[0] == kind}


def without_rows(name, fact):
    if not hasattr(fact, "strides"):
        return fact
    if name in ("weight", "scale", "bias", "sinks"):
        return fact.dtype, fact.shape, fact.strides
    return fact.dtype, fact.shape[-1:] if name in ("x", "residual", "out") else fact.shape[1:]


def log_calls(routing):
    select = routing.Op.select

    def logged(op, *key):
        call = op.describe(*key[:-1])
        route = op.choose(call, routing.Machine.detect(call.device), key[-1]).route
        facts = {name: without_rows(name, fact) for name, fact in vars(call).items() if name not in _NOT_FACTS}
        if route != "stock":
            write("call", op.checked_as, op.routes[route].library, facts)
        return select(op, *key)

    routing.Op.select = logged


def specialised(value, on_value, on_alignment):
    """What Triton compiles into a kernel of an argument that is no constant."""
    if isinstance(value, tuple):
        return [specialised(part, on_value, on_alignment) for part in value]
    if hasattr(value, "data_ptr"):
        return value.dtype, on_value and on_alignment and value.data_ptr() % 16 == 0
    if isinstance(value, int):
        return value >= 2**31, on_value and value == 1, on_value and on_alignment and value % 16 == 0
    return type(value).__name__


def log_launches(jit):
    launcher = jit.KernelInterface.__getitem__

    def logged(kernel, grid):
        if not kernel.fn.__module__.startswith("sglang_amd_layers."):
            return launcher(kernel, grid)
        # The interpreter keeps the decorator's arguments as they came.
        declared = getattr(kernel, "kwargs", None) or vars(kernel)
        any_value, any_alignment = (
            declared[name] or () for name in ("do_not_specialize", "do_not_specialize_on_alignment")
        )

        def launch(*args, **keywords):
            names = inspect.signature(kernel.fn).parameters
            given = dict(zip(names, args, strict=False)) | keywords
            options = {name: value for name, value in keywords.items() if name not in names}
            form = {
                name: value if name.isupper() and name not in any_value
                else specialised(value, name not in any_value, name not in any_alignment)
                for name, value in ((name, given[name]) for name in names)
            }  # fmt: skip
            write("kernel", kernel.fn.__name__, form, options)
            return launcher(kernel, grid)(*args, **keywords)

        return launch

    jit.KernelInterface.__getitem__ = logged


PATCHES = {"sglang_amd_layers.routing.op": log_calls, "triton.runtime.jit": log_launches}

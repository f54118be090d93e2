"""Refusals that several ops share. Each returns a reason, or None to let the call through."""

from typing import Any

import torch

from ..hardware.machine import Machine
from ..routing.op import findings
from ..settings import USE_AITER
from ..utils.layout import HALF_DTYPES, Layout, dtype_name


def never(call: Any, machine: Machine) -> None:
    return None


def outside_a_server(call: Any, machine: Machine) -> str | None:
    return None if call.in_server else "SGLang's own code runs only inside a server"


def no_aiter(machine: Machine) -> str | None:
    if not machine.target.suits_aiter:
        return f"AITER's kernels are used on gfx942 and gfx950 only, not {machine.target.name}"
    return machine.lacks("aiter")


def aiter_failure(op: str, machine: Machine) -> str | None:
    """Why a check keeps the AITER of this machine from an op. Findings say nothing of a GPU that is only described."""
    return findings().disabled.get(op, {}).get("aiter") if machine.device_name and not no_aiter(machine) else None


def only_aiter_refusal(layers: str, op: str, machine: Machine, fix: str = f"Set {USE_AITER}=0.") -> str | None:
    """For layers in which ours cannot take the place of a disabled AITER."""
    failure = aiter_failure(op, machine)
    return failure and f"This model's {layers} can only go to AITER, which is disabled here: {failure}. {fix}"


def goes_to_aiter(op: str, machine: Machine) -> bool:
    """Whether SGLang's own call to AITER may serve, where it has one. Otherwise ours does."""
    return not (no_aiter(machine) or aiter_failure(op, machine))


def no_stand_ins(machine: Machine) -> str | None:
    return None if machine.needs_stand_ins else "we stand in only for a missing sgl_kernel, on ROCm"


def no_triton(machine: Machine, *tensors: Layout | None) -> str | None:
    dtypes = {tensor.dtype for tensor in tensors if tensor}
    if not machine.hardware.is_gpu and not machine.interpreted:
        return "Triton needs a GPU, or TRITON_INTERPRET=1"
    if machine.interpreted and torch.bfloat16 in dtypes:
        return "Triton's interpreter is wrong for bfloat16; use float16 or float32"
    if others := dtypes - {*HALF_DTYPES, torch.float32}:
        return f"our kernels do not take {dtype_name(others.pop())}"
    return None


def no_triton_dot(machine: Machine, tensor: Layout) -> str | None:
    if tensor.dtype == torch.float32 and machine.hardware.is_gpu:
        return "our matrix kernels take float16 and bfloat16, not float32"
    return no_triton(machine, tensor)


def not_one_half_dtype(*tensors: Layout | None) -> str | None:
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in tensors if tensor})
    if dtypes not in (["float16"], ["bfloat16"]):
        return f"needs float16 or bfloat16 throughout, not {' with '.join(dtypes)}"
    return None

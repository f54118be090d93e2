"""What lets SGLang run on ROCm torch from pip, where its kernels are neither built nor to be built."""

from collections.abc import Callable
from typing import Any

import torch

from ..hardware.environment import GET_NINJA, find_hipcc, find_ninja
from ..hardware.libraries import how_to_get
from ..hardware.machine import Machine


def no_jit(machine: Machine) -> str | None:
    """Why SGLang's just-in-time kernels are not built here."""
    if not find_hipcc():
        return "is built with hipcc. Install the ROCm SDK, or set ROCM_HOME."
    # They are written for the GPUs that sgl_kernel is, and nothing checks their numbers on others.
    if machine.needs_stand_ins:
        return f"is built only beside sgl_kernel. {how_to_get('sgl_kernel', machine.target)}"
    return None if find_ninja() else f"is built with ninja. {GET_NINJA}"


def load_jit(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Fails at once where `no_jit` has a reason. For a dense model's kernels, SGLang then falls back by itself."""
    if kwargs.get("cuda_files"):
        raise RuntimeError(f"SGLang's `{args[0]}` kernel {no_jit(Machine.detect())}")
    return stock(*args, **kwargs)


def without_jit(candidates: tuple[Any, ...], op: Any) -> tuple[Any, ...]:
    return tuple(backend for backend in candidates if backend.name != "JIT")


# SGLang has Triton forms of speculative decoding's tree kernels, but picks them on Intel GPUs only.


def verify_tree_greedy(**tensors: torch.Tensor) -> None:
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(**{name.replace("retrive", "retrieve"): tensor for name, tensor in tensors.items()})


def build_tree(*args: Any) -> None:
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*args)


def reconstruct_tree(*args: Any) -> None:
    from sglang.kernels.ops.speculative.reconstruct_tree import reconstruct_indices_from_tree_mask_triton

    reconstruct_indices_from_tree_mask_triton(*args)

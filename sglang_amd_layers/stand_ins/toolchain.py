"""What lets SGLang run on ROCm torch from pip, where its kernels are neither built nor to be built."""

import pkgutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..hardware.environment import GET_NINJA, find_hipcc, find_ninja
from ..hardware.libraries import how_to_get
from ..hardware.machine import Machine
from ..layers.base import AFTER, REPLACE, Hook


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


def _without_jit(candidates: tuple[Any, ...], op: Any) -> tuple[Any, ...]:
    return tuple(backend for backend in candidates if backend.name != "JIT")


def _tree_kernel_in_triton(name: str, triton_form: str) -> Hook:
    """SGLang has Triton forms of speculative decoding's tree kernels, but picks them on Intel GPUs only."""

    # Imported late, since its module binds the function that is replaced here.
    kernel = cache(partial(pkgutil.resolve_name, f"sglang.kernels.ops.speculative.{triton_form}"))

    def launch(*args: Any, **tensors: Any) -> None:
        kernel()(*args, **{key.replace("retrive", "retrieve"): tensor for key, tensor in tensors.items()})

    return Hook(f"sglang.kernels.ops.speculative.tree.{name}", REPLACE, launch)


HOOKS = (
    Hook("sglang.kernels.fused_op.BaseFusedOp._auto_backend_candidates", AFTER, _without_jit),
    _tree_kernel_in_triton("build_tree_kernel_efficient", "spec_tree.sgl_build_tree_kernel_triton"),
    _tree_kernel_in_triton("verify_tree_greedy", "spec_tree.verify_tree_greedy_triton"),
    _tree_kernel_in_triton(
        "reconstruct_indices_from_tree_mask", "reconstruct_tree.reconstruct_indices_from_tree_mask_triton"
    ),
)

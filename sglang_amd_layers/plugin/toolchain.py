"""What lets SGLang run on ROCm torch from pip, which brings neither hipcc nor rocminfo."""

from collections.abc import Callable
from typing import Any

import torch


def load_jit(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Fails at once where a build is certain to. For a dense model's kernels, SGLang then falls back by itself."""
    if kwargs.get("cuda_files"):
        raise RuntimeError(f"SGLang's `{args[0]}` kernel is built with hipcc. Install the ROCm SDK, or set ROCM_HOME.")
    return stock(*args, **kwargs)


def without_jit(candidates: tuple[Any, ...], op: Any) -> tuple[Any, ...]:
    return tuple(backend for backend in candidates if backend.name != "JIT")


def memory_capacity_mib() -> float:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / 2**20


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

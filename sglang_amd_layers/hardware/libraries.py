"""Whether an optional kernel library really works here, and if not, why."""

import importlib
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util

from .targets import Target

# A name on the path proves nothing: PyPI's `aiter` is unrelated, and AITER_TRITON_ONLY=1 drops these symbols.
_SYMBOLS = {
    "aiter": (
        "aiter:rmsnorm2d_fwd",
        "aiter:rmsnorm2d_fwd_with_add",
        "aiter:paged_attention_ragged",
        "aiter:mha_batch_prefill_func",
        "aiter.tuned_gemm:tgemm",
    ),
    "flashinfer": ("flashinfer.norm:rmsnorm", "flashinfer.norm:fused_add_rmsnorm"),
    "sgl_kernel": ("sgl_kernel:silu_and_mul", "sgl_kernel:rotary_embedding"),
}
_DISTRIBUTIONS = {
    "aiter": ("amd-aiter",),
    "flashinfer": ("flashinfer-python", "amd-flashinfer"),
    "sgl_kernel": ("sglang-kernel", "sgl-kernel"),
    "triton": ("triton-rocm", "pytorch-triton-rocm", "triton"),
}
HOW_TO_INSTALL = {
    "aiter": "build AITER from https://github.com/ROCm/aiter (PyPI's `aiter` is another project)",
    "flashinfer": "install this package's `flashinfer` extra",
    "sgl_kernel": "build sgl_kernel for ROCm, or use SGLang's ROCm image",
}
NOT_INSTALLED = "not installed"


@dataclass(frozen=True)
class Probe:
    version: str | None = None
    problem: str | None = None


def how_to_get(library: str, target: Target) -> str:
    if library == "aiter" and not target.suits_aiter:
        return f"Installing it would not help: AITER is used on gfx942 and gfx950 only, not {target.name}."
    return f"To get it, {HOW_TO_INSTALL[library]}."


def installed_version(name: str) -> str | None:
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


@cache
def probe(name: str) -> Probe:
    """Imports the library once. The plugin probes before it installs a stand-in, so that one is never found."""
    if name not in sys.modules and util.find_spec(name) is None:
        return Probe(problem=NOT_INSTALLED)
    for symbol in _SYMBOLS[name]:
        module, _, attribute = symbol.partition(":")
        try:
            found = hasattr(importlib.import_module(module), attribute)
        except Exception as error:  # AITER raises RuntimeError without ROCm, and KeyError on a GPU it does not list.
            return Probe(problem=f"`import {module}` raised {type(error).__name__}: {error}")
        if not found:
            return Probe(problem=f"the installed `{module}` has no `{attribute}`")
    return Probe(version=installed_version(name) or getattr(sys.modules[name], "__version__", "unknown"))

"""Modules that take the place of a missing `aiter` or `sgl_kernel`, which SGLang imports on ROCm even when unused.

Only what SGLang imports unconditionally is provided. Any other name raises ImportError, as it would without the
library, so SGLang's own `try: import` fallbacks still work.
"""

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ..hardware.libraries import how_to_get
from ..hardware.machine import Machine

_WORKING = (
    "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick", "rotary_embedding", "weak_ref_tensor",
    "apply_token_bitmask_inplace_cuda", "topk_softmax", "moe_align_block_size",
)  # fmt: skip
_QUARK = "Quark, MXFP4 or INT4 quantization"
# module -> the feature, and the names that can be imported but not called
_IMPORTABLE = {
    "sgl_kernel": ("", ()),
    "sgl_kernel.kvcacheio": ("The hierarchical KV cache", ("transfer_kv_*",)),
    "aiter": (_QUARK, ("gemm_a4w4", "per_1x32_f4_quant_hip")),
    "aiter.ops.shuffle": (_QUARK, ("shuffle_*", "moe_shuffle_*")),
    "aiter.utility.fp4_utils": (_QUARK, ("e8m0_shuffle",)),
    "aiter.ops.triton.quant": (_QUARK, ("dynamic_mxfp4_quant",)),
    "aiter.ops.triton.gemm_afp4wfp4": (_QUARK, ("gemm_afp4wfp4",)),
    "aiter.ops.triton.gemm_afp4wfp4_pre_quant_atomic": (_QUARK, ("gemm_afp4wfp4_pre_quant",)),
    "aiter.ops.triton.gemm.fused.fused_gemm_afp4wfp4_split_cat": (_QUARK, ("fused_gemm_afp4wfp4_split_cat",)),
}

installed: dict[str, str] = {}
"""library -> why the real one is unusable"""


def needs(feature: str, library: str) -> str:
    fix = how_to_get(library, Machine.detect().target)
    return f"{feature} needs {library}, which is unusable here ({installed[library]}). {fix}"


def _refusing(feature: str, library: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(needs(feature, library))

    return refuse


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        library = self.__name__.partition(".")[0]
        feature, patterns = _IMPORTABLE.get(self.__name__, ("", ()))
        if self.__name__ == "sgl_kernel" and name in _WORKING:
            return getattr(import_module(".sgl_kernel", __package__), name)
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return _refusing(f"{feature} (`{name}`)", library)
        # Tools that walk sys.modules, such as inspect and pickle, probe for arbitrary attributes.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name.startswith("_") or not caller.startswith("sglang."):
            raise AttributeError(needs(f"`{self.__name__}.{name}`", library))
        raise ImportError(needs(f"`{self.__name__}.{name}`, used by {caller},", library), name=library)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        library = name.partition(".")[0]
        if library not in installed:
            return None
        if not any(known == name or known.startswith(f"{name}.") for known in _IMPORTABLE):
            raise ModuleNotFoundError(needs(f"`{name}`", library), name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(library: str, problem: str) -> None:
    if not installed:
        sys.meta_path.insert(0, _Finder())
    installed[library] = problem
    for name in [name for name in sys.modules if name.partition(".")[0] == library]:
        del sys.modules[name]

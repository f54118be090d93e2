"""Lets SGLang's Triton kernels run on a CPU, under Triton's interpreter. That is quick enough for a miniature."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter

_KERNELS = "sglang.kernels.ops"
_EXPERTS = "sglang.srt.layers.moe.moe_runner.triton_utils"
# The interpreter takes about as long for a large tile as for a small one.
_LARGE_TILES = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 512, "BLOCK_SIZE_K": 256, "GROUP_SIZE_M": 1}


class _Counter(int):
    """A compiled loop's counter is a tensor, and the interpreter's an int."""

    def to(self, dtype: Any) -> "_Counter":
        return self


def _change(module: str, **members: Any) -> None:
    vars(import_module(module)).update(members)


def before_the_models() -> None:
    """What they import only where there is a GPU."""
    convolution = import_module(f"{_KERNELS}.mamba.causal_conv1d_triton")
    convolution.CausalConv1dOp.forward_native = convolution.CausalConv1dOp.forward_triton
    names = [f"causal_conv1d_{step}{suffix}" for step in ("fn", "update") for suffix in ("", "_triton")]
    steps = {name: getattr(convolution, name.removesuffix("_triton")) for name in names}
    _change("sglang.srt.layers.attention.mamba.mamba", **steps)


def _experts_as_on_rocm() -> None:
    """For the forms of expert that our op lacks, and the models that call SGLang's kernel themselves."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    from . import sgl_kernel

    UnquantizedFusedMoEMethod.forward = UnquantizedFusedMoEMethod.forward_cuda
    kernel = import_module(f"{_EXPERTS}.fused_moe")
    # As custom ops they are registered for a GPU only.
    ops = {name: getattr(kernel, name).__wrapped__ for name in ("inplace_fused_experts", "outplace_fused_experts")}
    _change(kernel.__name__, _is_hip=True, silu_and_mul=sgl_kernel.silu_and_mul, **ops)
    _change(f"{_EXPERTS}.fused_moe_triton_config", get_moe_configs=lambda *args, **kwargs: {1: _LARGE_TILES})
    _change(f"{_EXPERTS}.moe_align_block_size", sgl_moe_align_block_size=sgl_kernel.moe_align_block_size)


def _hurry() -> None:
    """The interpreter checks each integer sum for overflow, and patches the language anew at each inner call."""
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    builder.options = replace(builder.options, sanitize_overflow=False)
    patched: set[Any] = set()

    def launch(self: Any, *args: Any, stock: Any = interpreter.GridExecutor.__call__, **kwargs: Any) -> Any:
        patched.clear()
        return stock(self, *args, **kwargs)

    def patch_once(function: Any) -> Any:
        if function not in patched:
            patched.add(function)
            return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once


def arrange() -> None:
    _hurry()
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
    # All is in float32, and a CPU has no product with an output of another dtype.
    vars(torch)["mm"] = lambda *args, out_dtype=None, mm=torch.mm, **kwargs: mm(*args, **kwargs)
    vars(torch.cpu)["device"] = lambda index: nullcontext()
    _experts_as_on_rocm()
    _change(f"{_KERNELS}.attention.fla.utils", custom_device_ctx=lambda index: nullcontext())
    _change(f"{_KERNELS}.attention.fla.chunk_delta_h", range=lambda *bounds: map(_Counter, range(*bounds)))
    # The interpreter has none of the functions of a GPU's own library.
    _change("triton.language.extra.libdevice", exp=lambda x: tl.exp(x), tanh=lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    # The interpreter swaps the members of `triton.language` at each launch, and misses aliases of them.
    for module in [module for name, module in sys.modules.items() if name.startswith(_KERNELS)]:
        for member in ("exp", "exp2", "log", "log2"):
            if vars(module).get(member) is getattr(tl, member):
                setattr(module, member, lambda x, member=member: getattr(tl, member)(x))

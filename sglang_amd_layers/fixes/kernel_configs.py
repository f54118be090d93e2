"""Lets SGLang's Triton kernels compile and launch on AMD GPUs. Some ask for more LDS than there is."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton

from ..hardware.machine import Machine
from ..hardware.targets import KIB, Target
from ..kernels.bfloat16 import multiply_in_float32
from ..layers.base import AFTER, AROUND, Hook


@cache
def _narrow_deterministic_gemms(target: Target) -> None:
    """In float16 they take 256 columns, and 96 KiB. With 128, as for the other dtypes, each sum keeps its order."""
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as stock

    def stages(arguments: dict[str, Any]) -> int:
        """Off the matrix unit, SGLang's three take 80 KiB even then. A Radeon's has no float32."""
        is_float32_on_a_radeon = target.is_rdna and arguments["a_ptr"].dtype == torch.float32
        return 3 if target.matrix_unit and not is_float32_on_a_radeon else 2

    narrowed = triton.heuristics({"BLOCK_SIZE_N": lambda arguments: 128, "num_stages": stages})
    stock.matmul_kernel_persistent = narrowed(stock.matmul_kernel_persistent)
    stock.bmm_kernel_persistent = narrowed(stock.bmm_kernel_persistent)


def _shallower_lora(stock: Callable[..., dict[str, int]], *args: Any, **kwargs: Any) -> dict[str, int]:
    """At SGLang's depth of 256, chunks of 128 tokens take 72 KiB, and more without a matrix unit."""
    config, chunk = stock(*args, **kwargs), inspect.signature(stock).bind(*args, **kwargs).arguments["chunk_size"]
    return config | {"BLOCK_K": min(config["BLOCK_K"], 32 * 256 // chunk)}


def _smaller_attention(sizes: tuple[int, ...], Lq: int, Lv: int) -> tuple[int, ...]:
    """Without a matrix unit, a tile of queries and one of keys pass through LDS together, in float32.

    A Radeon that has one needs these tiles too. At SGLang's 64 x 64 and with an FP8 cache, gfx1100's kernel took 247 s
    to compile for heads of 256 and 905 s for 512, in the middle of a request. With these it takes 20 s and 16 s.
    """
    width, rotary_width, value_width, queries, keys, warps = sizes
    while 4 * (queries * (width + rotary_width) + keys * max(width, value_width)) > 64 * KIB:
        queries, keys = (queries // 2, keys) if queries > keys else (queries, keys // 2)
    return width, rotary_width, value_width, queries, keys, warps


def hooks(machine: Machine) -> list[Hook]:
    if machine.is_rocm:
        multiply_in_float32()
    if not machine.is_rocm or machine.target.lds_bytes > 64 * KIB:
        return []
    _narrow_deterministic_gemms(machine.target)
    lora = Hook("sglang.kernels.ops.lora.dense.lora_tuning_config.get_lora_shrink_config", AROUND, _shallower_lora)
    attention = "sglang.kernels.ops.attention.extend_attention._get_block_sizes_for_extend_attention"
    is_cramped = machine.target.is_rdna or not machine.target.matrix_unit
    return [lora, Hook(attention, AFTER, _smaller_attention)] if is_cramped else [lora]

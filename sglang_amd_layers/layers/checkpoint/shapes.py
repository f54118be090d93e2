"""The shape and the kind of number that a stored tensor must have. SGLang's loaders cut or pad most tensors to fit."""

import math
from typing import Any

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.parameter import BlockQuantScaleParameter
from sglang.srt.runtime_context import get_parallel

from ..fp8 import fp8_method
from .ledger import Load
from .names import TOWER, section_of

_QKV = ("q", "k", "v")


def shards_of(layer: Any) -> tuple[Any, ...]:
    """The ids under which a linear layer's parts are loaded."""
    if isinstance(layer, linear.QKVParallelLinear):
        return _QKV
    return tuple(range(len(layer.output_sizes))) if isinstance(layer, linear.MergedColumnParallelLinear) else (None,)


def shards_in(load: Load, layer: Any) -> tuple[Any, ...]:
    if load.shard is None:
        return shards_of(layer)
    return load.shard if isinstance(load.shard, tuple) else (load.shard,)


def _outputs(layer: Any, load: Load) -> list[int]:
    """Of each shard in the load, over all ranks."""
    if isinstance(layer, linear.QKVParallelLinear):
        kv_heads = layer.total_num_kv_heads
        sizes = [layer.total_num_heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size]
    else:
        sizes = layer.output_sizes if isinstance(layer, linear.MergedColumnParallelLinear) else [layer.output_size]
    by_shard = dict(zip(shards_of(layer), sizes, strict=True))
    return [by_shard[shard] for shard in shards_in(load, layer)]


def _of_a_linear_layer(layer: Any, param: Any, load: Load) -> list[int] | None:
    shape = list(param.shape)
    if isinstance(layer, linear.RowParallelLinear):
        if (dim := getattr(param, "input_dim", None)) is not None and not hasattr(param, "is_on_each_rank"):
            shape[dim] *= layer.input_size // layer.input_size_per_partition
        return shape
    dim = getattr(param, "output_dim", None)
    if dim is None or not isinstance(layer, linear.ColumnParallelLinear):
        return None  # SGLang itself demands the exact shape of these.
    if not set(shards_in(load, layer)) <= set(shards_of(layer)):
        return None
    if isinstance(param, BlockQuantScaleParameter):
        block = getattr(fp8_method(layer), "weight_block_size", None)
        if not block or getattr(param, "format_ue8m0", False):
            return None
        shape[dim] = sum(math.ceil(size / block[0]) for size in _outputs(layer, load))
    else:
        shape[dim] = shape[dim] * sum(_outputs(layer, load)) // sum(layer.output_partition_sizes)
    return shape


def _kind(dtype: torch.dtype) -> Any:
    """Casts within a kind keep the meaning."""
    if dtype.is_floating_point:
        return "wide" if dtype.itemsize > 1 else "FP8"
    return dtype.itemsize


def _linear_problem(layer: Any, param: Any, load: Load) -> str | None:
    assert load.shape is not None and load.dtype is not None
    if param.dim() > 1 and param.shape[-1] > 1 and _kind(load.dtype) != _kind(param.dtype):
        is_converted = param.dtype == torch.float32 and load.dtype == torch.float8_e8m0fnu
        if not is_converted and not (_kind(param.dtype) == "FP8" and load.dtype == torch.uint8):
            return f"is stored in {load.dtype}, where the model needs {param.dtype}"
    expected = _of_a_linear_layer(layer, param, load)
    # Mamba gives some ranks a copy of another's groups.
    has_copies = get_parallel().tp_size > 1 and "mamba" in getattr(param.weight_loader, "__module__", "")
    if expected is None or has_copies or getattr(layer, "use_presharded_weights", False):
        return None
    stored = list(load.shape) or [1]
    # Qwen2.5-VL rounds the width of its tower up.
    is_padded = load.names and section_of(load.names[0]) == TOWER and expected == [-(-n // 8) * 8 for n in stored]
    return None if stored == expected or is_padded else _wrong(stored, expected)


def _wrong(stored: Any, expected: Any) -> str:
    return f"has the shape {tuple(stored)}, where the model needs {tuple(expected)}"


def _experts_problem(layer: Any, name: str, param: Any, load: Load, stored: torch.Size) -> str | None:
    """Of weights, and of stacks of all experts. Our methods for quantized ones check the rest as they load."""
    assert load.shape is not None and load.dtype is not None
    if layer.use_presharded_weights or layer.use_flashinfer_trtllm_moe:
        return None
    width, hidden = layer.intermediate_size_per_partition * layer.moe_tp_size, layer.hidden_size_unpadded
    is_down, (_, _, part) = name.startswith("w2"), name.partition("_")
    n, k = (hidden, width) if is_down else (width if load.shard in ("w1", "w3") else 2 * width, hidden)
    if len(stored) > 2 and stored[0] > layer.num_experts:
        return f"holds {stored[0]} experts, where the model has {layer.num_experts}"
    if load.expert is not None:
        if part != "weight" or not param.is_floating_point():
            return None
        if not load.dtype.is_floating_point or (param.itemsize > 1 and load.dtype.itemsize == 1):
            return f"is stored in {load.dtype}, where the model needs {param.dtype}"
        return None if sorted(load.shape) == sorted((n, k)) else _wrong(load.shape, (n, k))
    # The model has cut this rank's share from the stack already. MXFP4 has two codes a byte and a scale for 32.
    is_mxfp4 = load.dtype == torch.uint8
    each = {"weight": n * k // (1 + is_mxfp4), "weight_scale": is_mxfp4 and n * k // 32, "weight_bias": n}.get(part)
    if each and math.prod(stored[1:]) != each and type(layer.quant_method).__name__ != "Mxfp4MoEMethod":
        return f"has the shape {tuple(stored)}, where the model needs {each} values for each expert"
    if part != "weight_bias" and is_mxfp4 != (not param.is_floating_point()):
        return f"is stored in {load.dtype}, which is not the format that the config names"
    return None


def problem(layer: Any, name: str, param: Any, load: Load, stored: torch.Size) -> str | None:
    """What is wrong with a tensor of the shape `stored`, which went into `layer`'s parameter `name`."""
    if load.shape is not None and isinstance(layer, linear.LinearBase):
        return _linear_problem(layer, param, load)
    if load.shape is not None and isinstance(layer, FusedMoE):
        return _experts_problem(layer, name, param, load, stored)
    # Such as attention sinks and the decay of each head, from which a rank cuts its share.
    is_cut = len(load.names) == 1 and len(stored) == param.dim() == 1 and len(param) > 0 and load.shard is None
    if is_cut and (
        stored[0] > len(param) * get_parallel().tp_size or (stored[0] > len(param) and stored[0] % len(param))
    ):
        if not hasattr(layer, "num_embeddings"):
            return _wrong(stored, param.shape) + " on each rank" * (get_parallel().tp_size > 1)
    return None

"""The shape and the kind of number that a stored tensor must have. SGLang's loaders cut or pad most tensors to fit."""

import math
from collections.abc import Sequence

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.parameter import BlockQuantScaleParameter
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from ..quantization.fp8 import fp8_method
from .ledger import Load
from .names import TOWER, section_of
from .slots import Slot


def _wrong_shape(stored: Sequence[int], expected: Sequence[int]) -> str:
    return f"has the shape {tuple(stored)}, where the model needs {tuple(expected)}"


def _kind(dtype: torch.dtype) -> tuple[bool, int]:
    """A cast between floats of 16 bits and more keeps the meaning. Packed integers keep it only at their own size."""
    return dtype.is_floating_point, min(dtype.itemsize, 2) if dtype.is_floating_point else dtype.itemsize


def _wrong_dtype(slot: Slot, load: Load) -> str | None:
    assert load.dtype is not None
    is_same = _kind(load.dtype) == _kind(slot.tensor.dtype)
    return None if is_same else f"is stored in {load.dtype}, where the model needs {slot.tensor.dtype}"


def _outputs(slot: Slot, load: Load) -> list[int]:
    """Of each shard in the load, over all ranks."""
    layer = slot.layer
    if isinstance(layer, linear.QKVParallelLinear):
        kv_heads = layer.total_num_kv_heads
        sizes = [layer.total_num_heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size]
    else:
        sizes = layer.output_sizes if isinstance(layer, linear.MergedColumnParallelLinear) else [layer.output_size]
    by_shard = dict(zip(slot.shards, sizes, strict=True))
    return [by_shard[shard] for shard in slot.shards_in(load)]


def _linear_shape(slot: Slot, load: Load) -> list[int] | None:
    """None where SGLang itself demands the exact shape, or the layer is sharded in a way of its own."""
    layer, param, shape = slot.layer, slot.tensor, list(slot.shape)
    if isinstance(layer, linear.RowParallelLinear):
        if (dim := getattr(param, "input_dim", None)) is not None and not hasattr(param, "is_on_each_rank"):
            shape[dim] *= layer.input_size // layer.input_size_per_partition
        return shape
    dim = getattr(param, "output_dim", None)
    if dim is None or not isinstance(layer, linear.ColumnParallelLinear) or {*slot.shards_in(load)} - {*slot.shards}:
        return None
    if not isinstance(param, BlockQuantScaleParameter):
        shape[dim] = shape[dim] * sum(_outputs(slot, load)) // sum(layer.output_partition_sizes)
        return shape
    block = getattr(fp8_method(layer), "weight_block_size", None)
    if not block or getattr(param, "format_ue8m0", False):
        return None
    shape[dim] = sum(math.ceil(size / block[0]) for size in _outputs(slot, load))
    return shape


def _linear_problem(slot: Slot, load: Load) -> str | None:
    assert load.dtype is not None
    is_packed = slot.tensor.dtype == torch.int32 and len(slot.shape) > 1
    # Only a scale that is a bare exponent is rightly an integer, in a byte.
    is_cut_off = slot.tensor.is_floating_point() and not load.dtype.is_floating_point and load.dtype != torch.uint8
    if (slot.is_codes or is_packed or is_cut_off) and (why := _wrong_dtype(slot, load)):
        return why
    # Mamba gives some ranks a copy of another's groups.
    loader = getattr(slot.tensor, "weight_loader", None)
    has_copies = get_parallel().tp_size > 1 and "mamba" in getattr(loader, "__module__", "")
    if has_copies or getattr(slot.layer, "use_presharded_weights", False):
        return None
    stored, expected = list(load.shape or [1]), _linear_shape(slot, load)
    # Qwen2.5-VL rounds the width of its tower up to a multiple of 8.
    padded = [math.ceil(size / 8) * 8 for size in stored] if section_of(slot.owner) == TOWER else stored
    return None if expected is None or expected in (stored, padded) else _wrong_shape(stored, expected)


def _stack_problem(slot: Slot, load: Load, stored: torch.Size, n: int, k: int) -> str | None:
    """The model has cut this rank's part from the stack already. MXFP4 has two codes a byte, and a scale for 32."""
    is_mxfp4 = load.dtype == torch.uint8
    each = {"weight": n * k // 2, "weight_scale": n * k // 32} if is_mxfp4 else {"weight": n * k, "weight_bias": n}
    if slot.part in each and math.prod(stored[1:]) != each[slot.part]:
        return f"has the shape {tuple(stored)}, where the model needs {each[slot.part]} values for each expert"
    if slot.part != "weight_bias" and is_mxfp4 == slot.tensor.is_floating_point():
        return f"is stored in {load.dtype}, which is not the format that the config names"
    return None


def _experts_problem(slot: Slot, load: Load, stored: torch.Size) -> str | None:
    """Of weights, and of stacks of all experts. Our methods for quantized ones check the rest as they load."""
    layer = slot.layer
    if layer.use_presharded_weights or layer.use_flashinfer_trtllm_moe:
        return None
    if len(stored) > 2 and stored[0] > layer.num_experts:
        return f"holds {stored[0]} experts, where the model has {layer.num_experts}"
    width, hidden = layer.intermediate_size_per_partition * layer.moe_tp_size, layer.hidden_size_unpadded
    n, k = (hidden, width) if slot.is_down else (width * len(slot.shards_in(load)), hidden)
    if load.expert is None:
        return _stack_problem(slot, load, stored, n, k)
    if slot.part != "weight" or not slot.tensor.is_floating_point():
        return None
    # FP8 may be made from 16 bits as it loads.
    if load.is_quantized and (why := _wrong_dtype(slot, load)):
        return why
    # Some methods keep each weight transposed.
    return None if sorted(load.shape or ()) == sorted((n, k)) else _wrong_shape(load.shape or (), (n, k))


def _vector_problem(slot: Slot, load: Load, stored: torch.Size) -> str | None:
    """Such as attention sinks or the decay of each head, from which a rank cuts its part."""
    if len(load.names) > 1 or load.shard is not None or not len(stored) == len(slot.shape) == 1:
        return None
    (size,), (own,), ranks = stored, slot.shape, get_parallel().tp_size
    if isinstance(slot.layer, VocabParallelEmbedding) or size <= own or (size % own == 0 and size <= own * ranks):
        return None
    return _wrong_shape(stored, slot.shape) + " on each rank" * (ranks > 1)


def problem(slot: Slot, load: Load, stored: torch.Size) -> str | None:
    """What is wrong with a tensor of the shape `stored`, which went into the slot by way of `load`."""
    if load.shape is not None and isinstance(slot.layer, linear.LinearBase):
        return _linear_problem(slot, load)
    if load.shape is not None and slot.holds_experts:
        return _experts_problem(slot, load, stored)
    return _vector_problem(slot, load, stored)

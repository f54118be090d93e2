"""The functions of sgl_kernel that a model calls on ROCm, under its names and signatures."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels import reference
from ..kernels.attention import reference as attention_reference
from ..kernels.moe.reference import choose_experts
from ..models.sites import TURNED_OFF
from ..ops.activation import ACT_AND_MUL, act_and_mul
from ..ops.attention.rope import QK_ROPE, qk_rope
from ..settings import settings

# With the hook off these are plain torch: the baseline on a machine where stock cannot start at all.
_ROUTED = "stand_ins" in settings().hooks


def _gated(kind: str, input: Tensor, out: Tensor | None = None) -> Tensor:
    out = input.new_empty((*input.shape[:-1], input.shape[-1] // 2)) if out is None else out
    if _ROUTED:
        act_and_mul(input, kind, out)
    else:
        ACT_AND_MUL.count_stock(TURNED_OFF)
        reference.act_and_mul(input, kind, out)
    return out


silu_and_mul = partial(_gated, "silu")
gelu_and_mul = partial(_gated, "gelu")
gelu_tanh_and_mul = partial(_gated, "gelu_tanh")


def gelu_quick(input: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(input, torch.sigmoid(1.702 * input), out=out)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    if not (tokens := positions.numel()):
        return
    q, k = query.view(tokens, -1, head_size), key.view(tokens, -1, head_size)
    if _ROUTED:
        qk_rope(q, k, cos_sin_cache, positions.flatten(), neox=is_neox)
    else:
        QK_ROPE.count_stock(TURNED_OFF)
        no_norm_or_write: Any = dict.fromkeys(("q_weight", "k_weight", "eps", "v", "k_cache", "v_cache", "slots"))
        attention_reference.qk_rope(q, k, cos_sin_cache, positions.flatten(), is_neox, **no_norm_or_write)


def topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, renormalize: bool = False,
    moe_softcapping: float = 0.0, correction_bias: Tensor | None = None,
) -> None:  # fmt: skip
    logits = (gating_output.float() / moe_softcapping).tanh() * moe_softcapping if moe_softcapping else gating_output
    weights, ids = choose_experts(logits, topk_ids.shape[1], "softmax", renormalize, correction_bias, 1, 1)
    topk_weights.copy_(weights)
    topk_ids.copy_(ids)


def moe_align_block_size(
    topk_ids: Tensor, num_experts: int, block_size: int, sorted_token_ids: Tensor, experts_ids: Tensor,
    num_tokens_post_pad: Tensor, cumsum_buffer: Tensor, pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:  # fmt: skip
    """Lists the pairs expert by expert, in whole blocks. `num_experts` counts -1, which comes first."""
    if ignore_invalid_expert:
        raise NotImplementedError("ignore_invalid_expert needs sgl_kernel.")
    buckets, pairs = (topk_ids.flatten().long() + 1).sort(stable=True)
    starts = torch.searchsorted(buckets, torch.arange(num_experts + 1, device=buckets.device))
    padded = (starts.diff() + block_size - 1) // block_size * block_size
    ends = padded.cumsum(0)
    places = torch.arange(len(pairs), device=pairs.device) + (ends - padded - starts[:-1])[buckets]
    sorted_token_ids.fill_(len(pairs))[places] = pairs.int()
    blocks = torch.arange(len(experts_ids), device=pairs.device) * block_size
    experts_ids.copy_(torch.searchsorted(ends, blocks, right=True).clamp(max=num_experts - 1) - 1)
    num_tokens_post_pad.copy_(ends[-1:])


def apply_token_bitmask_inplace_cuda(logits: Tensor, bitmask: Tensor, indices: Any = None) -> None:
    from sglang.kernels.ops.grammar.bitmask_ops import apply_token_bitmask_inplace_triton

    apply_token_bitmask_inplace_triton(logits, bitmask, indices)


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A view that does not keep the memory alive, so that captured graphs can share their pool."""
    owner = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())

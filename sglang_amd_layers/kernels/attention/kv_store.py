"""Writes new keys and values into their cache slots in one launch."""

import torch
import triton
import triton.language as tl

_BLOCK_N = 1024


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store_kv(
    k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    k_cache: tl.tensor, k_cache_stride: tl.tensor, v_cache: tl.tensor, v_cache_stride: tl.tensor, slots: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    slot = tl.load(slots + token).to(tl.int64)
    keys = tl.load(k + token * k_stride + columns, mask=columns < WIDTH)
    values = tl.load(v + token * v_stride + columns, mask=columns < WIDTH)
    mask = (columns < WIDTH) & (slot >= 0)
    tl.store(k_cache + slot * k_cache_stride + columns, keys, mask=mask)
    tl.store(v_cache + slot * v_cache_stride + columns, values, mask=mask)


def launch_store_kv(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """Each token's heads are packed. A negative slot is skipped."""
    width = k.shape[1] * k.shape[2]
    _store_kv[(len(k), triton.cdiv(width, _BLOCK_N))](
        k, k.stride(0), v, v.stride(0), k_cache, k_cache.stride(0), v_cache, v_cache.stride(0), slots,
        width, _BLOCK_N, num_warps=2,
    )

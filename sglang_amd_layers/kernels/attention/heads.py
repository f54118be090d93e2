"""How the attention kernels cut a head into parts whose sizes are powers of two."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..quantization.fp8 import load_rows
from .configs import AttentionConfig


class Head(NamedTuple):
    """A kernel's HEAD constant."""

    k_size: int
    v_size: int
    block_dk: int
    """How much of a key is multiplied at once."""
    tail: int
    """The size of a second part, as for 576 = 512 + 64; or 0."""
    is_held: bool
    """Whether those parts are all of it, so that the query stays in registers."""
    block_dv: int
    """How much of a value is multiplied at once."""
    parts: int
    """A program sums this many such parts."""
    slices: int
    """The programs that share a value."""

    def as_constant(self) -> "Head":
        """Triton 3.6 cannot pass a field on to a function unless the field is a constant too."""
        return Head(*map(tl.constexpr, self))


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


@cache
def cut_head(key: int, value: int, config: AttentionConfig) -> Head:
    whole, columns = _padded(key), min(_padded(value), config.program_dv, config.block_dv)
    pieces = triton.cdiv(value, columns)
    # A divisor, so that no part starts past the value's end.
    parts = max(count for count in range(1, config.program_dv // columns + 1) if pieces % count == 0)
    tail = _padded(key - whole // 2) if config.cuts_tail and 16 < whole // 2 < key <= 3 * whole // 4 else 0
    depth = whole // 2 if tail else whole
    is_held = depth <= config.block_dk
    return Head(
        key,
        value,
        block_dk=min(depth, config.block_dk),
        tail=tail * is_held,
        is_held=is_held,
        block_dv=columns,
        parts=parts,
        slices=pieces // parts,
    )


def values_are_in_keys(keys: torch.Tensor, values: torch.Tensor, head: Head) -> bool:
    """As in MLA's cache, where a value is the start of its key. One load then serves for both."""
    starts = [(tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride()) for tensor in (keys, values)]
    return starts[0] == starts[1] and head.is_held and head.v_size == head.block_dv == head.block_dk


@triton.jit
def load_parts(starts: tl.tensor, dtype: tl.constexpr, HEAD: tl.constexpr, FP8: tl.constexpr = None) -> tl.tuple:
    """The first part of each query or key, and its tail. With no tail, the first part twice."""
    if HEAD.tail:
        first = load_rows(starts[:, None], 0, HEAD.block_dk, HEAD.block_dk, dtype, FP8)
        return first, load_rows(starts[:, None], HEAD.block_dk, HEAD.k_size, HEAD.tail, dtype, FP8)
    else:
        first = load_rows(starts[:, None], 0, HEAD.k_size, HEAD.block_dk, dtype, FP8)
        return first, first

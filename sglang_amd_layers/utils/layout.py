"""The facts about a tensor that a route may depend on. Values and live lengths are not among them."""

import math
from typing import Any, NamedTuple

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
LOAD_BYTES = 16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shown(tensor: Any) -> str:
    """A tensor or a `Layout`, for an error."""
    return "None" if tensor is None else f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}"


def layout_key(tensor: torch.Tensor | None) -> tuple[Any, ...] | None:
    """A `Layout`'s fields as a bare tuple, which is cheap enough to build on every call."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, not tensor.data_ptr() % LOAD_BYTES


def dense_key(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    """The key of a freshly allocated tensor, without allocating it."""
    return shape, torch.empty(shape, device="meta").stride(), dtype, device, True


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def has_unit_stride(self) -> bool:
        return self.width == 1 or self.strides[-1] == 1

    @property
    def row_stride(self) -> int | None:
        """The distance between rows, if it is the same for all of them."""
        groups = row_groups(self.shape, self.strides)
        if len(groups) > 1:
            return None
        return groups[0][1] if groups else self.width

    @property
    def is_dense(self) -> bool:
        """Packed rows that start on a 16-byte boundary."""
        return self.aligned and self.has_unit_stride and self.row_stride == self.width

    @property
    def suits_wide_loads(self) -> bool:
        """Triton knows of a size or a stride only whether it is a multiple of 16."""
        return self.aligned and all(size % 16 == 0 for size in (self.width, *self.strides[:-1]))

    @property
    def row_bytes(self) -> int:
        """How far a GEMM library's offsets advance per row."""
        return max(self.width, self.row_stride or 0) * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        return self.rows * self.row_bytes


def row_groups(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The leading dimensions as (size, stride) pairs, merged where they nest.

    A dimension of size 1 is dropped, because torch lets its stride be anything.
    """
    groups: list[tuple[int, int]] = []
    for size, stride in zip(shape[:-1], strides[:-1], strict=True):
        if size == 1:
            continue
        if groups and groups[-1][1] == size * stride:
            size *= groups.pop()[0]
        groups.append((size, stride))
    return groups


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A 2-D tensor with strides (width, 1) on a 16-byte boundary: a view if the data already lies so."""
    flat = tensor.contiguous().view(-1)
    if flat.data_ptr() % LOAD_BYTES:
        flat = flat.clone()
    return flat.view(-1, tensor.shape[-1])

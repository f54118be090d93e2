"""Multiplies many rows by a quantized weight through a passing 16-bit copy, a bounded part of it at a time."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ..gemm.call import GemmCall
from ..gemm.chunking import Chunks, chunks_for, in_chunks

# A 16 GB card must find room for the copy beside its KV pool.
COPY_BYTES = 256 * 2**20
# A copy that stays in a CPU's cache is about twice as fast.
_CPU_COPY_BYTES = 2 * 2**20
# No part begins inside an FP8 weight's block.
_WHOLE_COLUMNS = 128


def copy_chunks(call: GemmCall, machine: Machine) -> Chunks:
    row_bytes = max(1, call.x.width) * call.x.dtype.itemsize
    copy_bytes = COPY_BYTES if machine.hardware.is_gpu else min(COPY_BYTES, _CPU_COPY_BYTES)
    columns = max(1, copy_bytes // row_bytes // _WHOLE_COLUMNS) * _WHOLE_COLUMNS
    return replace(chunks_for(call.x, call.weight.rows, row_bytes), columns=columns)


def through_copy(x: Tensor, n: int, bias: Tensor | None, chunks: Chunks, copy: Callable[[slice], Tensor]) -> Tensor:
    """`copy` gives some of the weight's `n` rows in x's dtype."""

    def piece(rows: Tensor, columns: slice) -> Tensor:
        return F.linear(rows, copy(columns), None if bias is None else bias[columns])

    if x.numel() <= chunks.rows * x.shape[-1] and n <= chunks.columns:
        return piece(x, slice(0, None))
    return in_chunks(x, n, chunks, piece)

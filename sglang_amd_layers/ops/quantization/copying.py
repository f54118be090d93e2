"""Multiplies many rows by a quantized weight through a passing 16-bit copy, a bounded part of it at a time."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.quantization.format import FP8_BLOCK
from ...kernels.quantization.weight import Weight
from ...utils.layout import Layout
from ..gemm.chunking import Chunks, chunks_for, in_chunks

# A 16 GB card must find room for the copy beside its KV pool.
COPY_BYTES = 256 * 2**20
# A copy that stays in a CPU's cache is about twice as fast.
_CPU_COPY_BYTES = 2 * 2**20


def copy_chunks(x: Layout, n: int, machine: Machine) -> Chunks:
    row_bytes = max(1, x.width) * x.dtype.itemsize
    copy_bytes = COPY_BYTES if machine.hardware.is_gpu else min(COPY_BYTES, _CPU_COPY_BYTES)
    # No part begins inside a block of scales.
    columns = max(1, copy_bytes // row_bytes // FP8_BLOCK) * FP8_BLOCK
    return replace(chunks_for(x, n, row_bytes), columns=columns)


def through_copy(
    dequantize: Callable[[Weight, torch.dtype], Tensor], x: Tensor, weight: Weight, bias: Tensor | None,
    out: Tensor | None, config: Chunks,
) -> Tensor:  # fmt: skip
    def piece(rows: Tensor, columns: slice) -> Tensor:
        return F.linear(rows, dequantize(weight.rows(columns), x.dtype), None if bias is None else bias[columns])

    is_one_piece = x.numel() <= config.rows * x.shape[-1] and weight.n <= config.columns
    result = piece(x, slice(None)) if is_one_piece else in_chunks(x, weight.n, config, piece)
    return result if out is None else out.copy_(result)

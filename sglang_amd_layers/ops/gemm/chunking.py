"""Splits a GEMM so that no operand of any one call reaches 2^31 bytes.

AITER's assembly and FlyDSL kernels, and hipBLASLt under plain torch, have each been reported to corrupt or skip part
of the output past such a size, without an error.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...hardware.machine import Machine
from ...utils.layout import Layout

LIMIT_BYTES = 2**31
_TILE = 256


@dataclass(frozen=True)
class Chunks:
    rows: int
    columns: int


def _most_under_limit(bytes_each: int) -> int:
    return (LIMIT_BYTES - 1) // max(1, bytes_each)


def max_rows(x: Layout, columns: int) -> int:
    """The most rows that keep both the input and the output under the limit."""
    return _most_under_limit(max(x.row_bytes, columns * x.dtype.itemsize))


def too_many_rows(x: Layout, columns: int, machine: Machine) -> str | None:
    """The only limit on our own kernels, which find a weight's rows with 64-bit offsets."""
    if machine.target.is_amd and x.rows > (most := max_rows(x, columns)):
        return f"{x.rows:,} rows reach 2^31 bytes in one call; the most is {most:,}"
    return None


def over_limit(x: Layout, weight: Layout, machine: Machine) -> str | None:
    if machine.target.is_amd and weight.span_bytes >= LIMIT_BYTES:
        return f"the weight spans {weight.span_bytes:,} bytes, and one call must stay under 2^31"
    return too_many_rows(x, weight.rows, machine)


def chunks_for(x: Layout, columns: int, weight_row_bytes: int) -> Chunks:
    def whole_tiles(count: int) -> int:
        return count // _TILE * _TILE or max(1, count)

    return Chunks(whole_tiles(max_rows(x, columns)), whole_tiles(_most_under_limit(weight_row_bytes)))


def in_chunks(x: Tensor, columns: int, chunks: Chunks, piece: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Assembles the output from `piece(some rows of x, a range of output columns)`."""
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    out = x.new_empty((len(rows), columns))
    for row in range(0, len(rows), chunks.rows):
        for column in range(0, columns, chunks.columns):
            part = slice(column, column + chunks.columns)
            out[row : row + chunks.rows, part] = piece(rows[row : row + chunks.rows], part)
    return out.view(*x.shape[:-1], columns)

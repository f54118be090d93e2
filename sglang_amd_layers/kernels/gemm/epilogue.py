"""What every GEMM kernel does with its sums: add the bias, apply an MLP's gating, and store."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..activation import gated


class Gating(NamedTuple):
    """The activation that follows a GEMM. With a gate, one output is made of a gate row and its up row."""

    kind: str = ""
    alpha: float = 0.0
    limit: float = 0.0
    """These two are for the "clamped" kind."""
    interleaved: bool = False
    """Whether each gate row lies beside its up row. Otherwise all the gate rows come first."""

    @property
    def rows_per_output(self) -> int:
        return 1 if self.kind in ("", "relu2") else 2


UNGATED = Gating()


class _Constant(NamedTuple):
    kind: Any
    alpha: Any
    limit: Any
    interleaved: Any
    has_gate: Any

    def __hash__(self) -> int:
        return hash(self.kind)


@cache
def as_constant(gating: Gating) -> _Constant:
    """A kernel's GATING."""
    return _Constant(*map(tl.constexpr, (*gating, gating.rows_per_output == 2)))


@triton.jit
def weight_rows(N: tl.constexpr, BLOCK_N: tl.constexpr, GATING: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, 1]: this program's rows of the weight. Past the end they repeat real ones."""
    HALVES: tl.constexpr = 2 if GATING.has_gate and not GATING.interleaved else 1
    SIZE: tl.constexpr = BLOCK_N // HALVES
    n = tl.program_id(0) * SIZE + tl.arange(0, BLOCK_N) % SIZE
    if N % BLOCK_N:
        n %= N // HALVES
    return (n + tl.arange(0, BLOCK_N) // SIZE * (N // HALVES))[:, None]


@triton.jit
def finish(
    sums: tl.tensor,  # [BLOCK_N, rows], for `weight_rows`
    bias: tl.tensor, bias_index: tl.tensor,
    out: tl.tensor, is_real: tl.tensor,  # [1, rows]: where each row of the output starts, and whether to store it
    N: tl.constexpr, GATING: tl.constexpr,
) -> None:
    if bias is not None:
        sums += tl.load(bias + bias_index).to(tl.float32)
    if GATING.has_gate:
        HALF: tl.constexpr = sums.shape[0] // 2
        if GATING.interleaved:
            gate, up = sums.reshape(HALF, 2, sums.shape[1]).permute(0, 2, 1).split()
        else:
            gate, up = sums.reshape(2, HALF, sums.shape[1]).permute(1, 2, 0).split()
        sums = gated(gate, up, GATING.kind, GATING.alpha, GATING.limit)
    elif GATING.kind == "relu2":
        sums = tl.where(sums < 0, 0.0, sums * sums)
    n = (tl.program_id(0) * sums.shape[0] + tl.arange(0, sums.shape[0]))[:, None]
    tl.store(out + n, sums, mask=is_real & (n < (N // 2 if GATING.has_gate else N)))

"""x @ weight.T for a few rows, on the vector unit. Each lane takes a run of 16 bytes of the weight.

A matrix unit would work on up to 15 spare rows, and needs the weight to pass through LDS.
"""

from math import ceil

import torch
import triton
import triton.language as tl

from ..quantization.blocks import runs_from
from ..quantization.loads import table_at
from ..quantization.weight import Weight
from .configs import GemmConfig
from .epilogue import Gating, as_constant, finish, weight_rows


@triton.jit(do_not_specialize=["M"])
def _gemv(
    x: tl.tensor,  # [M, K]
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,  # as in a `Weight`
    bias: tl.tensor,  # [N]
    out: tl.tensor, out_stride: tl.tensor,  # [M, N]
    M: tl.tensor, W: tl.constexpr, DOT_VECTOR: tl.constexpr, GATING: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    RUN: tl.constexpr = W.run
    RUNS: tl.constexpr = BLOCK_K // RUN
    PER_ELEMENT: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // W.bits
    first_row = tl.program_id(1) * BLOCK_M
    n = weight_rows(W.n, BLOCK_N, GATING)
    # The rows' runs are loaded as one axis. Triton 3.6 would give each row half the lanes, and then need LDS.
    run = tl.arange(0, BLOCK_M * RUNS)[:, None]
    # With an address in each lane, a ragged K spills about 110 registers on RDNA, so there a single row is a scalar.
    # Only there: an H100's compiler then puts a load late, and the kernel takes 9% longer.
    rows = tl.minimum(first_row + run // RUNS, M - 1) if BLOCK_M > 1 or W.k % BLOCK_K == 0 else first_row
    # Where all of this program's rows share their scales, each is loaded once.
    scale_n = tl.program_id(0) * BLOCK_N if W.scale_rows % BLOCK_N == 0 and not GATING.has_gate else n
    acc = tl.zeros((BLOCK_M, BLOCK_N, RUNS), tl.float32)
    for start in range(0, W.k, BLOCK_K):
        if W.planes is not None:
            acc += DOT_VECTOR(
                x + rows.to(tl.int64) * W.k, start + run % RUNS * RUN, (codes, scale, n, 0),
                runs_from(start, W, BLOCK_K), W, BLOCK_K,
            )
        else:
            at = start // PER_ELEMENT + tl.arange(0, BLOCK_K // PER_ELEMENT)[None, :]
            stored = codes + n.to(tl.int64) * W.row_stride + at
            runs = tl.load(stored) if W.k % BLOCK_K == 0 else tl.load(stored, mask=at < W.k // PER_ELEMENT, other=0.0)
            k = start + tl.arange(0, RUNS) * RUN
            acc += DOT_VECTOR(
                x + rows.to(tl.int64) * W.k, start + run % RUNS * RUN,
                runs.reshape(BLOCK_N, RUNS, RUN // PER_ELEMENT),
                None if scale is None or W.scales_last else table_at(scale, scale_n, k, W, BLOCK_K),
                None if offset is None else table_at(offset, scale_n, k, W, BLOCK_K), W, BLOCK_K,
            )
    sums = tl.sum(acc, axis=2).T * W.vector_gain
    if W.scales_last:
        sums *= tl.load(table_at(scale, n, 0, W, 1))
    m = first_row + tl.arange(0, BLOCK_M)[None, :]
    finish(sums, bias, n, out + m.to(tl.int64) * out_stride, m < M, W.n, GATING)


def launch_gemv(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, out: torch.Tensor, config: GemmConfig, gating: Gating
) -> None:
    """`x` is dense, or a single row."""
    m, decoder = len(out), weight.format.decoder
    _gemv[(ceil(weight.n / config.block_n), ceil(m / config.block_m))](
        x, **weight.operands(config), bias=bias, out=out, out_stride=out.stride(0), M=m,
        DOT_VECTOR=decoder.dot_pairs if config.in_pairs else decoder.dot_vector, GATING=as_constant(gating),
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k, **config.options(),
    )

"""x @ weight.T for an integer weight that is decoded as it is read: for a few rows, and on the matrix unit for more."""

import torch
import triton
import triton.language as tl

from ..configs import IntGemmTiles
from ..quantization.fp8 import exactly
from ..quantization.integers import (
    K_MULTIPLE,
    SHRINK,
    add_products,
    format_of,
    load_groups,
    load_weights,
    load_words,
    mxfp4_codes,
    offset_codes,
)
from ..quantization.mxfp4 import as_factors
from .gemv import added_splits


@triton.jit
def load_inputs(x: tl.tensor, m: tl.tensor, k: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    inputs = x + m.to(tl.int64) * K + k
    return tl.load(inputs) if K % DEPTH == 0 else tl.load(inputs, mask=k < K, other=0.0)


@triton.jit(do_not_specialize=["M"])
def _few_rows_int_gemm(
    x: tl.tensor,  # [M, K]
    weight: tl.tensor,  # [N, K * BITS / 32]
    scale: tl.tensor, zero: tl.tensor,  # [K / GROUP, N]
    bias: tl.tensor,  # [N]
    out: tl.tensor,  # [M, N]
    M: tl.tensor, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    """A mask and a multiply-add for each weight, and no LDS. A run's zero point is taken out through the sum of x."""
    RUN: tl.constexpr = 128 // BITS
    RUNS: tl.constexpr = DEPTH // RUN
    m = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # The rows' runs are loaded as one axis. Triton 3.6 would give each row half the lanes, and then need LDS.
    run = tl.arange(0, ROWS * RUNS)[:, None]
    # With an address in each lane, a ragged K spills about 110 registers on RDNA, so there a single row is a scalar.
    # Only there: an H100's compiler then puts a load late, and the kernel takes 9% longer.
    first = tl.program_id(1) * ROWS
    rows = tl.minimum(first + run // RUNS, M - 1) if ROWS > 1 or K % DEPTH == 0 else first
    columns = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    total = tl.zeros((ROWS, COLUMNS, RUNS), tl.float32)
    for start in range(0, K, DEPTH):
        words = load_words(weight, columns[:, None], start, K, BITS, DEPTH).reshape(1, COLUMNS, RUNS, 4)
        runs = start + tl.arange(0, RUNS) * RUN
        factors = load_groups(scale, N, columns[:, None], runs, K, GROUP, DEPTH)
        zeros = 2 ** (BITS - 1) if zero is None else load_groups(zero, N, columns[:, None], runs, K, GROUP, DEPTH)
        sums = tl.zeros((ROWS, COLUMNS, RUNS, 4), tl.float32)
        input_sums = tl.zeros((ROWS, 1, RUNS, 4), tl.float32)
        for plane in tl.static_range(16 // BITS):
            k = start + run % RUNS * RUN + 8 * plane + tl.arange(0, 8)
            even, odd = load_inputs(x, rows, k, K, DEPTH).to(tl.float32).reshape(ROWS, 1, RUNS, 4, 2).split()
            sums = add_products(sums, words, even, plane * BITS, BITS)
            sums = add_products(sums, words, odd, 16 + plane * BITS, BITS)
            input_sums += even + odd
        total += (tl.sum(sums, axis=3) - tl.sum(input_sums, axis=3) * SHRINK * zeros) * factors.to(tl.float32)
    result = tl.sum(total, axis=2) * (1 / SHRINK)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + m[:, None].to(tl.int64) * N + n, result, mask=(m[:, None] < M) & (n < N))


@triton.jit
def _scaled_sums(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, zero: tl.tensor, m: tl.tensor, n: tl.tensor, first: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:
    """[spans, columns, rows]. Each wave multiplies the bare codes of a span, and then corrects its sums."""
    SPANS: tl.constexpr = DEPTH // SPAN
    words = load_words(weight, n, first, K, BITS, DEPTH)
    if scale.dtype.element_ty == tl.uint8:
        codes = exactly(mxfp4_codes(words), x.dtype.element_ty)
    else:
        codes, offset = offset_codes(words, BITS, x.dtype.element_ty)
    k = first + tl.arange(0, SPANS)[:, None, None] * SPAN
    factors = as_factors(load_groups(scale, N, n, k, K, GROUP, DEPTH))
    zeros = 2 ** (BITS - 1) if zero is None else load_groups(zero, N, n, k, K, GROUP, DEPTH).to(tl.float32)
    inputs = load_inputs(x, m, k + tl.arange(0, SPAN)[:, None], K, DEPTH)
    sums = tl.dot(codes.reshape(n.shape[0], SPANS, SPAN).permute(1, 0, 2), inputs)
    if scale.dtype.element_ty != tl.uint8:
        sums -= (zeros + offset) * tl.sum(inputs.to(tl.float32), axis=1, keep_dims=True)
    return sums * factors


@triton.jit
def packed_products(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, zero: tl.tensor, m: tl.tensor, n: tl.tensor, split: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    SPLITS: tl.constexpr, STAGES: tl.constexpr, SCALES_SUMS: tl.constexpr,
) -> tl.tensor:
    """[1, rows] and [columns, 1] -> [columns, rows]: transposed, so that the weight is the tall matrix operand."""
    COLUMNS: tl.constexpr = n.shape[0]
    ROWS: tl.constexpr = m.shape[1]
    total = tl.zeros((DEPTH // SPAN, COLUMNS, ROWS) if SCALES_SUMS else (COLUMNS, ROWS), tl.float32)
    for start in tl.range(split * DEPTH, K, SPLITS * DEPTH, num_stages=STAGES):
        if SCALES_SUMS:
            total += _scaled_sums(x, weight, scale, zero, m, n, start, N, K, BITS, GROUP, DEPTH, SPAN)
        else:
            tile = load_weights(weight, scale, zero, N, n, start, K, BITS, GROUP, DEPTH, SPAN, x.dtype.element_ty)
            total = tl.dot(tile, load_inputs(x, m, start + tl.arange(0, DEPTH)[:, None], K, DEPTH), total)
    return tl.sum(total, axis=0) if SCALES_SUMS else total


@triton.jit(do_not_specialize=["M"])
def _matrix_int_gemm(
    x: tl.tensor,  # [M, K]
    weight: tl.tensor,  # [N, K * BITS / 32]
    scale: tl.tensor, zero: tl.tensor,  # [K / GROUP, N]
    bias: tl.tensor,  # [N]
    out: tl.tensor,  # [SPLITS, M, N]
    M: tl.tensor, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr,
    STAGES: tl.constexpr, SCALES_SUMS: tl.constexpr,
) -> None:
    m = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :]
    n = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    rows = tl.minimum(m, M - 1)
    columns = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    split = tl.program_id(2) if SPLITS > 1 else 0
    result = packed_products(
        x, weight, scale, zero, rows, columns, split, N, K, BITS, GROUP, DEPTH, SPAN, SPLITS, STAGES, SCALES_SUMS
    )
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + (split * M + m).to(tl.int64) * N + n, result, mask=(m < M) & (n < N))


def span_of(tiles: IntGemmTiles, group: int) -> int:
    """The codes for which a scale is loaded."""
    # An H100 fetches a tile ahead only if each lane has four bytes of it, so there a large group's scale is repeated.
    return min(group, tiles.depth // tiles.warps) if tiles.scales_sums else K_MULTIPLE


def launch_int_gemm(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, bias: torch.Tensor | None,
    out: torch.Tensor, tiles: IntGemmTiles,
) -> None:
    """Every tensor is contiguous."""
    m, k = x.shape
    shared = format_of(weight, scale, k) | {"ROWS": tiles.rows, "COLUMNS": tiles.columns, "DEPTH": tiles.depth}
    grid = triton.cdiv(len(weight), tiles.columns), triton.cdiv(m, tiles.rows), tiles.splits
    if not tiles.uses_matrix_unit:
        _few_rows_int_gemm[grid](x, weight, scale, zero, bias, out, m, **shared, **tiles.options())
        return
    span = span_of(tiles, shared["GROUP"])
    with added_splits(bias, out, tiles.splits) as results:
        _matrix_int_gemm[grid](
            x, weight, scale, zero, *results, m, **shared, SPAN=span, SPLITS=tiles.splits, STAGES=tiles.stages,
            SCALES_SUMS=tiles.scales_sums, **tiles.options(),
        )

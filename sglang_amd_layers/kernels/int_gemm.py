"""x @ weight.T for an integer weight that is decoded as it is read: for a few rows, and on the matrix unit for more."""

import torch
import triton
import triton.language as tl

from .configs import IntGemmTiles
from .gemm import added_splits
from .integers import K_MULTIPLE, SHRINK, add_products, format_of, load_groups, load_weights, load_words, offset_codes


@triton.jit
def _load_inputs(x: tl.tensor, m: tl.tensor, k: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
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
    """A mask and a multiply-add for each weight, and no LDS. A lane takes a run, whose zero point meets the sum of x."""
    RUN: tl.constexpr = 128 // BITS
    RUNS: tl.constexpr = DEPTH // RUN
    m = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.minimum(m, M - 1)[:, None, None]
    columns = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    total = tl.zeros((ROWS, COLUMNS, RUNS), tl.float32)
    for start in range(0, K, DEPTH):
        words = load_words(weight, columns[:, None], start, K, BITS, DEPTH).reshape(1, COLUMNS, RUNS, 4)
        factors = load_groups(scale, N, columns[:, None], start, K, GROUP, DEPTH, RUN)
        zeros = 2 ** (BITS - 1) if zero is None else load_groups(zero, N, columns[:, None], start, K, GROUP, DEPTH, RUN)
        sums = tl.zeros((ROWS, COLUMNS, RUNS, 4), tl.float32)
        input_sums = tl.zeros((ROWS, 1, RUNS, 4), tl.float32)
        for plane in tl.static_range(16 // BITS):
            k = start + tl.arange(0, RUNS)[:, None] * RUN + 8 * plane + tl.arange(0, 8)
            even, odd = _load_inputs(x, rows, k, K, DEPTH).to(tl.float32).reshape(ROWS, 1, RUNS, 4, 2).split()
            sums = add_products(sums, words, even, plane * BITS, BITS)
            sums = add_products(sums, words, odd, 16 + plane * BITS, BITS)
            input_sums += even + odd
        total += (tl.sum(sums, axis=3) - tl.sum(input_sums, axis=3) * SHRINK * zeros) * factors.to(tl.float32)
    result = tl.sum(total, axis=2) * (1 / SHRINK)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + m[:, None].to(tl.int64) * N + n, result, mask=(m[:, None] < M) & (n < N))


@triton.jit
def _cut_in_two(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _add_groups(
    total: tl.tensor,  # [columns, rows]
    words: tl.tensor,  # [columns, words]
    factors: tl.tensor, zeros: tl.tensor,  # [columns, groups]
    x: tl.tensor, m: tl.tensor, first: tl.tensor, K: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiplies each group's bare codes, and then corrects the sums. Triton can slice a tile only by halving it."""
    CODES: tl.constexpr = words.shape[1] * 32 // BITS
    if factors.shape[1] == 1:
        inputs = _load_inputs(x, m, first + tl.arange(0, CODES)[:, None], K, DEPTH)
        codes, offset = offset_codes(words, BITS, inputs.dtype)
        return total + (tl.dot(codes, inputs) - (zeros + offset) * tl.sum(inputs.to(tl.float32), axis=0)) * factors
    else:
        words, later_words = _cut_in_two(words)
        factors, later_factors = _cut_in_two(factors)
        zeros, later_zeros = _cut_in_two(zeros)
        total = _add_groups(total, words, factors, zeros, x, m, first, K, BITS, DEPTH)
        return _add_groups(total, later_words, later_factors, later_zeros, x, m, first + CODES // 2, K, BITS, DEPTH)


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
    # The product is formed transposed, so that the weight is the matrix unit's tall operand.
    m = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :]
    n = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    rows = tl.minimum(m, M - 1)
    columns = n if N % COLUMNS == 0 else tl.minimum(n, N - 1)
    split = tl.program_id(2) if SPLITS > 1 else 0
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in tl.range(split * DEPTH, K, SPLITS * DEPTH, num_stages=STAGES):
        if SCALES_SUMS:
            words = load_words(weight, columns, start, K, BITS, DEPTH)
            factors = load_groups(scale, N, columns, start, K, GROUP, DEPTH, SPAN).to(tl.float32)
            if zero is None:
                zeros = tl.full(factors.shape, 2 ** (BITS - 1), tl.float32)
            else:
                zeros = load_groups(zero, N, columns, start, K, GROUP, DEPTH, SPAN).to(tl.float32)
            total = _add_groups(total, words, factors, zeros, x, rows, start, K, BITS, DEPTH)
        else:
            tile = load_weights(weight, scale, zero, N, columns, start, K, BITS, GROUP, DEPTH, SPAN, x.dtype.element_ty)
            total = tl.dot(tile, _load_inputs(x, rows, start + tl.arange(0, DEPTH)[:, None], K, DEPTH), total)
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)
    tl.store(out + (split * M + m).to(tl.int64) * N + n, total, mask=(m < M) & (n < N))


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
    # An H100 fetches a tile ahead only if each lane has four bytes of it, so there a large group's scale is repeated.
    span = min(shared["GROUP"], tiles.depth) if tiles.scales_sums else K_MULTIPLE
    with added_splits(bias, out, tiles.splits) as results:
        _matrix_int_gemm[grid](
            x, weight, scale, zero, *results, m, **shared, SPAN=span, SPLITS=tiles.splits, STAGES=tiles.stages,
            SCALES_SUMS=tiles.scales_sums, **tiles.options(),
        )

"""The loads that every format's decoding shares. W is a `weight.Constant`."""

import triton
import triton.language as tl


@triton.jit
def table_at(table: tl.tensor, n: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Points at the scales, or the offsets, of the codes at (n, k). The last block of K may reach past its end."""
    group = (k if W.k % BLOCK_K == 0 else tl.minimum(k, W.k - 1)) // W.group
    # Two steps of the pointer. Given their sum, an H100's compiler loads the scales late, and a GEMV loses up to 20%.
    return table + group * W.group_stride + n // W.scale_rows * W.scale_stride


@triton.jit
def load_runs(rows: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, 1] and [runs] -> [BLOCK_N, runs, SIZE]. Given three axes, Triton 3.6 spreads lanes over the first."""
    at = (first[:, None] + tl.arange(0, SIZE)).reshape(first.shape[0] * SIZE)
    stored = tl.load(rows + tl.max_contiguous(tl.multiple_of(at, SIZE), SIZE))
    return stored.reshape(rows.shape[0], first.shape[0], SIZE)


@triton.jit
def load_inputs(x: tl.tensor, k: tl.tensor, is_real: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """`x` points at the start of each row. `is_real` masks rows, or is None where spare ones repeat a real one."""
    if W.k % BLOCK_K:
        return tl.load(x + k, mask=k < W.k if is_real is None else is_real & (k < W.k), other=0.0)
    elif is_real is None:
        return tl.load(x + k)
    else:
        return tl.load(x + k, mask=is_real, other=0.0)


@triton.jit
def slice_starts(start: tl.tensor, BLOCK_K: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """[SLICES, 1, 1]: where each wave's part of a block of K begins. With one slice there is no such axis."""
    return start if SLICES == 1 else start + tl.arange(0, SLICES)[:, None, None] * (BLOCK_K // SLICES)

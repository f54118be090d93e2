"""Makes a 16-bit copy of a quantized weight, for a library's GEMM to multiply many rows by."""

import torch
import triton
import triton.language as tl

from .fp8 import as_loadable, widen
from .integers import K_MULTIPLE, format_of, load_weights


@triton.jit
def _dequantize(
    weight: tl.tensor, weight_stride: tl.tensor, scale: tl.tensor, scale_stride: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, FP8: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    n = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None].to(tl.int64)
    start = tl.program_id(0) * DEPTH
    k = start + tl.arange(0, DEPTH)[None, :]
    mask = (n < N) & (k < K)
    values = widen(tl.load(weight + n * weight_stride + k, mask=mask), tl.float32, FP8)
    factor = tl.load(scale + n // SCALE_N * scale_stride + start // SCALE_K, mask=n < N)
    tl.store(out + n * K + k, values * factor, mask=mask)


def launch_dequantize(
    weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], out: torch.Tensor, native_fp8: str | None
) -> None:
    n, k = weight.shape
    columns, depth = 32, 128
    loadable, widening = as_loadable(weight, native_fp8)
    _dequantize[(triton.cdiv(k, depth), triton.cdiv(n, columns))](
        loadable, weight.stride(0), scale, scale.stride(0), out, n, k, *block, widening, columns, depth
    )


@triton.jit
def _dequantize_integers(
    weight: tl.tensor,  # [N, K * BITS / 32]
    scale: tl.tensor, zero: tl.tensor, group_stride: tl.tensor,  # [K / GROUP, N]
    out: tl.tensor,  # [N, K]
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:
    n = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    start = tl.program_id(0) * DEPTH
    k = start + tl.arange(0, DEPTH)[None, :]
    values = load_weights(
        weight, scale, zero, group_stride, n if N % COLUMNS == 0 else tl.minimum(n, N - 1), start,
        K, BITS, GROUP, DEPTH, SPAN, out.dtype.element_ty,
    )
    tl.store(out + n.to(tl.int64) * K + k, values, mask=(n < N) & (k < K))


def launch_dequantize_integers(
    weight: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, out: torch.Tensor, wave_size: int
) -> None:
    # 128 bits of 4-bit codes for each lane of four waves.
    (n, k), columns, depth = out.shape, wave_size, 128
    _dequantize_integers[(triton.cdiv(k, depth), triton.cdiv(n, columns))](
        weight, scale, zero, scale.stride(0), out, **format_of(weight, scale, k),
        COLUMNS=columns, DEPTH=depth, SPAN=K_MULTIPLE,
    )

"""Makes a 16-bit copy of a quantized weight, for a library's GEMM to multiply many rows by, or of some of its rows."""

import torch
import triton
import triton.language as tl

from ...hardware.targets import Target
from ..configs import LoopConfig, native_fp8
from .weight import Weight


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,  # as in a `Weight`
    ids: tl.tensor, count: tl.tensor,  # [count]: the rows to copy. With none, all N are.
    out: tl.tensor,  # [N, K], or [count, K]
    W: tl.constexpr, LOAD_TILE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    start = tl.program_id(0) * BLOCK_K
    k = start + tl.arange(0, BLOCK_K)[None, :]
    if ids is None:
        rows = n if W.n % BLOCK_N == 0 else tl.minimum(n, W.n - 1)
    else:
        rows = tl.load(ids + tl.minimum(n, count - 1))
    values = LOAD_TILE(codes, scale, offset, rows, start, W, BLOCK_K, out.dtype.element_ty)
    tl.store(out + n.to(tl.int64) * W.k + k, values, mask=(n < (W.n if ids is None else count)) & (k < W.k))


def launch_dequantize(weight: Weight, out: torch.Tensor, hardware: Target, ids: torch.Tensor | None = None) -> None:
    format = weight.format
    # 128 bits of 4-bit codes for each lane of four waves.
    block_n, block_k = (hardware.wave_size, 128) if format.is_packed else (32, min(128, format.group or 128))
    config = LoopConfig(warps=4, stages=1, native_fp8=native_fp8(hardware))
    _dequantize[(triton.cdiv(weight.k, block_k), triton.cdiv(len(out), block_n))](
        **weight.operands(config), ids=ids, count=None if ids is None else len(ids), out=out,
        LOAD_TILE=format.decoder.load_tile, BLOCK_N=block_n, BLOCK_K=block_k,
    )

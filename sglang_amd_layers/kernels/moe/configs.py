"""Launch configs for routed experts. They were chosen as those of `tiles` were."""

from dataclasses import replace
from typing import NamedTuple

from ...hardware.targets import Target
from ..attention.configs import native_fp8
from ..configs import IntGemmTiles
from ..gemm.configs import amd_matrix_tiles


class Gemm(NamedTuple):
    """One of the two."""

    k: int
    group: int
    slots: int
    """The experts whose weights the kernel for one row takes as one long row: 1 in the first GEMM."""


def rows_for(tokens: int, top_k: int, experts: int, bits: int) -> int:
    """The rows of a tile, by the tokens that an expert gets on average.

    With few, reading a shared expert twice costs less than a sort does, the more so the smaller its weights are.
    """
    load = tokens * top_k / experts
    return 1 if tokens == 1 or load <= 4 / bits else 16 if load <= 16 else 64


def _nvidia(rows: int, bits: int, is_packed: bool, gemm: Gemm) -> IntGemmTiles:
    if rows == 1:
        run = 128 // bits
        # The second GEMM has few programs, so each needs many loads in flight: at best all of them.
        columns, warps = (8, 8) if gemm.slots * gemm.k <= 256 * run else (4, 4)
        columns, warps = (columns, warps) if gemm.slots > 1 else (4, 4 if bits == 16 else 1)
        return IntGemmTiles(rows=1, columns=columns, depth=32 * warps * run, warps=warps, stages=1)
    if rows == 16:
        return IntGemmTiles(rows=16, columns=64, depth=256 if is_packed else 128, warps=4, stages=3)
    return IntGemmTiles(rows=64, columns=128, depth=64 if bits == 16 else 128, warps=4, stages=3)


def _amd(hardware: Target, rows: int, bits: int, is_packed: bool, gemm: Gemm) -> IntGemmTiles:
    if rows == 1:
        # The second GEMM has few programs, each with the long row of all of a token's experts.
        warps = 2 if gemm.slots > 1 else 1
        return IntGemmTiles(rows=1, columns=4, depth=warps * hardware.wave_size * 128 // bits, warps=warps, stages=1)
    if hardware.matrix_unit is None:
        # 32 4-bit codes are one load of 128 bits, so each lane needs a column.
        return IntGemmTiles(
            rows=min(rows, 32), columns=128 if bits == 4 and rows == 16 else 64, depth=32, warps=4, stages=1
        )
    if is_packed:
        return amd_matrix_tiles(hardware, rows, gemm.k, bits, gemm.group)
    if rows == 16:
        return IntGemmTiles(rows=16, columns=64, depth=64, warps=4, stages=1)
    return IntGemmTiles(rows=64, columns=128, depth=32, warps=4, stages=1)


def expert_tiles(hardware: Target, rows: int, bits: int, is_packed: bool, gemm: Gemm) -> IntGemmTiles:
    """`rows` is from `rows_for`, and `is_packed` is for integers and MXFP4."""
    if not hardware.is_gpu:
        return IntGemmTiles(rows=min(rows, 16), columns=256, depth=256, warps=1, stages=1, scales_sums=rows == 16)
    if hardware.family == "NVIDIA":
        return replace(_nvidia(rows, bits, is_packed, gemm), native_fp8=native_fp8(hardware))
    tiles = _amd(hardware, rows, bits, is_packed, gemm)
    return replace(tiles, is_estimated=True, fp8_words=True, fp8_fused=hardware.is_rdna)

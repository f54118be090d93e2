"""Launch configs for integer weights. They were chosen as those of `tiles` were."""

from dataclasses import replace

from triton import cdiv, next_power_of_2

from ...hardware.targets import Target
from ..configs import IntGemmTiles

_MAX_SPLITS = 8
# At four rows, plain multiply-adds cost AMD as much as the matrix unit's sixteen.
_FEW_ROWS = 2


def _nvidia(m: int, k: int, bits: int) -> IntGemmTiles:
    if m == 1:
        return IntGemmTiles(rows=1, columns=8, depth=(1024 if k % 2048 else 2048) * 4 // bits, warps=2, stages=1)
    if m <= 32:
        return IntGemmTiles(rows=max(16, next_power_of_2(m)), columns=64, depth=256, warps=4, stages=3)
    return IntGemmTiles(rows=64, columns=128, depth=128, warps=4, stages=4)


def _amd(hardware: Target, m: int, k: int, bits: int, group: int) -> IntGemmTiles:
    if m <= _FEW_ROWS or hardware.matrix_unit is None:
        depth = hardware.wave_size * 128 // bits
        # Two rows and the masks of a ragged last tile outgrow the registers.
        rows = 1 if k % depth else min(m, _FEW_ROWS)
        # On RDNA2, so do two rows and four columns of 4-bit codes.
        columns = 2 if hardware.family == "RDNA2" and rows > 1 and bits == 4 else 4
        return IntGemmTiles(rows=rows, columns=columns, depth=depth, warps=1, stages=1)
    return amd_matrix_tiles(hardware, m, k, bits, group)


def amd_matrix_tiles(hardware: Target, m: int, k: int, bits: int, group: int) -> IntGemmTiles:
    # 32 rows, 8-bit codes and a ragged tile all take registers. RDNA3, which holds each matrix operand twice, has the
    # fewest to spare.
    if hardware.family.startswith("RDNA3"):
        is_short = m > 16 or bits == 8
    else:
        is_short = hardware.family == "RDNA4" and m > 16 and (bits == 8 or k % 256 > 0)
    span = 32 if group == 32 or is_short else 64
    columns = 32 if is_short and m > 16 and k % (4 * span) else 64
    return IntGemmTiles(
        rows=16 if m <= 16 else 32, columns=columns, depth=4 * span, warps=4, stages=1, scales_sums=True
    )


def _split_to_fill(tiles: IntGemmTiles, programs: int, m: int, n: int, k: int) -> IntGemmTiles:
    if not tiles.uses_matrix_unit:
        return tiles
    wanted = cdiv(programs, max(1, cdiv(n, tiles.columns) * cdiv(m, tiles.rows)))
    return replace(tiles, splits=min(_MAX_SPLITS, next_power_of_2(min(wanted, cdiv(k, 2 * tiles.depth)))))


def int_gemm_tiles(hardware: Target, m: int, n: int, k: int, bits: int, group: int) -> IntGemmTiles:
    if not hardware.is_gpu:
        rows = m if m <= _FEW_ROWS else 64
        return IntGemmTiles(rows=rows, columns=256, depth=256, warps=1, stages=1, scales_sums=True)
    if hardware.family == "NVIDIA":
        # With more rows, adding up the splits costs more than idle units do.
        programs = hardware.compute_units * 7 // (5 if m <= 64 else 10)
        return _split_to_fill(_nvidia(m, k, bits), programs, m, n, k)
    tiles = _split_to_fill(_amd(hardware, m, k, bits, group), 2 * hardware.compute_units, m, n, k)
    return replace(tiles, is_estimated=True)

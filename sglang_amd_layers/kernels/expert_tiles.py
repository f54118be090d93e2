"""Launch configs for routed experts. They were chosen as those of `tiles` were."""

from dataclasses import replace

from ..targets import Target
from .configs import ExpertTiles, IntGemmTiles
from .int_tiles import amd_matrix_tiles
from .tiles import native_fp8


def rows_for(tokens: int, top_k: int, experts: int) -> int:
    """The rows of a tile, by the tokens that an expert gets on average. With few, hardly any two share an expert."""
    load = tokens * top_k / experts
    return 1 if tokens == 1 or load <= 0.5 else 16 if load <= 16 else 64


def _nvidia(rows: int, bits: int, is_packed: bool) -> IntGemmTiles:
    if rows == 1:
        return IntGemmTiles(rows=1, columns=8, depth=64 * 128 // bits, warps=2, stages=1)
    if rows == 16:
        return IntGemmTiles(rows=16, columns=64, depth=256 if is_packed else 128, warps=4, stages=3)
    return IntGemmTiles(rows=64, columns=128, depth=128 if is_packed else 64, warps=4, stages=4)


def _amd(hardware: Target, rows: int, bits: int, is_packed: bool, k: int, group: int, is_down: bool) -> IntGemmTiles:
    if rows == 1:
        # The second GEMM has few programs, each with the long row of all of a token's experts.
        warps = 2 if is_down else 1
        return IntGemmTiles(rows=1, columns=4, depth=warps * hardware.wave_size * 128 // bits, warps=warps, stages=1)
    if hardware.matrix_unit is None:
        return IntGemmTiles(rows=min(rows, 32), columns=64, depth=32, warps=4, stages=1)
    if is_packed:
        return amd_matrix_tiles(hardware, rows, k, bits, group)
    if rows == 16:
        return IntGemmTiles(rows=16, columns=64, depth=64, warps=4, stages=1)
    return IntGemmTiles(rows=64, columns=128, depth=32, warps=4, stages=1)


def expert_tiles(
    hardware: Target, rows: int, bits: int, is_packed: bool, gate_up: tuple[int, int], down: tuple[int, int]
) -> ExpertTiles:
    """`rows` is from `rows_for`, and `is_packed` is for integers and MXFP4. Each GEMM is given as (K, its group)."""

    def one(k: int, group: int, is_down: bool) -> IntGemmTiles:
        if not hardware.is_gpu:
            return IntGemmTiles(rows=min(rows, 16), columns=256, depth=256, warps=1, stages=1, scales_sums=rows == 16)
        if hardware.family == "NVIDIA":
            return replace(_nvidia(rows, bits, is_packed), native_fp8=native_fp8(hardware))
        tiles = _amd(hardware, rows, bits, is_packed, k, group, is_down)
        return replace(tiles, is_estimated=True, fp8_words=True, fp8_fused=hardware.is_rdna)

    return ExpertTiles(one(*gate_up, is_down=False), one(*down, is_down=True))

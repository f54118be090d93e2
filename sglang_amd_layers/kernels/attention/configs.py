"""Launch configs, from the hardware and the call's static shape. Nothing here may depend on live lengths.

NVIDIA's were timed on an H100. AMD's are untimed: of those that spill on no Triton from 3.6 to 3.8, they are the ones
that `python -m benchmark.amd_cost` rates best. The CPU's are for Triton's interpreter, whose time goes by the number
of programs.

`aligned` says that Triton can tell that every row starts on 16 bytes. Otherwise it loads value by value, with a
register for each address, and only small tiles fit.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import triton
from triton import cdiv, next_power_of_2

from ...hardware.targets import Target
from ..configs import AttentionTiles, DecodeTiles, ExtendTiles, GemmTiles, MergeTiles, RowTiles

T = TypeVar("T")
A = TypeVar("A", bound=AttentionTiles)

# Each split writes and reads its part of the result again, in float32.
_MAX_SPLITS = 4


def norm_tiles(hardware: Target, width: int) -> RowTiles:
    columns = next_power_of_2(width)
    rows = max(1, 2048 // columns)
    lanes = min(1024, rows * columns // 16)
    return RowTiles(rows, max(1, lanes // hardware.wave_size))


def native_fp8(hardware: Target) -> str | None:
    """The FP8 format that Triton converts itself. AMD targets all use our bit shifts, which can be tested anywhere."""
    return None if hardware.is_amd else hardware.fp8_format


def _by_head(head: int, *choices: T) -> T:
    """One for heads of up to 64, one for 128, one for 256, and one for any wider."""
    return choices[sum(head > size for size in (64, 128, 256))]


def _is_old_triton() -> bool:
    return triton.__version__.startswith("3.6.")


def _governing(head: int, value_head: int) -> int:
    """The size by which tiles are chosen. Keys of 192 beside values of 128 take little more room than keys of 128."""
    return value_head if (head, value_head) == (192, 128) else max(head, value_head)


def _generation(hardware: Target) -> str:
    """RDNA3 keeps two copies of each matrix operand in its 256 registers, so it needs smaller tiles than RDNA4."""
    if hardware.family.startswith(("CDNA", "RDNA3")):
        return "CDNA" if hardware.matrix_unit == "mfma" else "RDNA3"
    return "RDNA4" if hardware.family == "RDNA4" else "portable"


def _nvidia_16_bit_gemm(hardware: Target, m: int, n: int) -> GemmTiles:
    if m == 1:
        return GemmTiles(rows=1, columns=1, depth=4096, warps=4, stages=1)
    rows = 16 if m <= 16 else 32
    if n <= 1024:
        # Too few columns to fill the card, so waves share K, and for the narrowest weights programs do too.
        return GemmTiles(rows=rows, columns=16, depth=128, slices=4, splits=8 if n <= 128 else 1, warps=4, stages=4)
    # Six stages leave room for one program on a CU, and a few programs more than CUs would then run alone at the end.
    stages = 4 if 1 < n / (64 * hardware.compute_units) < 1.25 else 6
    return GemmTiles(rows=rows, columns=64, depth=128, warps=4, stages=stages)


def _nvidia_gemm(hardware: Target, m: int, n: int, weight_bytes: int) -> GemmTiles:
    if weight_bytes > 1:
        return _nvidia_16_bit_gemm(hardware, m, n)
    if m > 16:
        rows, stages = (32, 6) if m <= 32 else (64, 4)
        return GemmTiles(rows=rows, columns=64, depth=128, warps=4, stages=stages)
    if m <= 8:
        return GemmTiles(rows=8, columns=32, depth=128, slices=4, warps=4, stages=4)
    # A program that has its CU to itself can spend the shared memory on more loads in flight.
    stages = 5 if n <= 32 * hardware.compute_units else 3
    return GemmTiles(rows=16, columns=32, depth=128, slices=4, warps=4, stages=stages)


def _amd_gemm(hardware: Target, m: int, k: int, weight_bytes: int, aligned: bool) -> GemmTiles:
    is_cdna = _generation(hardware) == "CDNA"
    if m == 1:
        # CDNA has so many SIMDs that a 4096-column weight would leave some without a wave.
        warps = 2 if is_cdna else 1
        lanes = warps * hardware.wave_size
        columns, depth = (4, 16 * lanes) if aligned else (2, 4 * lanes)
        return GemmTiles(rows=1, columns=columns, depth=depth, warps=warps, stages=1)
    if hardware.matrix_unit is None or not aligned:
        return GemmTiles(rows=16, columns=64 // min(weight_bytes, 2), depth=32, warps=4, stages=1)
    if m > 16:
        return GemmTiles(rows=32, columns=64, depth=64, warps=4, stages=2)
    if is_cdna and weight_bytes == 1:
        # Widening leaves little time for LDS: x crosses it once for 32 columns, and no second stage is kept there.
        return GemmTiles(rows=16, columns=32, depth=128, slices=4, warps=4, stages=1)
    # Narrow programs, so that even a 4096-column weight gives every CU some. A masked load takes twice the registers.
    return GemmTiles(rows=16, columns=16, depth=64 if k % 256 else 128, slices=2, warps=2, stages=2)


def _split_to_fill(tiles: GemmTiles, hardware: Target, m: int, n: int) -> GemmTiles:
    """Two programs for each CU, so that one can compute while the other waits for memory."""
    programs = max(1, cdiv(n, tiles.columns) * cdiv(m, tiles.rows))
    splits = min(_MAX_SPLITS, next_power_of_2(cdiv(2 * hardware.compute_units, programs)))
    return tiles if tiles.rows == 1 else replace(tiles, splits=splits)


def gemm_tiles(hardware: Target, m: int, n: int, k: int, weight_bytes: int, aligned: bool = True) -> GemmTiles:
    """With a matrix unit `depth` is at most 128, so that one scale of an FP8 weight covers it."""
    if not hardware.is_gpu:
        return GemmTiles(rows=16, columns=128, depth=128, slices=2, warps=1, stages=1)
    if hardware.family == "NVIDIA":
        return replace(_nvidia_gemm(hardware, m, n, weight_bytes), native_fp8=native_fp8(hardware), mask_rows=True)
    tiles = _split_to_fill(_amd_gemm(hardware, m, k, weight_bytes, aligned), hardware, m, n)
    return replace(tiles, is_estimated=True, fp8_words=weight_bytes == 1, fp8_fused=hardware.is_rdna)


class _Decode(NamedTuple):
    keys: int
    warps: int
    depth: int = 256
    columns: int = 512
    part: int = 512


class _Extend(NamedTuple):
    rows: int
    keys: int
    warps: int
    depth: int = 256
    columns: int = 512
    part: int = 512


# By head size. With whole heads, each of a program's waves forms all of QK, so one wave is best where it fits.
# Over 128, each wave scores its own 16 keys, and V crosses LDS a part at a time.
_RDNA_WIDE, _CDNA_WIDE = _Decode(64, 4, depth=32, part=64), _Decode(64, 4, depth=64, part=128)
_AMD_DECODE = {
    "CDNA": (_Decode(32, 1), _Decode(32, 1), _CDNA_WIDE, _CDNA_WIDE),
    "RDNA4": (_Decode(64, 4), _Decode(32, 2), _RDNA_WIDE, _RDNA_WIDE),
    "RDNA3": (_Decode(64, 2, depth=32), _Decode(64, 4, depth=64), _RDNA_WIDE, _RDNA_WIDE),
    "portable": (
        _Decode(32, 4, depth=32), _Decode(32, 4, depth=32), _Decode(16, 4, depth=64), _Decode(32, 8, depth=64, part=64)
    ),
}  # fmt: skip
_AMD_FP8_DECODE = _AMD_DECODE | {
    "RDNA4": (_Decode(32, 1), _Decode(32, 1), _RDNA_WIDE, _RDNA_WIDE),
    "RDNA3": (_Decode(64, 2, depth=32), _Decode(64, 2, depth=32), _RDNA_WIDE, _RDNA_WIDE),
    # A smaller part gives a lane under 128 bits to load.
    "portable": (*_AMD_DECODE["portable"][:-1], _Decode(16, 8, depth=64, part=256)),
}
_RDNA3_WIDE = _Extend(64, 64, 16, depth=64, part=64)
_AMD_EXTEND = {
    "CDNA": (_Extend(128, 32, 4), _Extend(128, 32, 4), _Extend(64, 16, 4), _Extend(64, 32, 4, depth=64, part=128)),
    "RDNA4": (
        _Extend(64, 32, 4),
        _Extend(128, 32, 8),
        _Extend(32, 64, 8, depth=32, part=64),
        _RDNA3_WIDE._replace(depth=32),
    ),
    "RDNA3": (_Extend(64, 32, 4), _Extend(128, 32, 8, depth=64), _RDNA3_WIDE, _RDNA3_WIDE),
    "portable": (*(_Extend(16, 16, 4, depth=64),) * 3, _Extend(16, 16, 8, depth=128, columns=256, part=128)),
}


def _loads_words(head: int, cache_bytes: int) -> bool:
    """FP8 heads of 80 or 96 need a mask, for which there are no registers beside the words."""
    return cache_bytes == 1 and head % 64 == 0


def _for_amd(tiles: A, hardware: Target, fp8_words: bool) -> A:
    # Left to itself Triton takes 32 x 32 instructions, of which several waves then form the same one.
    matrix_side = 16 if _generation(hardware) == "CDNA" else 0
    return replace(
        tiles, is_estimated=True, matrix_side=matrix_side, fp8_words=fp8_words,
        fp8_fused=hardware.is_rdna, low_words=True, round_by_adding=hardware.family != "CDNA4",
    )  # fmt: skip


def _interpreted(head: int, value_head: int) -> dict[str, Any]:
    return {"warps": 1, "stages": 1, "depth": 128, "columns": 128, "part": 64, "cuts_tail": head != value_head}


def _nvidia_decode(batch: int, head_bytes: int) -> tuple[int, int, int, int]:
    """(keys, programs per CU, warps, stages). Few requests do best with few programs, which leave less to merge."""
    if head_bytes <= 128:
        return 64, 4, 2, 5
    if head_bytes == 512 and batch > 8:
        return 64, 1, 4, 5
    return (64, 4, 2, 3) if batch > 32 and head_bytes <= 256 else (32, 2, 4, 5)


def _nvidia_wide_decode(tiles: DecodeTiles, hardware: Target, batch: int, group: int) -> DecodeTiles:
    """With two blocks of heads, a large batch would be read twice."""
    heads = 32 if group > 16 and batch > 8 else 16
    return replace(
        tiles, keys=32, warps=4, stages=2, programs=2 * hardware.compute_units, depth=512, columns=512, cuts_tail=True,
        heads=heads,
    )  # fmt: skip


def decode_tiles(
    hardware: Target, batch: int, head: int, cache_bytes: int, aligned: bool = True, value_head: int = 0, group: int = 1
) -> DecodeTiles:
    value_head = value_head or head
    if not hardware.is_gpu:
        return DecodeTiles(
            keys=64, programs=8, search_width=256, merge=MergeTiles(4, 128), **_interpreted(head, value_head)
        )
    search_width = hardware.wave_size if batch <= 32 else 256
    # The fewer the requests, the more pieces each is cut into.
    merge = MergeTiles(128, 16) if batch <= 4 else MergeTiles(32, 64) if batch <= 32 else MergeTiles(8, 128)
    if hardware.family == "NVIDIA":
        keys, resident, warps, stages = _nvidia_decode(batch, head * cache_bytes)
        tiles = DecodeTiles(
            keys=keys, programs=resident * hardware.compute_units, warps=warps, stages=stages,
            search_width=search_width, merge=merge, native_fp8=native_fp8(hardware), cuts_tail=head != value_head,
        )  # fmt: skip
        return tiles if max(head, value_head) <= 256 else _nvidia_wide_decode(tiles, hardware, batch, group)
    table = _AMD_FP8_DECODE if _loads_words(head, cache_bytes) else _AMD_DECODE
    size = max(head, value_head)
    sizes = _by_head(size, *table[_generation(hardware)]) if aligned else _Decode(16, 8, depth=16, columns=256)
    if _generation(hardware) == "RDNA3" and cache_bytes == 1 and head < 128:
        # Widening and a mask leave registers for no more.
        sizes = sizes._replace(depth=min(sizes.depth, 32))
    if _generation(hardware) == "portable" and 128 < size < 256:
        # Four waves have no registers left for the mask.
        sizes = sizes._replace(warps=8)
    if _generation(hardware) == "RDNA3" and size > 256 and _is_old_triton():
        sizes = sizes._replace(columns=256)
    if sizes == _RDNA_WIDE:
        # With a wider search RDNA4 spills.
        search_width = hardware.wave_size
    # As many programs as a CU's LDS holds tiles for, up to eight waves' worth. A head that is read in parts has little
    # in flight at a time, so it gets twelve.
    waves = 12 if sizes in (_RDNA_WIDE, _CDNA_WIDE) else 8
    resident = min(
        hardware.lds_bytes // (sizes.keys * min(next_power_of_2(size), sizes.part) * 2), waves // sizes.warps
    )
    programs = resident * hardware.compute_units
    tiles = DecodeTiles(**sizes._asdict(), programs=programs, stages=1, search_width=search_width, merge=merge)
    return _for_amd(tiles, hardware, _loads_words(head, cache_bytes))


def _within_registers(sizes: _Extend, generation: str, head: int, cache_bytes: int) -> _Extend:
    """The table's tiles fill the registers. An odd head's mask, widening FP8 and Triton 3.6 each need a few more."""
    is_old_triton = _is_old_triton()
    match generation, sizes.rows:
        case "RDNA3", _ if head > 128 and is_old_triton:
            return _Extend(32, 64, 8, depth=32, columns=256, part=128)
        case "RDNA4", _ if head > 256 and is_old_triton:
            return sizes._replace(depth=64, part=128)
        case "RDNA3", 128 if head < 128:
            return sizes._replace(rows=64)
        case "RDNA3", 128 if cache_bytes == 1 or is_old_triton:
            return sizes._replace(keys=64, warps=16)
        case "RDNA4", 128 if head < 128 and cache_bytes == 1:
            return sizes._replace(depth=64)
        case "CDNA", 64 if head > 256 and is_old_triton:
            return sizes._replace(warps=8, part=256)
        case "CDNA", 128 if head > 64 and is_old_triton:
            return sizes._replace(warps=8)
        case "portable", _ if 64 < head < 128:
            return sizes._replace(warps=8)
    return sizes


def _nvidia_extend(head: int, size: int) -> tuple[int, int, int, int]:
    """(rows, keys, warps, stages)"""
    if size < head:
        return 128, 64, 8, 3
    return _by_head(size, (128, 64, 4, 3), (128, 32, 4, 5), (64, 32, 4, 3), (128, 32, 8, 1))


def extend_tiles(
    hardware: Target, head: int, cache_bytes: int = 2, aligned: bool = True, value_head: int = 0
) -> ExtendTiles:
    value_head = value_head or head
    if not hardware.is_gpu:
        return ExtendTiles(rows=128, keys=64, **_interpreted(head, value_head))
    size, cuts_tail = _governing(head, value_head), head != value_head or head > 256
    if hardware.family == "NVIDIA":
        rows, keys, warps, stages = _nvidia_extend(head, size)
        return ExtendTiles(
            rows=rows, keys=keys, warps=warps, stages=stages, depth=512, cuts_tail=cuts_tail,
            native_fp8=native_fp8(hardware),
        )  # fmt: skip
    sizes = (
        _by_head(size, *_AMD_EXTEND[_generation(hardware)]) if aligned else _Extend(16, 16, 8, depth=16, columns=256)
    )
    sizes = _within_registers(sizes, _generation(hardware), size, cache_bytes)
    tiles = ExtendTiles(**sizes._asdict(), stages=1, scalar_mask=True, cuts_tail=cuts_tail)
    return _for_amd(tiles, hardware, _loads_words(head, cache_bytes))

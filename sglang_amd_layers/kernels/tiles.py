"""Launch configs, from the hardware and the call's static shape. Nothing here may depend on live lengths.

NVIDIA's were timed on an H100. AMD's are untimed: they are those that compile without spills. The CPU's are for
Triton's interpreter, whose time goes by the number of programs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from triton import next_power_of_2

from ..targets import Target

T = TypeVar("T")


@dataclass(frozen=True)
class RowTiles:
    rows: int
    warps: int

    def variations(self) -> dict[str, "RowTiles"]:
        """The launch configs that `tune` tries beside this one. Plans store the names."""
        return {"fewer waves": replace(self, warps=max(1, self.warps // 2))}


@dataclass(frozen=True)
class GemmTiles:
    rows: int
    columns: int
    depth: int
    slices: int
    warps: int
    stages: int
    native_fp8: str | None = None
    mask_rows: bool = False
    """Otherwise the rows past M repeat the last one. A mask costs AMD a branch and a second set of registers."""

    def variations(self) -> dict[str, "GemmTiles"]:
        return {
            "one more stage": replace(self, stages=self.stages + 1),
            "more columns": replace(self, columns=2 * self.columns),
        }


class MergeTiles(NamedTuple):
    pieces: int
    columns: int
    requests: int = 128
    """A larger batch is taken in turns: even programs with nothing to do cost an H100 0.6 microseconds per thousand."""


@dataclass(frozen=True)
class DecodeTiles:
    keys: int
    programs: int
    warps: int
    stages: int
    search_width: int
    merge: MergeTiles
    native_fp8: str | None = None
    depth: int = 256

    def variations(self) -> dict[str, "DecodeTiles"]:
        return {
            "one more stage": replace(self, stages=self.stages + 1),
            "more programs": replace(self, programs=2 * self.programs),
            "fewer programs": replace(self, programs=self.programs // 2),
        }


@dataclass(frozen=True)
class ExtendTiles:
    rows: int
    keys: int
    warps: int
    stages: int
    native_fp8: str | None = None
    depth: int = 256

    def variations(self) -> dict[str, "ExtendTiles"]:
        return {
            "one more stage": replace(self, stages=self.stages + 1),
            "more keys": replace(self, keys=2 * self.keys),
            "more rows": replace(self, rows=2 * self.rows, warps=2 * self.warps),
        }


def norm_tiles(hardware: Target, width: int) -> RowTiles:
    columns = next_power_of_2(width)
    rows = max(1, 2048 // columns)
    lanes = min(1024, rows * columns // 16)
    return RowTiles(rows, max(1, lanes // hardware.wave_size))


def native_fp8(hardware: Target) -> str | None:
    """The FP8 format that Triton converts itself. AMD targets all use our bit shifts, which can be tested anywhere."""
    return None if hardware.is_amd else hardware.fp8_format


def _by_head(head: int, up_to_64: T, up_to_128: T, up_to_256: T) -> T:
    return up_to_64 if head <= 64 else up_to_128 if head <= 128 else up_to_256


def _generation(hardware: Target) -> str:
    """RDNA3 keeps two copies of each matrix operand in its 256 registers, so it needs smaller tiles than RDNA4."""
    if hardware.family.startswith(("CDNA", "RDNA3")):
        return "CDNA" if hardware.matrix_unit == "mfma" else "RDNA3"
    return "RDNA4" if hardware.family == "RDNA4" else "portable"


def _nvidia_gemm(hardware: Target, m: int, n: int, weight_bytes: int) -> GemmTiles:
    if weight_bytes > 1:
        return GemmTiles(rows=16, columns=64, depth=128, slices=1, warps=4, stages=6)
    if m > 16:
        rows, stages = (32, 6) if m <= 32 else (64, 4)
        return GemmTiles(rows=rows, columns=64, depth=128, slices=1, warps=4, stages=stages)
    if m <= 8:
        return GemmTiles(rows=8, columns=32, depth=128, slices=4, warps=4, stages=4)
    # A program that has its CU to itself can spend the shared memory on more loads in flight.
    stages = 5 if n <= 32 * hardware.compute_units else 3
    return GemmTiles(rows=16, columns=32, depth=128, slices=4, warps=4, stages=stages)


def gemm_tiles(hardware: Target, m: int, n: int, weight_bytes: int) -> GemmTiles:
    if not hardware.is_gpu:
        return GemmTiles(rows=16, columns=128, depth=128, slices=2, warps=1, stages=1)
    if hardware.family == "NVIDIA":
        return replace(_nvidia_gemm(hardware, m, n, weight_bytes), native_fp8=native_fp8(hardware), mask_rows=True)
    if hardware.matrix_unit is None:
        return GemmTiles(rows=16, columns=64 // min(weight_bytes, 2), depth=32, slices=1, warps=4, stages=1)
    if m > 16:
        return GemmTiles(rows=32, columns=64, depth=64, slices=1, warps=4, stages=2)
    # Narrow programs, so that even a 4096-column weight gives every CU some. CDNA's wider waves split K further.
    slices = hardware.wave_size // 16
    return GemmTiles(rows=16, columns=16, depth=128, slices=slices, warps=slices, stages=2)


# (keys, warps, depth) by head size: large tiles that compile without spilling on both Triton 3.6 and 3.8.
_AMD_DECODE = {
    "CDNA": ((32, 2, 256), (32, 2, 256), (32, 4, 256)),
    "RDNA4": ((64, 4, 256), (32, 4, 256), (32, 4, 64)),
    "RDNA3": ((64, 4, 256), (64, 4, 64), (32, 8, 64)),
    "portable": ((16, 4, 64), (16, 4, 64), (16, 4, 64)),
}
# (rows, keys, warps, depth), likewise.
_AMD_EXTEND = {
    "CDNA": ((128, 32, 4, 256), (64, 32, 4, 256), (64, 16, 4, 256)),
    "RDNA4": ((64, 32, 4, 256), (128, 32, 8, 256), (32, 32, 8, 64)),
    "RDNA3": ((64, 32, 4, 256), (64, 32, 8, 64), (32, 32, 8, 64)),
    "portable": ((16, 16, 4, 64), (16, 16, 4, 64), (16, 16, 4, 64)),
}


def _nvidia_decode(batch: int, head_bytes: int) -> tuple[int, int, int, int]:
    """(keys, programs per CU, warps, stages). Few requests do best with few programs, which leave less to merge."""
    if head_bytes <= 128:
        return 64, 4, 2, 5
    return (64, 4, 2, 3) if batch > 32 and head_bytes <= 256 else (32, 2, 4, 5)


def decode_tiles(hardware: Target, batch: int, head: int, cache_bytes: int) -> DecodeTiles:
    if not hardware.is_gpu:
        return DecodeTiles(
            keys=64, programs=8, warps=1, stages=1, search_width=256, merge=MergeTiles(4, 128), depth=128
        )
    search_width = hardware.wave_size if batch <= 32 else 256
    # The fewer the requests, the more pieces each is cut into.
    merge = MergeTiles(128, 16) if batch <= 4 else MergeTiles(32, 64) if batch <= 32 else MergeTiles(8, 128)
    if hardware.family == "NVIDIA":
        keys, resident, warps, stages = _nvidia_decode(batch, head * cache_bytes)
        programs = resident * hardware.compute_units
        return DecodeTiles(keys, programs, warps, stages, search_width, merge, native_fp8(hardware))
    keys, warps, depth = _by_head(head, *_AMD_DECODE[_generation(hardware)])
    # As many programs as a CU's LDS holds tiles for, up to eight waves' worth.
    resident = min(hardware.lds_bytes // (keys * next_power_of_2(head) * 2), 8 // warps)
    return DecodeTiles(keys, resident * hardware.compute_units, warps, 1, search_width, merge, depth=depth)


def extend_tiles(hardware: Target, head: int) -> ExtendTiles:
    if not hardware.is_gpu:
        return ExtendTiles(rows=128, keys=64, warps=1, stages=1, depth=128)
    if hardware.family == "NVIDIA":
        rows, keys, stages = _by_head(head, (128, 64, 3), (128, 32, 5), (64, 32, 3))
        return ExtendTiles(rows, keys, 4, stages, native_fp8(hardware))
    rows, keys, warps, depth = _by_head(head, *_AMD_EXTEND[_generation(hardware)])
    return ExtendTiles(rows, keys, warps, 1, depth=depth)

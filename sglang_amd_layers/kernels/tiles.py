"""Launch configs, from the hardware and the call's static shape. Nothing here may depend on live lengths.

The CPU's configs are for Triton's interpreter, whose time goes by the number of programs.
"""

from dataclasses import dataclass, replace

from triton import next_power_of_2

from ..targets import Target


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

    def variations(self) -> dict[str, "GemmTiles"]:
        return {
            "one more stage": replace(self, stages=self.stages + 1),
            "more columns": replace(self, columns=2 * self.columns),
        }


@dataclass(frozen=True)
class DecodeTiles:
    keys: int
    programs: int
    warps: int
    stages: int
    merge_columns: int
    merge_pieces: int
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


def gemm_tiles(hardware: Target, m: int, n: int, weight_bytes: int) -> GemmTiles:
    if not hardware.is_gpu:
        return GemmTiles(16, 128, 128, 2, 1, 1)
    if hardware.family == "NVIDIA":
        return GemmTiles(16, 32, 128, 4, 4, 3, hardware.fp8_format)
    return GemmTiles(16, 16, 128, 2, 2, 2, hardware.fp8_format)


def decode_tiles(hardware: Target, batch: int, head: int, cache_bytes: int) -> DecodeTiles:
    if not hardware.is_gpu:
        return DecodeTiles(64, 8, 1, 1, 512, 4)
    merge = (32, 64) if batch <= 4 else (128, 16) if batch <= 32 else (512, 4)
    if hardware.family == "NVIDIA":
        return DecodeTiles(64 if head <= 128 else 32, 4 * hardware.compute_units, 4, 3, *merge, hardware.fp8_format)
    return DecodeTiles(64 if head <= 128 else 32, 4 * hardware.compute_units, 4, 1, *merge, hardware.fp8_format)


def extend_tiles(hardware: Target, head: int) -> ExtendTiles:
    if not hardware.is_gpu:
        return ExtendTiles(128, 64, 1, 1)
    if hardware.family == "NVIDIA":
        return ExtendTiles(
            128 if head <= 128 else 64, 64 if head <= 128 else 32, 8 if head <= 128 else 4, 3, hardware.fp8_format
        )
    return ExtendTiles(64, 32, 4, 1, hardware.fp8_format)

"""What can be chosen about a launch, and the variations that `tune` tries. Plans store the variations' names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self


@dataclass(frozen=True)
class RowTiles:
    rows: int
    warps: int

    def variations(self) -> dict[str, "RowTiles"]:
        return {"fewer waves": replace(self, warps=max(1, self.warps // 2))}


@dataclass(frozen=True, kw_only=True)
class LoopTiles:
    """What the kernels that stream weights or keys have in common."""

    warps: int
    stages: int
    native_fp8: str | None = None
    """The FP8 format that is left to Triton to convert."""
    fp8_words: bool = False
    """Loads other FP8 four values at a time. Triton then widens it before it passes through LDS, and only once."""
    fp8_fused: bool = False
    """RDNA converts, scales and packs a value in one multiply-add. CDNA does better to scale two float16s at once."""
    is_estimated: bool = False
    """Chosen from instruction counts and never timed, so `tune` tries more."""
    matrix_side: int = 0
    """Of CDNA's matrix instruction: 16 or 32. Only AMD's compiler takes this and the next. 0 leaves it free."""
    waves_per_simd: int = 0
    """Holds the registers down so that this many waves fit."""

    def options(self) -> dict[str, int]:
        for_amd = {"matrix_instr_nonkdim": self.matrix_side, "waves_per_eu": self.waves_per_simd}
        chosen = {name: value for name, value in for_amd.items() if value}
        return {"num_warps": self.warps, "num_stages": self.stages} | chosen

    def variations(self) -> dict[str, Self]:
        found = {"one more stage": replace(self, stages=self.stages + 1)}
        if self.is_estimated and self.stages > 1:
            found["one stage fewer"] = replace(self, stages=self.stages - 1)
        if self.fp8_words:
            found["FP8 by bytes"] = replace(self, fp8_words=False)
        if self.matrix_side:
            # Not the default, because a window or an odd head size then spills.
            found["fewer registers"] = replace(self, waves_per_simd=2)
        return found


@dataclass(frozen=True, kw_only=True)
class GemmTiles(LoopTiles):
    rows: int
    """1 takes the kernel for one row, which has no use for slices or splits."""
    columns: int
    depth: int
    slices: int = 1
    """The parts of K that a program's waves take side by side."""
    splits: int = 1
    """The programs that share K. Their results are added by a second launch."""
    mask_rows: bool = False
    """Otherwise the rows past M repeat the last one. A mask costs AMD a branch and a second set of registers."""

    def variations(self) -> dict[str, Self]:
        found = super().variations() | {"more columns": replace(self, columns=2 * self.columns)}
        if self.is_estimated and self.rows == 1:
            found["more of K at once"] = replace(self, depth=2 * self.depth, warps=2 * self.warps)
        elif self.is_estimated:
            found["more of K at once"] = replace(self, slices=2 * self.slices, warps=2 * self.warps)
            found["more programs"] = replace(self, splits=2 * self.splits)
        if self.splits > 1:
            found["one launch"] = replace(self, splits=1)
        return found


@dataclass(frozen=True, kw_only=True)
class IntGemmTiles(LoopTiles):
    rows: int
    columns: int
    depth: int
    splits: int = 1
    scales_sums: bool = False
    """Applies a group's zero point and scale to its sums, not to each weight. AMD has no time for the latter."""

    @property
    def uses_matrix_unit(self) -> bool:
        return self.rows >= 16

    def variations(self) -> dict[str, Self]:
        found = {
            "fewer columns": replace(self, columns=self.columns // 2),
            "more waves": replace(self, warps=2 * self.warps, depth=2 * self.depth),
        }
        if self.uses_matrix_unit:
            found |= super().variations() | {"more programs": replace(self, splits=2 * self.splits)}
        if self.splits > 1:
            found["fewer programs"] = replace(self, splits=self.splits // 2)
        return found


@dataclass(frozen=True)
class ExpertTiles:
    """Both have the same `rows`. 1 takes the kernel that needs no sort."""

    gate_up: IntGemmTiles
    down: IntGemmTiles

    def variations(self) -> dict[str, "ExpertTiles"]:
        def both(change: Callable[[IntGemmTiles], IntGemmTiles]) -> ExpertTiles:
            return ExpertTiles(change(self.gate_up), change(self.down))

        found = {
            "fewer columns": both(lambda tiles: replace(tiles, columns=tiles.columns // 2)),
            "more columns": both(lambda tiles: replace(tiles, columns=2 * tiles.columns)),
            "more waves": both(lambda tiles: replace(tiles, warps=2 * tiles.warps, depth=2 * tiles.depth)),
        }
        if self.down.uses_matrix_unit:
            found["more rows"] = both(lambda tiles: replace(tiles, rows=2 * tiles.rows))
            found["one more stage"] = both(lambda tiles: replace(tiles, stages=tiles.stages + 1))
        return found


@dataclass(frozen=True, kw_only=True)
class AttentionTiles(LoopTiles):
    keys: int
    depth: int = 256
    """How much of a key is multiplied at once."""
    cuts_tail: bool = False
    """Takes a key of 192 as 128 + 64, and not as 256."""
    columns: int = 256
    """Of a value, in one program. Each further program forms the scores again."""
    part: int = 512
    """How many of those columns are multiplied at once."""
    low_words: bool = False
    """Loads only half of an int64 index, which makes a slot's address one multiply."""
    round_by_adding: bool = False
    """For a GPU with no instruction that rounds to bfloat16."""

    def variations(self) -> dict[str, Self]:
        found = super().variations()
        if self.is_estimated:
            found["more keys"] = replace(self, keys=2 * self.keys)
            found["more waves"] = replace(self, warps=2 * self.warps)
        if self.is_estimated and self.depth < AttentionTiles.depth and self.part == AttentionTiles.part:
            found["whole heads"] = replace(self, depth=AttentionTiles.depth)
        return found


class MergeTiles(NamedTuple):
    pieces: int
    columns: int
    requests: int = 128
    """A larger batch is taken in turns: even programs with nothing to do cost an H100 0.6 microseconds per thousand."""


@dataclass(frozen=True, kw_only=True)
class DecodeTiles(AttentionTiles):
    programs: int
    search_width: int
    merge: MergeTiles
    heads: int = 16
    """The query heads of one KV head that ride together in a program. 16 is the height of a matrix instruction."""

    def variations(self) -> dict[str, Self]:
        return super().variations() | {
            "more programs": replace(self, programs=2 * self.programs),
            "fewer programs": replace(self, programs=self.programs // 2),
        }


@dataclass(frozen=True, kw_only=True)
class ExtendTiles(AttentionTiles):
    rows: int
    scalar_mask: bool = False
    """Finds the prefix's end with one subtraction for a wave, not an addition for each key. An H100 loses 3% by it."""

    def variations(self) -> dict[str, Self]:
        found = super().variations() | {
            "more keys": replace(self, keys=2 * self.keys),
            "more rows": replace(self, rows=2 * self.rows, warps=2 * self.warps),
        }
        if self.is_estimated and self.rows > 16:
            found["fewer rows"] = replace(self, rows=self.rows // 2)
        if self.matrix_side:
            found["larger matrix instructions"] = replace(self, matrix_side=2 * self.matrix_side)
        return found

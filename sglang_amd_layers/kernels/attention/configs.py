"""What can be chosen about a launch of the attention kernels, and the changes that `tune` tries."""

from dataclasses import dataclass, replace
from typing import Self

from ..configs import LoopConfig


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(LoopConfig):
    block_kv: int
    block_dk: int = 256
    """How much of a key is multiplied at once."""
    cuts_tail: bool = False
    """Takes a key of 192 as 128 + 64, and not as 256."""
    program_dv: int = 256
    """How much of a value one program sums. Each further program forms the scores again."""
    block_dv: int = 512
    """How much of that is multiplied at once."""
    low_words: bool = False
    """Loads only half of an int64 index, which makes a slot's address one multiply."""
    round_by_adding: bool = False
    """For a GPU with no instruction that rounds to bfloat16."""

    def candidates(self) -> dict[str, Self]:
        found = super().candidates()
        if self.is_estimated:
            found["more keys"] = replace(self, block_kv=2 * self.block_kv)
            found["more waves"] = replace(self, warps=2 * self.warps)
        if self.is_estimated and self.block_dk < AttentionConfig.block_dk and self.block_dv == AttentionConfig.block_dv:
            found["whole heads"] = replace(self, block_dk=AttentionConfig.block_dk)
        return found


@dataclass(frozen=True)
class MergeConfig:
    block_splits: int
    block_dv: int
    requests: int = 128
    """A larger batch is taken in turns: even programs with nothing to do cost an H100 0.6 microseconds per thousand."""


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(AttentionConfig):
    programs: int
    search_width: int
    merge: MergeConfig
    block_m: int = 16
    """The query heads of one KV head that ride together in a program. 16 is the height of a matrix instruction."""

    def candidates(self) -> dict[str, Self]:
        return super().candidates() | {
            "more programs": replace(self, programs=2 * self.programs),
            "fewer programs": replace(self, programs=self.programs // 2),
        }


@dataclass(frozen=True, kw_only=True)
class ExtendConfig(AttentionConfig):
    block_m: int
    scalar_mask: bool = False
    """Finds the prefix's end with one subtraction for a wave, not an addition for each key. An H100 loses 3% by it."""

    def candidates(self) -> dict[str, Self]:
        found = super().candidates() | {
            "more keys": replace(self, block_kv=2 * self.block_kv),
            "more rows": replace(self, block_m=2 * self.block_m, warps=2 * self.warps),
        }
        if self.is_estimated and self.block_m > 16:
            found["fewer rows"] = replace(self, block_m=self.block_m // 2)
        if self.matrix_side:
            found["larger matrix instructions"] = replace(self, matrix_side=2 * self.matrix_side)
        return found


@dataclass(frozen=True, kw_only=True)
class SplitExtendConfig(ExtendConfig):
    """For few new tokens, whose prefixes are split over programs."""

    programs: int
    merge: MergeConfig
    least_keys: int = 512
    """With fewer in the whole batch, the second launch takes longer than the splits save."""

    def candidates(self) -> dict[str, Self]:
        found = super().candidates() | {
            "more programs": replace(self, programs=2 * self.programs),
            "fewer programs": replace(self, programs=self.programs // 2),
        }
        # The new tokens would not fill them.
        del found["more rows"]
        return found

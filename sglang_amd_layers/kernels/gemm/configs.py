"""What can be chosen about a launch of the GEMV or the GEMM, and the changes that `tune` tries."""

from dataclasses import dataclass, replace
from typing import Self

from ..configs import LoopConfig

# At four rows, plain multiply-adds cost AMD as much as the matrix unit's sixteen.
GEMV_ROWS = 2
# With packed dot products, RDNA's vector unit stays ahead of its matrix unit up to here.
PAIRS_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class GemmConfig(LoopConfig):
    block_m: int
    """Up to GEMV_ROWS takes the GEMV, which has no use for slices or split-K."""
    block_n: int
    block_k: int
    slices: int = 1
    """The parts of a block of K that a program's waves take side by side.

    With several, packed codes are multiplied bare and their sums scaled. AMD has no time to scale each weight.
    """
    split_k: int = 1
    """The programs that share K. Their results are added by a second launch."""
    mask_rows: bool = False
    """Otherwise the rows past M repeat the last one. A mask costs AMD a branch and a second set of registers.

    NVIDIA loads past its first cache, where repeats queue for one line: two rows took 1.5 times as long as sixteen.
    """
    in_pairs: bool = False
    """Takes the GEMV at any `block_m`, with RDNA's packed dot product."""
    is_packed: bool = False
    """Whether it is for packed codes, which gain from other changes than floats do."""

    @property
    def uses_matrix_unit(self) -> bool:
        return self.block_m > GEMV_ROWS and not self.in_pairs

    def with_more_waves(self) -> Self:
        slices = 2 * self.slices if self.slices > 1 else 1
        return replace(self, warps=2 * self.warps, block_k=2 * self.block_k, slices=slices)

    def _vector_candidates(self) -> dict[str, Self]:
        found = {"more waves": self.with_more_waves(), "fewer columns": replace(self, block_n=self.block_n // 2)}
        if self.warps > 1:
            found["fewer waves"] = replace(self, warps=self.warps // 2, block_k=self.block_k // 2)
        found["more columns"] = replace(self, block_n=2 * self.block_n)
        return {name: config for name, config in found.items() if config.block_n}

    def candidates(self) -> dict[str, Self]:
        """The likeliest to win come first."""
        if not self.uses_matrix_unit:
            return self._vector_candidates() | ({} if self.is_packed else super().candidates())
        found = {}
        if self.is_packed or self.is_estimated:
            found["more programs"] = replace(self, split_k=2 * self.split_k)
        if self.split_k > 1:
            found["fewer programs"] = replace(self, split_k=self.split_k // 2 if self.is_packed else 1)
        found |= super().candidates()
        found["more columns"] = replace(self, block_n=2 * self.block_n)
        if self.is_packed:
            found["fewer columns"] = replace(self, block_n=self.block_n // 2)
        if self.is_packed or self.is_estimated:
            found["more waves"] = self.with_more_waves()
        return found

"""What the launch configs of all kernels share. Each kernel's folder has the rules that choose its own.

A rule goes by the hardware and the call's static shape, and never by live lengths. NVIDIA's were timed on an H100.
AMD's are untimed: of those that spill on no Triton from 3.6 to 3.8, they are the ones that
`python -m benchmark.amd_cost` rates best. The CPU's are for Triton's interpreter, whose time goes by the number of
programs.

A rule's `aligned` says that Triton can tell that every row starts on 16 bytes. Otherwise it loads value by value, with
a register for each address, and only small blocks fit.
"""

from dataclasses import dataclass, replace
from typing import Self

from ..hardware.targets import Target


def native_fp8(hardware: Target) -> str | None:
    """The FP8 format that Triton converts itself. AMD targets all use our bit shifts, which can be tested anywhere."""
    return None if hardware.is_amd else hardware.fp8_format


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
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

    def candidates(self) -> dict[str, Self]:
        found = {"one more stage": replace(self, stages=self.stages + 1)}
        if self.is_estimated and self.stages > 1:
            found["one stage fewer"] = replace(self, stages=self.stages - 1)
        if self.fp8_words:
            found["FP8 by bytes"] = replace(self, fp8_words=False)
        if self.matrix_side:
            # Not the default, because a window or an odd head size then spills.
            found["fewer registers"] = replace(self, waves_per_simd=2)
        return found

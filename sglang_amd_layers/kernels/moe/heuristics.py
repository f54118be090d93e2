"""The experts' launch configs, and the rules that choose them. `kernels.configs` says how those were found."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...hardware.targets import Target
from ..configs import native_fp8
from ..gemm.configs import GemmConfig
from ..gemm.heuristics import amd_packed_matrix
from ..quantization.format import WeightFormat


@dataclass(frozen=True)
class ExpertsConfig:
    """Both have the same `block_m`. 1 takes the kernel that needs no sort."""

    gate_up: GemmConfig
    down: GemmConfig

    def candidates(self) -> dict[str, "ExpertsConfig"]:
        def both(change: Callable[[GemmConfig], GemmConfig]) -> ExpertsConfig:
            return ExpertsConfig(change(self.gate_up), change(self.down))

        found = {
            "fewer columns": both(lambda config: replace(config, block_n=config.block_n // 2)),
            "more columns": both(lambda config: replace(config, block_n=2 * config.block_n)),
            "more waves": both(GemmConfig.with_more_waves),
        }
        if self.down.uses_matrix_unit:
            found["more rows"] = both(lambda config: replace(config, block_m=2 * config.block_m))
            found["one more stage"] = both(lambda config: replace(config, stages=config.stages + 1))
        return found


def block_m_for(tokens: int, top_k: int, experts: int, bits: int) -> int:
    """By the tokens that an expert gets on average.

    With few, reading a shared expert twice costs less than a sort does, the more so the smaller its weights are.
    """
    load = tokens * top_k / experts
    return 1 if tokens == 1 or load <= 4 / bits else 16 if load <= 16 else 64


def _nvidia(block_m: int, k: int, format: WeightFormat, slots: int) -> GemmConfig:
    if block_m == 1:
        run = format.run
        # The second GEMM has few programs, so each needs many loads in flight: at best all of them.
        block_n, warps = (8, 8) if slots * k <= 256 * run else (4, 4)
        block_n, warps = (block_n, warps) if slots > 1 else (4, 4 if format.bits == 16 else 1)
        return GemmConfig(block_m=1, block_n=block_n, block_k=32 * warps * run, warps=warps, stages=1)
    if block_m == 16:
        return GemmConfig(block_m=16, block_n=64, block_k=256 if format.is_packed else 128, warps=4, stages=3)
    return GemmConfig(block_m=64, block_n=128, block_k=64 if format.bits == 16 else 128, warps=4, stages=3)


def _amd(hardware: Target, block_m: int, k: int, format: WeightFormat, slots: int) -> GemmConfig:
    if block_m == 1:
        # The second GEMM has few programs, each with the long row of all of a token's experts.
        warps = 2 if slots > 1 else 1
        block_k = warps * hardware.wave_size * format.run
        return GemmConfig(block_m=1, block_n=4, block_k=block_k, warps=warps, stages=1)
    if hardware.matrix_unit is None:
        # 32 4-bit codes are one load of 128 bits, so each lane needs a column.
        block_n = 128 if format.bits < 8 and block_m == 16 else 64
        return GemmConfig(block_m=min(block_m, 32), block_n=block_n, block_k=32, warps=4, stages=1)
    if format.is_packed:
        return amd_packed_matrix(hardware, block_m, k, format)
    if block_m == 16:
        return GemmConfig(block_m=16, block_n=64, block_k=64, warps=4, stages=1)
    return GemmConfig(block_m=64, block_n=128, block_k=32, warps=4, stages=1)


def expert_config(hardware: Target, block_m: int, k: int, format: WeightFormat, slots: int) -> GemmConfig:
    """Of one of the two GEMMs. `slots` counts the experts that the GEMV takes as one long row: 1 in the first."""
    if not hardware.is_gpu:
        slices = 2 if block_m == 16 and format.is_packed else 1
        return GemmConfig(block_m=min(block_m, 16), block_n=256, block_k=256, slices=slices, warps=1, stages=1)
    if hardware.family == "NVIDIA":
        return replace(_nvidia(block_m, k, format, slots), native_fp8=native_fp8(hardware), mask_rows=block_m > 1)
    config = _amd(hardware, block_m, k, format, slots)
    return replace(config, is_estimated=True, fp8_words=True, fp8_fused=hardware.is_rdna)

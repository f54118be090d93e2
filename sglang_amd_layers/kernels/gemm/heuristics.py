"""The rules that choose a GEMM's launch config. `kernels.configs` says how they were found."""

from dataclasses import replace
from math import log2

from triton import cdiv, next_power_of_2

from ...hardware.targets import Target
from ..configs import native_fp8
from ..quantization.format import WeightFormat
from .configs import GEMV_ROWS, GemmConfig

# Each split writes and reads its part of the result again, in float32.
_MOST_FLOAT_SPLITS, _MOST_PACKED_SPLITS = 4, 8
# On an H100 this picks the best or the second best GEMV for each of seven published shapes.
_WAVES_PER_CU = 12


def _nvidia_16_bits(hardware: Target, m: int, n: int) -> GemmConfig:
    if m == 1:
        return GemmConfig(block_m=1, block_n=1, block_k=4096, warps=4, stages=1)
    block_m = 16 if m <= 16 else 32
    if n <= 1024:
        # Too few columns to fill the card, so waves share K, and for the narrowest weights programs do too.
        split_k = 8 if n <= 128 else 1
        return GemmConfig(block_m=block_m, block_n=16, block_k=512, slices=4, split_k=split_k, warps=4, stages=4)
    # Six stages leave room for one program on a CU, and a few programs more than CUs would then run alone at the end.
    stages = 4 if 1 < n / (64 * hardware.compute_units) < 1.25 else 6
    return GemmConfig(block_m=block_m, block_n=64, block_k=128, warps=4, stages=stages)


def _nvidia_fp8(hardware: Target, m: int, n: int) -> GemmConfig:
    if m > 16:
        block_m, stages = (32, 6) if m <= 32 else (64, 4)
        return GemmConfig(block_m=block_m, block_n=64, block_k=128, warps=4, stages=stages)
    if m <= 8:
        return GemmConfig(block_m=8, block_n=32, block_k=512, slices=4, warps=4, stages=4)
    # A program that has its CU to itself can spend the shared memory on more loads in flight.
    stages = 5 if n <= 32 * hardware.compute_units else 3
    return GemmConfig(block_m=16, block_n=32, block_k=512, slices=4, warps=4, stages=stages)


def _waves_to_fill(hardware: Target, programs: int, k: int, run: int) -> int:
    """For a GEMV: the waves that share a program's K, so that each CU has about twelve."""
    waves = min(4, 2 ** round(log2(max(1.0, _WAVES_PER_CU * hardware.compute_units / programs))))
    turns = k / _wave_block(hardware, run)
    # With a single turn, adding up the waves is most of the work. On AMD a ragged last turn costs registers too.
    while waves > 1 and (turns < 2 * waves or (hardware.is_amd and turns % waves)):
        waves //= 2
    return waves


def _wave_block(hardware: Target, run: int) -> int:
    """How much of K a wave takes in one turn. With any other amount its inputs cross LDS, which halves its speed."""
    return hardware.wave_size * run


def _packed_gemv(hardware: Target, block_m: int, block_n: int, n: int, k: int, run: int) -> GemmConfig:
    warps = _waves_to_fill(hardware, max(1, cdiv(n, block_n)), k, run)
    block_k = warps * _wave_block(hardware, run)
    return GemmConfig(block_m=block_m, block_n=block_n, block_k=block_k, warps=warps, stages=1)


def _nvidia_packed(hardware: Target, m: int, n: int, k: int, format: WeightFormat) -> GemmConfig:
    if m <= GEMV_ROWS:
        config = _packed_gemv(hardware, m, 8 // m, n, k, format.run)
        # Block types wait for more loads in each turn, and a second wave is 2 to 12% faster.
        is_short_of_waves = format.block_type and config.warps == 1 and k % (4 * config.block_k) == 0
        return config.with_more_waves() if is_short_of_waves else config
    if m <= 32:
        return GemmConfig(block_m=max(16, next_power_of_2(m)), block_n=64, block_k=256, warps=4, stages=3)
    return GemmConfig(block_m=64, block_n=128, block_k=128, warps=4, stages=4)


def _amd_floats(hardware: Target, m: int, k: int, bits: int, aligned: bool) -> GemmConfig:
    is_cdna = hardware.matrix_unit == "mfma"
    if m == 1:
        # CDNA has so many SIMDs that a 4096-column weight would leave some without a wave.
        warps = 2 if is_cdna else 1
        lanes = warps * hardware.wave_size
        block_n, block_k = (4, 16 * lanes) if aligned else (2, 4 * lanes)
        return GemmConfig(block_m=1, block_n=block_n, block_k=block_k, warps=warps, stages=1)
    if hardware.matrix_unit is None or not aligned:
        return GemmConfig(block_m=16, block_n=64 if bits == 8 else 32, block_k=32, warps=4, stages=1)
    if m > 16:
        return GemmConfig(block_m=32, block_n=64, block_k=64, warps=4, stages=2)
    if is_cdna and bits == 8:
        # Widening leaves little time for LDS: x crosses it once for 32 columns, and no second stage is kept there.
        return GemmConfig(block_m=16, block_n=32, block_k=512, slices=4, warps=4, stages=1)
    # Narrow programs, so that even a 4096-column weight gives every CU some. A masked load takes twice the registers.
    return GemmConfig(block_m=16, block_n=16, block_k=128 if k % 256 else 256, slices=2, warps=2, stages=2)


def _amd_packed(hardware: Target, m: int, n: int, k: int, format: WeightFormat) -> GemmConfig:
    if m <= GEMV_ROWS or hardware.matrix_unit is None:
        # On RDNA2, two rows and four columns of 4-bit codes outgrow the registers.
        block_n = 2 if hardware.family == "RDNA2" and m > 1 and format.bits < 8 else 4
        config = _packed_gemv(hardware, min(m, GEMV_ROWS), block_n, n, k, format.run)
        # Everywhere, so do two rows and the masks of a ragged last tile.
        return _packed_gemv(hardware, 1, 4, n, k, format.run) if k % config.block_k else config
    return amd_packed_matrix(hardware, m, k, format)


def amd_packed_matrix(hardware: Target, m: int, k: int, format: WeightFormat) -> GemmConfig:
    if format.block_type:
        # Each wave takes the weights that share their scales.
        block_m, block_n = (16, 64) if m <= 16 else (32, 32 if hardware.is_rdna else 64)
        return GemmConfig(block_m=block_m, block_n=block_n, block_k=4 * format.span, slices=4, warps=4, stages=1)
    # 32 rows, 8-bit codes and a ragged tile all take registers. RDNA3, which holds each matrix operand twice, has the
    # fewest to spare.
    if hardware.family.startswith("RDNA3"):
        is_short = m > 16 or format.bits == 8
    else:
        is_short = hardware.family == "RDNA4" and m > 16 and (format.bits == 8 or k % 256 > 0)
    block_k = 128 if (format.group or k) == 32 or is_short else 256
    block_n = 32 if is_short and m > 16 and k % block_k else 64
    return GemmConfig(block_m=16 if m <= 16 else 32, block_n=block_n, block_k=block_k, slices=4, warps=4, stages=1)


def _split_to_fill(config: GemmConfig, programs: int, m: int, n: int, most: int) -> GemmConfig:
    if not config.uses_matrix_unit:
        return config
    wanted = cdiv(programs, max(1, cdiv(n, config.block_n) * cdiv(m, config.block_m)))
    return replace(config, split_k=next_power_of_2(min(wanted, most)))


def _packed_config(hardware: Target, m: int, n: int, k: int, format: WeightFormat) -> GemmConfig:
    if not hardware.is_gpu:
        return GemmConfig(block_m=m if m <= GEMV_ROWS else 64, block_n=256, block_k=256, slices=2, warps=1, stages=1)
    if hardware.family == "NVIDIA":
        config = replace(_nvidia_packed(hardware, m, n, k, format), mask_rows=True)
        # With more rows, adding up the splits costs more than idle units do.
        programs = hardware.compute_units * 7 // (5 if m <= 64 else 10)
        if m <= 16 and cdiv(n, config.block_n) < programs:
            # Once there is a second launch anyway, three programs for each CU are 6 to 16% faster than two.
            programs = 3 * hardware.compute_units
    else:
        config = replace(_amd_packed(hardware, m, n, k, format), is_estimated=True)
        programs = 2 * hardware.compute_units
    return _split_to_fill(config, programs, m, n, min(_MOST_PACKED_SPLITS, cdiv(k, 2 * config.block_k)))


def pairs_config(hardware: Target, m: int, n: int, k: int, format: WeightFormat) -> GemmConfig:
    """Each column of a program shares the work on x. Eight of them, for eight rows, would outgrow the registers."""
    block_m = next_power_of_2(m)
    if not hardware.is_gpu:
        return GemmConfig(block_m=block_m, block_n=256, block_k=512, warps=1, stages=1, in_pairs=True, is_packed=True)
    # So would they for four rows, where codes have a second plane.
    most_rows = 2 if format.bits in (3, 5, 6) else 4
    block_n = 8 if block_m <= most_rows else 4
    if hardware.family == "RDNA2" and format.block_type and format.block_type.sub_group == 16:
        # With two scales for each run, a tile of 32 sums spills up to 10 registers there.
        block_n = min(block_n, 16 // block_m)
    config = _packed_gemv(hardware, block_m, block_n, n, k, format.run)
    return replace(config, in_pairs=True, is_packed=True, is_estimated=True)


def gemm_config(hardware: Target, m: int, n: int, k: int, format: WeightFormat, aligned: bool = True) -> GemmConfig:
    if format.is_packed:
        return replace(_packed_config(hardware, m, n, k, format), is_packed=True)
    if not hardware.is_gpu:
        return GemmConfig(block_m=16, block_n=128, block_k=256, slices=2, warps=1, stages=1)
    if hardware.family == "NVIDIA":
        config = _nvidia_fp8(hardware, m, n) if format.bits == 8 else _nvidia_16_bits(hardware, m, n)
        return replace(config, native_fp8=native_fp8(hardware), mask_rows=True)
    # Two programs for each CU, so that one can compute while the other waits for memory.
    config, programs = _amd_floats(hardware, m, k, format.bits, aligned), 2 * hardware.compute_units
    config = _split_to_fill(config, programs, m, n, _MOST_FLOAT_SPLITS)
    return replace(config, is_estimated=True, fp8_words=format.bits == 8, fp8_fused=hardware.is_rdna)

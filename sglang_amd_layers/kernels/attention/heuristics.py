"""The rules that choose the attention kernels' launch configs. `kernels.configs` says how they were found."""

from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import triton
from triton import next_power_of_2

from ...hardware.targets import Target
from ..configs import native_fp8
from .configs import AttentionConfig, DecodeConfig, ExtendConfig, MergeConfig, SplitExtendConfig

T = TypeVar("T")
A = TypeVar("A", bound=AttentionConfig)
# So few new tokens leave CUs idle, unless their prefixes are split.
SHORT_TURN_TOKENS = 512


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


class _Decode(NamedTuple):
    block_kv: int
    warps: int
    block_dk: int = 256
    program_dv: int = 512
    block_dv: int = 512


class _Extend(NamedTuple):
    block_m: int
    block_kv: int
    warps: int
    block_dk: int = 256
    program_dv: int = 512
    block_dv: int = 512


# By head size. With whole heads, each of a program's waves forms all of QK, so one wave is best where it fits.
# Over 128, each wave scores its own 16 keys, and V crosses LDS a part at a time.
_RDNA_WIDE, _CDNA_WIDE = _Decode(64, 4, block_dk=32, block_dv=64), _Decode(64, 4, block_dk=64, block_dv=128)
_AMD_DECODE = {
    "CDNA": (_Decode(32, 1), _Decode(32, 1), _CDNA_WIDE, _CDNA_WIDE),
    "RDNA4": (_Decode(64, 4), _Decode(32, 2), _RDNA_WIDE, _RDNA_WIDE),
    "RDNA3": (_Decode(64, 2, block_dk=32), _Decode(64, 4, block_dk=64), _RDNA_WIDE, _RDNA_WIDE),
    "portable": (
        _Decode(32, 4, block_dk=32),
        _Decode(32, 4, block_dk=32),
        _Decode(16, 4, block_dk=64),
        _Decode(32, 8, block_dk=64, block_dv=64),
    ),
}
_AMD_FP8_DECODE = _AMD_DECODE | {
    "RDNA4": (_Decode(32, 1), _Decode(32, 1), _RDNA_WIDE, _RDNA_WIDE),
    "RDNA3": (_Decode(64, 2, block_dk=32), _Decode(64, 2, block_dk=32), _RDNA_WIDE, _RDNA_WIDE),
    # A smaller part gives a lane under 128 bits to load.
    "portable": (*_AMD_DECODE["portable"][:-1], _Decode(16, 8, block_dk=64, block_dv=256)),
}
_RDNA3_WIDE = _Extend(64, 64, 16, block_dk=64, block_dv=64)
_AMD_EXTEND = {
    "CDNA": (
        _Extend(128, 32, 4),
        _Extend(128, 32, 4),
        _Extend(64, 16, 4),
        _Extend(64, 32, 4, block_dk=64, block_dv=128),
    ),
    "RDNA4": (
        _Extend(64, 32, 4),
        _Extend(128, 32, 8),
        _Extend(32, 64, 8, block_dk=32, block_dv=64),
        _RDNA3_WIDE._replace(block_dk=32),
    ),
    "RDNA3": (_Extend(64, 32, 4), _Extend(128, 32, 8, block_dk=64), _RDNA3_WIDE, _RDNA3_WIDE),
    "portable": (
        *(_Extend(16, 16, 4, block_dk=64),) * 3,
        _Extend(16, 16, 8, block_dk=128, program_dv=256, block_dv=128),
    ),
}


def _loads_words(head: int, cache_bytes: int) -> bool:
    """FP8 heads of 80 or 96 need a mask, for which there are no registers beside the words."""
    return cache_bytes == 1 and head % 64 == 0


def _for_amd(config: A, hardware: Target, fp8_words: bool) -> A:
    # Left to itself Triton takes 32 x 32 instructions, of which several waves then form the same one.
    matrix_side = 16 if _generation(hardware) == "CDNA" else 0
    return replace(
        config, is_estimated=True, matrix_side=matrix_side, fp8_words=fp8_words,
        fp8_fused=hardware.is_rdna, low_words=True, round_by_adding=hardware.family != "CDNA4",
    )  # fmt: skip


def _interpreted(head: int, value_head: int) -> dict[str, Any]:
    return {
        "warps": 1,
        "stages": 1,
        "block_dk": 128,
        "program_dv": 128,
        "block_dv": 64,
        "cuts_tail": head != value_head,
    }


def _nvidia_decode(batch: int, head_bytes: int) -> tuple[int, int, int, int]:
    """(block_kv, programs per CU, warps, stages). Few requests do best with few programs, which leave less to merge."""
    if head_bytes <= 128:
        return 64, 4, 2, 5
    if head_bytes == 512 and batch > 8:
        return 64, 1, 4, 5
    return (64, 4, 2, 3) if batch > 32 and head_bytes <= 256 else (32, 2, 4, 5)


def _nvidia_wide_decode(config: DecodeConfig, hardware: Target, batch: int, group: int) -> DecodeConfig:
    """With two blocks of heads, a large batch would be read twice."""
    block_m = 32 if group > 16 and batch > 8 else 16
    return replace(
        config, block_kv=32, warps=4, stages=2, programs=2 * hardware.compute_units, block_dk=512,
        program_dv=512, cuts_tail=True, block_m=block_m,
    )  # fmt: skip


def decode_config(
    hardware: Target, batch: int, head: int, cache_bytes: int, aligned: bool = True, value_head: int = 0, group: int = 1
) -> DecodeConfig:
    value_head = value_head or head
    if not hardware.is_gpu:
        return DecodeConfig(
            block_kv=64, programs=8, search_width=256, merge=MergeConfig(4, 128), **_interpreted(head, value_head)
        )
    search_width = hardware.wave_size if batch <= 32 else 256
    # The fewer the requests, the more pieces each is cut into.
    merge = MergeConfig(128, 16) if batch <= 4 else MergeConfig(32, 64) if batch <= 32 else MergeConfig(8, 128)
    if hardware.family == "NVIDIA":
        block_kv, resident, warps, stages = _nvidia_decode(batch, head * cache_bytes)
        config = DecodeConfig(
            block_kv=block_kv, programs=resident * hardware.compute_units, warps=warps, stages=stages,
            search_width=search_width, merge=merge, native_fp8=native_fp8(hardware), cuts_tail=head != value_head,
        )  # fmt: skip
        return config if max(head, value_head) <= 256 else _nvidia_wide_decode(config, hardware, batch, group)
    table = _AMD_FP8_DECODE if _loads_words(head, cache_bytes) else _AMD_DECODE
    size = max(head, value_head)
    sizes = _by_head(size, *table[_generation(hardware)]) if aligned else _Decode(16, 8, block_dk=16, program_dv=256)
    if _generation(hardware) == "RDNA3" and cache_bytes == 1 and head < 128:
        # Widening and a mask leave registers for no more.
        sizes = sizes._replace(block_dk=min(sizes.block_dk, 32))
    if _generation(hardware) == "portable" and 128 < size < 256:
        # Four waves have no registers left for the mask.
        sizes = sizes._replace(warps=8)
    if _generation(hardware) == "RDNA3" and size > 256 and _is_old_triton():
        sizes = sizes._replace(program_dv=256)
    if sizes == _RDNA_WIDE:
        # With a wider search RDNA4 spills.
        search_width = hardware.wave_size
    # As many programs as a CU's LDS holds tiles for, up to eight waves' worth. A head that is read in parts has little
    # in flight at a time, so it gets twelve.
    waves = 12 if sizes in (_RDNA_WIDE, _CDNA_WIDE) else 8
    resident = min(
        hardware.lds_bytes // (sizes.block_kv * min(next_power_of_2(size), sizes.block_dv) * 2), waves // sizes.warps
    )
    programs = resident * hardware.compute_units
    config = DecodeConfig(**sizes._asdict(), programs=programs, stages=1, search_width=search_width, merge=merge)
    return _for_amd(config, hardware, _loads_words(head, cache_bytes))


def _within_registers(sizes: _Extend, generation: str, head: int, cache_bytes: int) -> _Extend:
    """The table's tiles fill the registers. An odd head's mask, widening FP8 and Triton 3.6 each need a few more."""
    is_old_triton = _is_old_triton()
    match generation, sizes.block_m:
        case "RDNA3", _ if head > 128 and is_old_triton:
            return _Extend(32, 64, 8, block_dk=32, program_dv=256, block_dv=128)
        case "RDNA4", _ if head > 256 and is_old_triton:
            return sizes._replace(block_dk=64, block_dv=128)
        case "RDNA3", 128 if head < 128:
            return sizes._replace(block_m=64)
        case "RDNA3", 128 if cache_bytes == 1 or is_old_triton:
            return sizes._replace(block_kv=64, warps=16)
        case "RDNA4", 128 if head < 128 and cache_bytes == 1:
            return sizes._replace(block_dk=64)
        case "CDNA", 64 if head > 256 and is_old_triton:
            return sizes._replace(warps=8, block_dv=256)
        case "CDNA", 128 if head > 64 and is_old_triton:
            return sizes._replace(warps=8)
        case "portable", _ if 64 < head < 128:
            return sizes._replace(warps=8)
    return sizes


def _nvidia_extend(head: int, size: int) -> tuple[int, int, int, int]:
    """(block_m, block_kv, warps, stages)"""
    if size < head:
        return 128, 64, 8, 3
    return _by_head(size, (128, 64, 4, 3), (128, 32, 4, 5), (64, 32, 4, 3), (128, 32, 8, 1))


def extend_config(
    hardware: Target, head: int, cache_bytes: int = 2, aligned: bool = True, value_head: int = 0
) -> ExtendConfig:
    value_head = value_head or head
    if not hardware.is_gpu:
        return ExtendConfig(block_m=128, block_kv=64, **_interpreted(head, value_head))
    size, cuts_tail = _governing(head, value_head), head != value_head or head > 256
    if hardware.family == "NVIDIA":
        block_m, block_kv, warps, stages = _nvidia_extend(head, size)
        return ExtendConfig(
            block_m=block_m, block_kv=block_kv, warps=warps, stages=stages, block_dk=512, cuts_tail=cuts_tail,
            native_fp8=native_fp8(hardware),
        )  # fmt: skip
    sizes = (
        _by_head(size, *_AMD_EXTEND[_generation(hardware)])
        if aligned
        else _Extend(16, 16, 8, block_dk=16, program_dv=256)
    )
    sizes = _within_registers(sizes, _generation(hardware), size, cache_bytes)
    config = ExtendConfig(**sizes._asdict(), stages=1, scalar_mask=True, cuts_tail=cuts_tail)
    return _for_amd(config, hardware, _loads_words(head, cache_bytes))


def _tiles_of(config: AttentionConfig) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(AttentionConfig)}


def split_extend_config(
    hardware: Target, rows: int, head: int, cache_bytes: int = 2, aligned: bool = True, value_head: int = 0
) -> SplitExtendConfig:
    """`rows` are a request's (token, query head) pairs for one KV head. 0 where requests differ in that."""
    extend = extend_config(hardware, head, cache_bytes, aligned, value_head)
    if hardware.is_amd and _generation(hardware) == "portable" and head <= 64:
        # With a window and sinks, four waves have no registers left for a split's bounds.
        extend = replace(extend, warps=8, block_kv=32)
    wide_fp8_on_rdna4 = hardware.family == "RDNA4" and head > 256 and cache_bytes == 1
    head_of_256_on_rdna3_5 = hardware.family == "RDNA3.5" and head == 256 and cache_bytes == 2
    if aligned and (wide_fp8_on_rdna4 or head_of_256_on_rdna3_5):
        # With values in parts of 64, these would spill beside a pool of 2 GiB.
        extend = replace(extend, block_dv=128)
    block_m = min(extend.block_m, max(16, next_power_of_2(rows))) if rows else extend.block_m
    split = partial(SplitExtendConfig, block_m=block_m, scalar_mask=extend.scalar_mask)
    if not hardware.is_gpu:
        return split(**_tiles_of(extend), programs=16, merge=MergeConfig(4, 128))
    decode = decode_config(hardware, 1, head, cache_bytes, aligned, value_head)
    if hardware.family == "NVIDIA" and rows and _governing(head, value_head or head) == 256:
        # Its five stages leave a CU room for one program. A second round of them would take a fifth longer.
        return split(**_tiles_of(decode), programs=hardware.compute_units, merge=MergeConfig(32, 64))
    if not rows or block_m > 32 or (hardware.is_amd and block_m == extend.block_m):
        programs = hardware.compute_units * (2 if extend.warps <= 4 else 1)
        # AMD's waves are laid out for the table's rows.
        block_m = extend.block_m if hardware.is_amd else block_m
        return split(**_tiles_of(extend), block_m=block_m, programs=programs, merge=MergeConfig(8, 128))
    # So few rows wait for memory, as in decode.
    if hardware.is_amd and block_m > decode.block_m:
        decode = replace(decode, warps=2 * decode.warps, programs=decode.programs // 2)
    return split(**_tiles_of(decode), programs=decode.programs, merge=MergeConfig(32, 64))

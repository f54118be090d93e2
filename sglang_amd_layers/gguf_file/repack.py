"""Turns the blocks of a GGUF tensor into a `Weight`. Bits only move, so every value stays as the file has it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.quantization import block_layout
from ..kernels.quantization.block_layout import BLOCKS, RUN, Fields
from ..kernels.quantization.format import CODES, MXFP4, WeightFormat
from ..kernels.quantization.weight import Weight
from .types import FLOATS, TYPES


def _bits(octets: Tensor, width: int, span: int) -> Tensor:
    """Each `span` bytes give their lowest `width` bits, then their next, and so on."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=octets.device)[:, None]
    return (octets.unflatten(1, (-1, 1, span)) >> shifts).bitwise_and_(2**width - 1).flatten(1)


def _float(octets: Tensor) -> Tensor:
    return octets.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _six_bit_pairs(octets: Tensor) -> tuple[Tensor, Tensor]:
    """The eight sub-scales and eight sub-minimums of Q4_K and Q5_K."""
    scales, minimums, rest = octets.split(4, 1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1),
    )


@cache
def _iq3_grid(device: torch.device) -> Tensor:
    """[512, 4]: odd numbers up to 15."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    return torch.tensor(IQ3_S.grid, device=device).view(-1, 4).to(torch.uint8)


def _iq3_s(d: Tensor, low: Tensor, high: Tensor, signs: Tensor, scales: Tensor) -> Fields:
    sizes = _iq3_grid(d.device)[low.int() | _bits(high, 1, 1).int() << 8].flatten(1)
    codes = torch.where(_bits(signs, 1, 1).bool(), 15 - sizes, 15 + sizes) >> 1
    return Fields(codes, _float(d), sub_scale=4 * _bits(scales, 4, 1) + 2)


def _q3_k(high: Tensor, low: Tensor, scales: Tensor, scale_tops: Tensor, d: Tensor) -> Fields:
    sub_scale = _bits(scales, 4, 8) | _bits(scale_tops, 2, 4) << 4
    return Fields(_bits(low, 2, 32) | _bits(high, 1, 32) << 2, _float(d), sub_scale=sub_scale)


def _q5_k(d: Tensor, m: Tensor, subs: Tensor, high: Tensor, low: Tensor) -> Fields:
    return Fields(_bits(low, 4, 32) | _bits(high, 1, 32) << 4, _float(d), _float(m), *_six_bit_pairs(subs))


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, d: Tensor) -> Fields:
    return Fields(_bits(low, 4, 64) | _bits(high, 2, 32) << 4, _float(d), sub_scale=scales ^ 128)


def _iq4_xs(d: Tensor, scale_tops: Tensor, scales: Tensor, codes: Tensor) -> Fields:
    return Fields(_bits(codes, 4, 16), _float(d), sub_scale=_bits(scales, 4, 1) | _bits(scale_tops, 2, 1) << 4)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _bits(low, 4, 16) | _bits(high, 1, 1) << 4


# type -> the bytes of each part of a block, and what takes those parts apart
_READERS: dict[str, tuple[list[int], Callable[..., Fields]]] = {
    "Q4_0": ([2, 16], lambda d, codes: Fields(_bits(codes, 4, 16), _float(d))),
    "Q4_1": ([2, 2, 16], lambda d, m, codes: Fields(_bits(codes, 4, 16), _float(d), -_float(m))),
    "Q5_0": ([2, 4, 16], lambda d, high, low: Fields(_five_bits(high, low), _float(d))),
    "Q5_1": ([2, 2, 4, 16], lambda d, m, high, low: Fields(_five_bits(high, low), _float(d), -_float(m))),
    "Q8_0": ([2, 32], lambda d, codes: Fields(codes ^ 128, _float(d))),
    "Q2_K": ([16, 64, 2, 2], lambda s, codes, d, m: Fields(_bits(codes, 2, 32), _float(d), _float(m), s & 15, s >> 4)),
    "Q3_K": ([32, 64, 8, 4, 2], _q3_k),
    "Q4_K": ([2, 2, 12, 128], lambda d, m, s, low: Fields(_bits(low, 4, 32), _float(d), _float(m), *_six_bit_pairs(s))),
    "Q5_K": ([2, 2, 12, 32, 128], _q5_k),
    "Q6_K": ([128, 64, 16, 2], _q6_k),
    "IQ4_NL": ([2, 16], lambda d, codes: Fields(_bits(codes, 4, 16), _float(d))),
    "IQ4_XS": ([2, 2, 4, 128], _iq4_xs),
    "IQ3_S": ([2, 64, 8, 32, 4], _iq3_s),
    "MXFP4": ([1, 16], lambda exponent, codes: Fields(_bits(codes, 4, 16), exponent)),
}
_NAN_EXPONENT = 255
_OTHER_FORMATS = {
    "Q4_0": WeightFormat("int", 4, RUN, scale="float16"),
    "Q8_0": WeightFormat("int", 8, RUN, scale="float16"),
    "MXFP4": MXFP4,
}


class NotFinite(ValueError):
    """A block's scale is."""


def _keeps_groups(columns: Any, group: int) -> bool:
    if len(columns) % group:
        return False
    firsts = columns[::group, None]
    return not (firsts % group).any() and np.array_equal(columns.reshape(-1, group), firsts + np.arange(group))


def format_of(type: str, columns: Any = None) -> WeightFormat | None:
    """For an array of a tensor's `columns`. Where they cut its blocks, smaller groups repeat the scales.

    None for floats, and for columns that cut even the smallest group.
    """
    if type in FLOATS:
        return None
    code, group = type.lower(), TYPES[type].weights
    least = CODES[code].least_group if code in BLOCKS else RUN
    while columns is not None and group >= least and not _keeps_groups(columns, group):
        group //= 2
    if group < least:
        return None
    return _OTHER_FORMATS.get(type) or WeightFormat(code, BLOCKS[code].bits, group, scale="float16")


def _at_columns(fields: Fields, columns: Tensor, group: int) -> Fields:
    def taken(name: str, field: Tensor) -> Tensor:
        span = fields.codes.shape[1] // field.shape[1]
        return field[:, columns[:: group if name in ("scale", "minimum") else span] // span]

    return fields._replace(**{name: taken(name, one) for name, one in fields._asdict().items() if one is not None})


def repacked(type: str, rows: Tensor, columns: Any = None, format: WeightFormat | None = None) -> Weight:
    """`rows` is uint8 [N, bytes]. With `columns`, `format` is what `format_of` gave for them."""
    format, (sizes, read) = format or format_of(type), _READERS[type]
    assert format
    of_blocks = read(*rows.reshape(-1, sum(sizes)).split(sizes, 1))
    floats = of_blocks.scale if of_blocks.minimum is None else torch.cat([of_blocks.scale, of_blocks.minimum])
    if not (floats < _NAN_EXPONENT if type == "MXFP4" else floats.isfinite()).all():
        raise NotFinite
    fields = Fields._make(None if field is None else field.reshape(len(rows), -1) for field in of_blocks)
    if columns is not None:
        fields = _at_columns(fields, torch.as_tensor(columns, device=rows.device), format.group)
    if format.block_type:
        return Weight(format, *block_layout.pack(format.block_type, fields))
    return Weight(format, format.decoder.pack(fields.codes, format.bits), fields.scale.T)


def as_floats(type: str, rows: Tensor) -> Tensor:
    """[N, K], in float32 unless the file has them in 16 bits."""
    if type in FLOATS:
        return rows.view(getattr(torch, FLOATS[type]))
    return repacked(type, rows).dequantize(torch.float32)

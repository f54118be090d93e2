"""How the block types of GGUF lie in memory: as large as in the file, but with like fields side by side.

A row of codes has two planes. The first has each code's low 4 bits as `packing` lays them out, or its low 2 bits. The
second has its other 1 or 2 bits. In a narrower plane, two or four runs share four words, side by side in each nibble.

The table of scales is int16 [entries, N], so that neighbouring rows are loaded together. It has four planes. Two have
the small integers that scale, and shift, the parts of each run: 16 or 8 bits of them, then the other 4. Two have each
group's float16 scale and minimum.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from . import packing

RUN = 32
# What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Block(NamedTuple):
    """A weight is scale * (sub-scale - sub_zero) * (code - zero) - minimum * sub-minimum."""

    bits: int
    zero: float = 0
    has_minimum: bool = False
    sub_group: int = 0
    """The weights that share a sub-scale. Without any, sub-scale and sub-minimum count as 1."""
    sub_bits: int = 0
    sub_zero: int = 0
    has_levels: bool = False
    """Whether a code stands for one of `LEVELS`."""

    @property
    def code_planes(self) -> tuple[int, int]:
        """Bits for each weight."""
        low = 4 if self.bits >= 4 else 2
        return low, self.bits - low

    @property
    def sub_planes(self) -> tuple[int, int]:
        """Bits for each run. No field of a plane crosses an entry."""
        if not self.sub_group:
            return 0, 0
        bits = RUN // self.sub_group * (1 + self.has_minimum) * self.sub_bits
        return (8, 4) if bits == 12 else (8 * cdiv(bits, 8), 0)


# Q4_0, Q8_0 and MXFP4 are not here, since they are plain integers or MXFP4 in groups of 32.
BLOCKS = {
    "q4_1": Block(4, has_minimum=True),
    "q5_0": Block(5, zero=16),
    "q5_1": Block(5, has_minimum=True),
    "q2_k": Block(2, has_minimum=True, sub_group=16, sub_bits=4),
    "q3_k": Block(3, zero=4, sub_group=16, sub_bits=6, sub_zero=32),
    "q4_k": Block(4, has_minimum=True, sub_group=32, sub_bits=6),
    "q5_k": Block(5, has_minimum=True, sub_group=32, sub_bits=6),
    "q6_k": Block(6, zero=32, sub_group=16, sub_bits=8, sub_zero=128),
    "iq4_nl": Block(4, has_levels=True),
    "iq4_xs": Block(4, has_levels=True, sub_group=32, sub_bits=6, sub_zero=32),
    # Its values are the odd numbers from -15 to 15, here halved, with sub-scales twice the file's.
    "iq3_s": Block(4, zero=7.5, sub_group=32, sub_bits=6),
}


class Fields(NamedTuple):
    """Rows of a weight, taken apart. Each is [rows, K / the weights that share one of its numbers]."""

    codes: Tensor
    scale: Tensor
    minimum: Tensor | None = None
    sub_scale: Tensor | None = None
    sub_minimum: Tensor | None = None


def row_words(block: Block, k: int) -> int:
    """Each row starts on 16 bytes."""
    return 4 * cdiv(k // RUN * block.bits, 4)


@cache
def table_starts(block: Block, k: int, group: int) -> tuple[int, ...]:
    """The first entry of each plane, and the number of entries."""
    subs = (cdiv(k // RUN * bits, 16) for bits in block.sub_planes)
    return tuple(accumulate((*subs, k // group, k // group * block.has_minimum), initial=0))


def _shifts(bits: int, count: int, like: Tensor) -> Tensor:
    return bits * torch.arange(count, dtype=torch.int32, device=like.device)


def _joined(fields: Tensor, bits: int, count: int) -> Tensor:
    """[rows, fields] -> [rows, fields / count]: so many side by side in each word."""
    fields = F.pad(fields.int(), (0, -fields.shape[1] % count)).unflatten(1, (-1, count))
    return (fields << _shifts(bits, count, fields)).sum(2, dtype=torch.int32)


def _parted(words: Tensor, bits: int, count: int) -> Tensor:
    return (words[..., None] >> _shifts(bits, count, words) & 2**bits - 1).flatten(1)


def _folded(nibbles: Tensor, bits: int) -> Tensor:
    by_word = nibbles.unflatten(1, (-1, 4)).mT.flatten(0, 1)
    return _joined(by_word, bits, 4 // bits).unflatten(0, (-1, 4)).mT.flatten(1)


def _unfolded(plane: Tensor, bits: int) -> Tensor:
    by_run = plane.unflatten(1, (-1, 1, 4)) >> _shifts(bits, 4 // bits, plane)[:, None]
    return by_run.flatten(1) & (2**bits - 1) * 0x11111111


def _side_by_side(first: Tensor, second: Tensor | None, count: int) -> Tensor:
    """`count` of the first, then as many of the second, and so on."""
    if second is None:
        return first
    return torch.cat([first.unflatten(1, (-1, count)), second.unflatten(1, (-1, count))], 2).flatten(1)


def pack(block: Block, fields: Fields) -> tuple[Tensor, Tensor]:
    """The codes and the table."""
    planes, table, rest = [], [], fields.codes
    for bits in filter(None, block.code_planes):
        nibbles, rest = packing.pack(rest & 2**bits - 1, 4), rest >> bits
        planes.append(nibbles if bits == 4 else _folded(nibbles, bits))
    if fields.sub_scale is not None:
        in_a_run = RUN // block.sub_group
        rest = _side_by_side(fields.sub_scale, fields.sub_minimum, in_a_run)
        rest = _joined(rest, block.sub_bits, in_a_run * (1 + block.has_minimum))
        for bits in filter(None, block.sub_planes):
            table.append(_joined(rest & 2**bits - 1, bits, 16 // bits).short())
            rest = rest >> bits
    table += [floats.view(torch.int16) for floats in (fields.scale, fields.minimum) if floats is not None]
    return torch.cat(planes, 1), torch.cat(table, 1).T


def unpack(block: Block, words: Tensor, table: Tensor, group: int) -> Fields:
    def codes_in(plane: Tensor, bits: int) -> Tensor:
        return packing.unpack(plane if bits == 4 else _unfolded(plane, bits)[:, : 4 * runs], 4)

    runs, (low_bits, high_bits) = words.shape[1] // block.bits, block.code_planes
    codes = codes_in(words[:, : runs * low_bits], low_bits)
    if high_bits:
        codes |= codes_in(words[:, runs * low_bits :], high_bits) << low_bits
    low, high, scale, minimum = table.T.tensor_split(table_starts(block, RUN * runs, group)[1:4], 1)
    fields = Fields(codes, scale.view(torch.float16), minimum.view(torch.float16) if block.has_minimum else None)
    if not block.sub_group:
        return fields
    low_bits, high_bits = block.sub_planes
    by_run = _parted(low.int(), low_bits, 16 // low_bits)[:, :runs]
    if high_bits:
        by_run = by_run | _parted(high.int(), high_bits, 16 // high_bits)[:, :runs] << low_bits
    each, in_a_run = 1 + block.has_minimum, RUN // block.sub_group
    subs = _parted(by_run, block.sub_bits, each * in_a_run).unflatten(1, (-1, each, in_a_run))
    sub_minimum = subs[:, :, 1].flatten(1) if block.has_minimum else None
    return fields._replace(sub_scale=subs[:, :, 0].flatten(1), sub_minimum=sub_minimum)


def _times(fine: Tensor, coarse: Tensor) -> Tensor:
    return (fine.unflatten(1, (coarse.shape[1], -1)) * coarse[..., None]).flatten(1)


def values_of(block: Block, fields: Fields) -> Tensor:
    """In float32, where only the last step rounds."""
    codes, scale, minimum, sub_scale, sub_minimum = fields
    values = scale.new_tensor(LEVELS)[codes.int()].float() if block.has_levels else codes.float() - block.zero
    values = _times(values, scale.float() if sub_scale is None else _times(sub_scale.float() - block.sub_zero, scale))
    if minimum is None:
        return values
    shift = minimum if sub_minimum is None else _times(sub_minimum.float(), minimum)
    return (values.unflatten(1, (shift.shape[1], -1)) - shift[..., None]).flatten(1)

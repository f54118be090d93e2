"""How the block types of GGUF lie in memory: as large as in the file, but with like fields side by side.

A row is a few planes, one after another. Each has so many bits for every run of 32 weights.

1. The codes' low 4 bits as `packing` lays them out, or their low 2 bits.
2. Their other 1 or 2 bits. A narrower plane folds a run's four words into one or two, with its fields side by side.
3. The small integers that scale, and shift, each 16 or 32 weights: 16 or 8 bits of them, then the other 4.
4. For each group, a float16 scale, and perhaps a float16 minimum.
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
        """Bits for each run. No field of a plane crosses a word."""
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


@cache
def plane_starts(block: Block, k: int, group: int) -> tuple[int, ...]:
    """In words, of the five planes and of the next row, which starts on 16 bytes."""
    bits = [k * plane for plane in block.code_planes] + [k // RUN * plane for plane in block.sub_planes]
    bits.append(k // group * 16 * (1 + block.has_minimum))
    *starts, end = accumulate((cdiv(plane, 32) for plane in bits), initial=0)
    return *starts, 4 * cdiv(end, 4)


@cache
def inputs_in(block: Block, words: int, group: int) -> int:
    """The K of rows that are so long."""
    k = 32 * words // block.bits // group * group
    while plane_starts(block, k, group)[-1] > words:
        k -= group
    return k


def _shifts(bits: int, count: int, like: Tensor) -> Tensor:
    return bits * torch.arange(count, dtype=torch.int32, device=like.device)


def _joined(fields: Tensor, bits: int, count: int) -> Tensor:
    """[rows, fields] -> [rows, fields / count]: so many side by side in each word."""
    fields = F.pad(fields.int(), (0, -fields.shape[1] % count)).unflatten(1, (-1, count))
    return (fields << _shifts(bits, count, fields)).sum(2, dtype=torch.int32)


def _parted(words: Tensor, bits: int, count: int, mask: int = 0) -> Tensor:
    return (words[..., None] >> _shifts(bits, count, words) & (mask or 2**bits - 1)).flatten(1)


def _side_by_side(first: Tensor, second: Tensor | None, count: int) -> Tensor:
    """`count` of the first, then as many of the second, and so on."""
    if second is None:
        return first
    return torch.cat([first.unflatten(1, (-1, count)), second.unflatten(1, (-1, count))], 2).flatten(1)


def pack(block: Block, fields: Fields) -> Tensor:
    """int32 [rows, words]"""
    planes, rest = [], fields.codes
    for bits in filter(None, block.code_planes):
        nibbles, rest = packing.pack(rest & 2**bits - 1, 4), rest >> bits
        planes.append(nibbles if bits == 4 else _joined(nibbles, bits, 4 // bits))
    if fields.sub_scale is not None:
        in_a_run = RUN // block.sub_group
        rest = _side_by_side(fields.sub_scale, fields.sub_minimum, in_a_run)
        rest = _joined(rest, block.sub_bits, in_a_run * (1 + block.has_minimum))
        for bits in filter(None, block.sub_planes):
            planes.append(_joined(rest & 2**bits - 1, bits, 32 // bits))
            rest = rest >> bits
    planes.append(_joined(_side_by_side(fields.scale, fields.minimum, 1).view(torch.int16).int() & 0xFFFF, 16, 2))
    words = torch.cat(planes, 1)
    return F.pad(words, (0, -words.shape[1] % 4))


def scales_of(block: Block, words: Tensor, group: int) -> Tensor:
    """A view of the float16s: [..., groups, 1], or with the minimums [..., groups, 2]."""
    k, each = inputs_in(block, words.shape[-1], group), 1 + block.has_minimum
    floats = words[..., plane_starts(block, k, group)[4] :].view(torch.float16)
    return floats[..., : k // group * each].unflatten(-1, (-1, each))


def unpack(block: Block, words: Tensor, group: int) -> Fields:
    k = inputs_in(block, words.shape[1], group)
    low, high, sub_low, sub_high, _ = words.tensor_split(plane_starts(block, k, group)[1:5], 1)

    def codes_in(plane: Tensor, bits: int) -> Tensor:
        return packing.unpack(plane if bits == 4 else _parted(plane, bits, 4 // bits, (2**bits - 1) * 0x11111111), 4)

    low_bits, high_bits = block.code_planes
    codes = codes_in(low, low_bits) | codes_in(high, high_bits) << low_bits if high_bits else codes_in(low, low_bits)
    scale, *minimum = scales_of(block, words, group).unbind(2)
    fields = Fields(codes, scale, *minimum)
    if not block.sub_group:
        return fields
    low_bits, high_bits = block.sub_planes
    runs = _parted(sub_low, low_bits, 32 // low_bits)[:, : k // RUN]
    if high_bits:
        runs = runs | _parted(sub_high, high_bits, 32 // high_bits)[:, : k // RUN] << low_bits
    each, in_a_run = 1 + block.has_minimum, RUN // block.sub_group
    subs = _parted(runs, block.sub_bits, each * in_a_run).unflatten(1, (-1, each, in_a_run))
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

"""`WeightFormat` says how a weight is stored. A checkpoint's reader declares it, and all else reads it from there."""

import re
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from triton import cdiv

from ...utils.layout import FP8_DTYPES
from . import blocks, floats, integers, mxfp4
from .block_layout import BLOCKS, RUN, Block, row_words, table_starts
from .packing import K_MULTIPLE

_FLOATS = ("float16", "bfloat16", "float32")
_NAME = re.compile(r"(?:(i?q\d_\w+)(?= )|([a-z]+)(\d+))(?: (\d+)x(\d+) (\w+))?(?: (\w+))?")


class Code(NamedTuple):
    """A kind of stored number."""

    decoder: ModuleType
    """It has `dot_vector`, `dot_tile` and `load_tile` for the kernels, and `dequantize` in torch."""
    bits: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...] = (torch.int32,)
    """Of the tensor that holds the codes. In int32 they lie as `packing` says."""
    scales: tuple[str, ...] = _FLOATS
    least_group: int = 32


CODES = {
    "float": Code(floats, (16, 32, 64), (torch.float16, torch.bfloat16, torch.float32, torch.float64), scales=()),
    "fp": Code(floats, (8,), FP8_DTYPES, scales=("float32",)),
    "int": Code(integers, (4, 8)),
    "mxfp": Code(mxfp4, (4,), scales=("e8m0",)),
    # With fewer than 4 bits and groups of 32, a row's padding could pass for a run.
    **{
        name: Code(blocks, (block.bits,), scales=("float16",), least_group=32 if block.bits >= 4 else 64)
        for name, block in BLOCKS.items()
    },
}


@dataclass(frozen=True)
class WeightFormat:
    """A weight [N, K] is (decoded code - offset) * scale."""

    code: str
    """One of `CODES`. With the bits it makes the usual name, such as fp8, int4 or mxfp4. A block type, such as
    q4_k, has its bits in its name."""
    bits: int
    group: int = 0
    """How much of K shares a scale; 0 for the whole row."""
    scale_rows: int = 1
    """How much of N shares a scale; 0 for all of it."""
    scale: str | None = None
    """The scales' dtype. e8m0 is a float32's exponent, in a byte."""
    offset: str | None = None
    """A "zero_point" is a stored code for each scale. Without one, the middle code of an integer stands for 0."""
    name: str = field(init=False, compare=False)
    """Such as "int4 1x128 float16 zero_point". Sites and torch's custom ops carry a format by its name."""

    def __post_init__(self) -> None:
        scales = self.scale and f"{self.scale_rows}x{self.group} {self.scale}"
        kind = self.code if self.code in BLOCKS else f"{self.code}{self.bits}"
        object.__setattr__(self, "name", " ".join(filter(None, (kind, scales, self.offset))))

    @staticmethod
    @cache
    def named(name: str) -> "WeightFormat":
        if not (parts := _NAME.fullmatch(name)) or (parts[1] or parts[2]) not in CODES:
            raise ValueError(f"{name!r} names no weight format.")
        block_type, code, bits, scale_rows, group, scale, offset = parts.groups()
        code, bits = (block_type, BLOCKS[block_type].bits) if block_type else (code, bits)
        return WeightFormat(code, int(bits), int(group or 0), int(scale_rows or 1), scale, offset)

    @staticmethod
    @cache
    def plain(dtype: torch.dtype) -> "WeightFormat":
        return WeightFormat("float", 8 * dtype.itemsize)

    @property
    def decoder(self) -> ModuleType:
        return CODES[self.code].decoder

    @property
    def is_packed(self) -> bool:
        return CODES[self.code].dtypes == (torch.int32,)

    @property
    def block_type(self) -> Block | None:
        """Such a weight keeps all of its scales and minimums in one table."""
        return BLOCKS.get(self.code)

    @property
    def run(self) -> int:
        """The weights that a lane of the GEMV takes at once."""
        return RUN if self.block_type else 128 // self.bits

    @property
    def span(self) -> int:
        """The weights that share all of their scales."""
        return self.block_type.sub_group or RUN if self.block_type else self.group

    def inputs_in(self, width: int) -> int:
        """The K of codes whose tensor is so wide."""
        if self.block_type:
            return width // self.bits * RUN
        return 32 * width // self.bits if self.is_packed else width

    def block(self, n: int, k: int) -> tuple[int, int]:
        """The rows and columns that one scale covers."""
        return self.scale_rows or max(1, n), self.group or max(1, k)

    def tensors(self, n: int, k: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The shape and usual dtype of each tensor of a `Weight`."""
        if block := self.block_type:
            entries = table_starts(block, k, self.group)[-1]
            return {"codes": ((n, row_words(block, k)), torch.int32), "scale": ((entries, n), torch.int16)}
        rows, group = self.block(n, k)
        table = cdiv(k, group) if self.group else 1, cdiv(n, rows) if self.scale_rows else 1
        found = {"codes": ((n, k * self.bits // 32 if self.is_packed else k), CODES[self.code].dtypes[0])}
        if self.scale:
            found["scale"] = table, torch.uint8 if self.scale == "e8m0" else getattr(torch, self.scale)
        return found | ({"offset": (table, torch.uint8)} if self.offset else {})

    def nbytes(self, n: int, k: int) -> int:
        codes, *tables = (rows * columns * dtype.itemsize for (rows, columns), dtype in self.tensors(n, k).values())
        return (codes if self.is_packed else n * k * self.bits // 8) + sum(tables)

    def refusal(self, k: int) -> str | None:
        """Why no kernel reads such a weight, and what would do."""
        code = CODES[self.code]
        if self.bits not in code.bits:
            taken, instead = " or ".join(map(str, code.bits)), " or ".join(f"{bits}-bit" for bits in code.bits)
            return f"it has {self.bits} bits, and our kernels take {taken}. Use a {instead} checkpoint."
        if 0 < self.group < k and (self.group < code.least_group or self.group.bit_count() > 1):
            return (
                f"it has groups of {self.group}, and our kernels take whole rows or a power of two from "
                f"{code.least_group} up. Use a checkpoint with groups of 32, 64 or 128."
            )
        if self.is_packed and k % K_MULTIPLE:
            return f"it has {k} inputs, which is no multiple of {K_MULTIPLE}."
        return None


FP8_BLOCK = 128
FP8_BLOCKS = WeightFormat("fp", 8, group=FP8_BLOCK, scale_rows=FP8_BLOCK, scale="float32")
FP8_CHANNELS = WeightFormat("fp", 8, scale="float32")
FP8_TENSOR = WeightFormat("fp", 8, scale_rows=0, scale="float32")
MXFP4 = WeightFormat("mxfp", 4, group=32, scale="e8m0")

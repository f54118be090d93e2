"""A weight in any format, and how it is handed to a kernel."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...utils.layout import layout_key
from ..configs import LoopConfig
from . import blocks
from .format import CODES, WeightFormat
from .fp8 import Widening, as_loadable


class Constant(NamedTuple):
    """A kernel's W: all that it must know of a weight as it is compiled."""

    n: int
    k: int
    bits: int
    run: int
    row_stride: int
    group: int
    """A whole row counts as a group of the next power of two."""
    scale_rows: int
    group_stride: int
    scale_stride: int
    """Of the scales, and of the offsets alike: from one group to the next, and from one row of them to the next."""
    scales_last: bool
    """Whether a row's one scale is applied after the loop over K."""
    vector_gain: float
    """The factor that `dot_vector` leaves out."""
    fp8_gain: int
    fp8_fused: bool
    """With these two it serves as a `Widening`."""
    planes: blocks.Planes | None = None
    """For a block type."""

    def __hash__(self) -> int:
        """Triton hashes it at each launch, and all of its wrapped fields would take 3 microseconds."""
        return hash(self.n)


@lru_cache(maxsize=4096)
def _constant(
    format: WeightFormat, n: int, k: int, row_stride: int, table_strides: tuple[int, ...], widening: Widening
) -> Constant:
    scale_rows, group = format.block(n, k)
    group_stride, scale_stride = table_strides
    constant = Constant(
        n,
        k,
        format.bits,
        format.run,
        row_stride,
        triton.next_power_of_2(group),
        scale_rows,
        # The stride of a single entry may be anything, and would make another kernel of the same weight.
        group_stride if group < k or format.block_type else 0,
        scale_stride if scale_rows < n else 0,
        bool(format.scale) and not format.is_packed and group >= k,
        format.decoder.VECTOR_GAIN,
        *widening,
    )
    # Triton 3.6 cannot pass a field on to a function unless the field is a constant too.
    planes = blocks.planes_of(format.block_type, k, group) if format.block_type else None
    return Constant(*map(tl.constexpr, constant))._replace(planes=planes)


class Weight(NamedTuple):
    """[N, K], or [experts, N, K]. In the facts of a call, a `Layout` stands for each tensor."""

    format: WeightFormat
    codes: Any
    scale: Any = None
    offset: Any = None
    """Both are [groups, N / scale_rows], after any axis of experts."""

    @staticmethod
    def plain(values: Any) -> "Weight":
        return Weight(WeightFormat.plain(values.dtype), values)

    @property
    def n(self) -> int:
        return self.codes.shape[-2]

    @property
    def k(self) -> int:
        return self.format.inputs_in(self.codes.shape[-1])

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[1:]

    def key(self) -> "Weight":
        return Weight(self.format, *map(layout_key, self.tensors))

    def validate(self) -> None:
        """Holds the tensors to the format that was declared for them."""
        experts = self.codes.shape[:-2]
        expected = {name: (*experts, *shape) for name, (shape, _) in self.format.tensors(self.n, self.k).items()}
        given = {name: tuple(one.shape) for name, one in zip(self._fields[1:], self.tensors, strict=True) if one}
        if why := self.format.refusal(self.k):
            raise ValueError(f"A weight in {self.format.name} cannot run: {why}")
        if given != expected or self.codes.dtype not in CODES[self.format.code].dtypes:
            raise ValueError(f"A weight in {self.format.name} needs {expected}, not {given} in {self.codes.dtype}.")

    def expert(self, index: int) -> "Weight":
        return Weight(self.format, *(None if tensor is None else tensor[index] for tensor in self.tensors))

    def rows(self, part: slice) -> "Weight":
        """`part` does not begin inside a block of scales."""
        (start, stop, _), (rows, _) = part.indices(self.n), self.format.block(self.n, self.k)
        of_tables = slice(start // rows, triton.cdiv(stop, rows))
        tables = (None if table is None else table[:, of_tables] for table in (self.scale, self.offset))
        return Weight(self.format, self.codes[part], *tables)

    def rows_at(self, ids: torch.Tensor) -> "Weight":
        """Of packed codes, where no two rows share a scale."""
        tables = (None if table is None else table[:, ids] for table in (self.scale, self.offset))
        return Weight(self.format, self.codes[ids], *tables)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """[N, K] in plain torch, rounded once."""
        format = self.format
        if format.block_type:
            return blocks.dequantize(format.block_type, self.codes, self.scale, format.group, dtype)
        return format.decoder.dequantize(*self.tensors, format.bits, format.block(self.n, self.k), dtype)

    def operands(self, config: LoopConfig) -> dict[str, Any]:
        """The arguments that every kernel takes for a weight."""
        codes, widening = as_loadable(self.codes, config.native_fp8, config.fp8_words, config.fp8_fused)
        table_strides = (0, 0) if self.scale is None else self.scale.stride()[-2:]
        constant = _constant(self.format, self.n, self.k, codes.stride(-2), table_strides, widening)
        return {"codes": codes, "scale": self.scale, "offset": self.offset, "W": constant}


def flatten(weights: Sequence[Weight]) -> tuple[str, list[torch.Tensor | None]]:
    """For torch's custom ops, which take only strings, numbers and tensors."""
    return ",".join(weight.format.name for weight in weights), [one for weight in weights for one in weight.tensors]


def unflatten(formats: str, tensors: Sequence[torch.Tensor | None]) -> list[Weight]:
    names = formats.split(",")
    each = len(tensors) // len(names)
    return [Weight(WeightFormat.named(name), *tensors[at * each : (at + 1) * each]) for at, name in enumerate(names)]

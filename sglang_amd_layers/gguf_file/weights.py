"""Reads a GGUF file's tensors, some rows at a time, so that loading never holds a second copy of one."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..kernels.quantization.format import WeightFormat
from ..kernels.quantization.weight import Weight
from .config import layer_count
from .folder import config_in, contents_in
from .header import AGAIN
from .repack import NotFinite, as_floats, repacked
from .tensors import Source, sources_of

# Repacking takes a few bytes of scratch for each. A GPU gains from fewer launches, and a CPU from its cache.
_GPU_WEIGHTS, _CPU_WEIGHTS = 2**24, 2**21


class WeightFile:
    def __init__(self, folder: str, download_dir: str | None = None) -> None:
        contents = contents_in(folder)
        assert contents
        self.contents, self.download_dir = contents, download_dir
        self.sources, self.layer_count = sources_of(contents, config_in(folder)), layer_count(contents)

    @cached_property
    def paths(self) -> list[Path]:
        return [part.download(self.download_dir) for part in self.contents.parts]

    def stored_rows(self, source: Source, rows: Any = None) -> Tensor:
        """uint8 [rows, bytes]. `rows` count through all the experts of a stack."""
        stored = source.stored
        first, count = (0, stored.nbytes // stored.row_bytes) if rows is None else (rows.min(), np.ptp(rows) + 1)
        offset = stored.offset + int(first) * stored.row_bytes
        octets = np.fromfile(self.paths[stored.part], np.uint8, int(count) * stored.row_bytes, offset=offset)
        octets = octets.reshape(-1, stored.row_bytes)
        is_in_order = rows is None or np.array_equal(rows, np.arange(first, first + count))
        return torch.from_numpy(octets if is_in_order else octets[rows - first])

    def pieces(
        self, source: Source, rows: Any, columns: Any, format: WeightFormat | None, device: torch.device, unit: int = 1
    ) -> Iterator[tuple[slice, Weight]]:
        """Each is some multiple of `unit` of `rows`, and says which. With no format they come as floats."""
        at_once = _CPU_WEIGHTS if device.type == "cpu" else _GPU_WEIGHTS
        step = max(1, at_once // source.stored.shape[-1] // unit) * unit
        for start in range(0, len(rows), step):
            part = slice(start, min(start + step, len(rows)))
            octets = self.stored_rows(source, rows[part]).to(device)
            try:
                if format:
                    weight = repacked(source.stored.type, octets, columns, format)
                else:
                    values = as_floats(source.stored.type, octets)
                    weight = Weight.plain(values if columns is None else values[:, columns])
            except NotFinite:
                raise UserError(f"There is a NaN or an infinity in {source.name}. {AGAIN}") from None
            yield part, weight

    def floats(self, source: Source, dtype: torch.dtype, device: torch.device) -> Tensor:
        """As stored, on the host. A vector keeps all of its bits."""
        *rows, k = source.stored.shape
        dtype = dtype if rows and source.stored.type != "F32" else torch.float32
        values = torch.empty(int(np.prod(rows)), k, dtype=dtype, device="cpu")
        for part, weight in self.pieces(source, np.arange(len(values)), None, None, device):
            values[part] = weight.codes
        return values.view(*rows, k)

"""Linear layers, embeddings and heads whose weights stay as a GGUF file has them."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    get_group_rank_size,
)
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor

from ...errors import UserError
from ...gguf_file.repack import format_of
from ...gguf_file.tensors import Source
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.weight import Weight
from ...ops.quantization.embedding import packed_embedding
from ..quantization.method import multiply

NO_UPDATES = "The weights of a GGUF file cannot be updated. Restart the server with the new file."


class _Piece(NamedTuple):
    """Rows that this rank takes from one tensor."""

    source: Source
    rows: Any
    columns: Any
    format: WeightFormat
    spare_rows: int
    """They follow the others, and stay zero."""


def misshapen(sources: list[Source], expected: tuple[int, ...], file: str) -> UserError:
    shapes = " and ".join(f"{source.name} {source.shape}" for source in sources)
    return UserError(f"{file} has {shapes}, where the sizes in its header give {expected}. Convert it again.")


def own_columns(source: Source, rank: int, count: int) -> Any:
    """None for all of them, in order."""
    if count == source.shape[-1]:
        return source.columns
    columns = np.arange(source.shape[-1]) if source.columns is None else source.columns
    return columns[rank * count : (rank + 1) * count]


def packed_format(source: Source, columns: Any) -> WeightFormat:
    if (format := format_of(source.stored.type, columns)) is None:
        raise UserError(
            f"{source.name} cannot run here: each GPU would have {len(columns)} of its inputs, which cuts its "
            "groups of scales. Use a smaller --tp-size, or --pp-size."
        )
    return format


def _own_rows(layer: Any, widths: list[int]) -> tuple[Any, list[int]]:
    """This rank's rows of the whole layer, and how many each of that layer's parts has."""
    if isinstance(layer, VocabParallelEmbedding):
        shard = layer.shard_indices
        return np.arange(shard.org_vocab_start_index, shard.org_vocab_end_index), [layer.org_vocab_size]
    if not isinstance(layer, ColumnParallelLinear):
        return np.arange(sum(widths)), widths
    rank, ranks = get_group_rank_size(layer.tp_group)
    places, sizes = [rank] * len(widths), [width * ranks for width in widths]
    if isinstance(layer, QKVParallelLinear):
        # With fewer KV heads than ranks, several ranks hold each.
        places[1:] = [get_group_rank_size(layer.kv_tp_group)[0] // layer.num_kv_head_replicas] * 2
        sizes[1:] = (layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size))
    parts = zip(accumulate(sizes, initial=0), places, widths, strict=False)
    return np.concatenate([start + place * width + np.arange(width) for start, place, width in parts]), sizes


class GgufLinear(LinearMethodBase):
    """Neighbouring tensors of one type, such as q and k, become one shard and so one launch."""

    loads_itself = True
    activation = ""

    def __init__(self, config: Any, sources: list[Source], may_lack_rows: bool = False) -> None:
        self.quant_config, self.sources, self.may_lack_rows = config, sources, may_lack_rows
        self.is_loaded = False

    def _pieces(self, layer: Any, k: int, widths: list[int], whole_k: int) -> list[_Piece]:
        rows, sizes = _own_rows(layer, widths)
        whole_n, ends = sum(sizes), list(accumulate(source.shape[0] for source in self.sources))
        # A layer that does not say where its parts end, such as MLA's first, is held to their sum.
        parts_end_rightly = len(sizes) == 1 or {*ends} <= {*accumulate(sizes)}
        has_its_rows = parts_end_rightly and (ends[-1] == whole_n or (self.may_lack_rows and ends[-1] < whole_n))
        if not has_its_rows or any(source.shape[1:] != (whole_k,) for source in self.sources):
            raise misshapen(self.sources, (whole_n, whole_k), self.quant_config.file.contents.name)
        rank = get_group_rank_size(layer.tp_group)[0] if isinstance(layer, RowParallelLinear) else 0
        pieces, start = [], 0
        for source in self.sources:
            own = rows[(start <= rows) & (rows < start + source.shape[0])] - start
            columns = own_columns(source, rank, k)
            pieces.append(_Piece(source, source.row_numbers()[own], columns, packed_format(source, columns), 0))
            start += source.shape[0]
        return [*pieces[:-1], pieces[-1]._replace(spare_rows=sum(widths) - sum(len(piece.rows) for piece in pieces))]

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **more: Any,
    ) -> None:  # fmt: skip
        pieces = self._pieces(layer, input_size_per_partition, output_partition_sizes, input_size)
        self.by_shard = [list(alike) for _, alike in groupby(pieces, lambda piece: piece.format)]
        self.weight_formats, self.dtype = [shard[0].format for shard in self.by_shard], params_dtype
        self.names: list[list[str]] = []
        for index, shard in enumerate(self.by_shard):
            n = sum(len(piece.rows) + piece.spare_rows for piece in shard)
            tensors = shard[0].format.tensors(n, input_size_per_partition)
            # SGLang and its models look for a `weight`, if only to see its dtype.
            self.names.append(["weight" if (name, index) == ("codes", 0) else f"{name}_{index}" for name in tensors])
            for name, (shape, dtype) in zip(self.names[-1], tensors.values(), strict=True):
                layer.register_parameter(name, torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False))
        layer._derived_weight_cache_error = NO_UPDATES

    def shards(self, layer: Any) -> list[Weight]:
        pairs = zip(self.weight_formats, self.names, strict=True)
        return [Weight(format, *(getattr(layer, name) for name in names)) for format, names in pairs]

    def process_weights_after_loading(self, layer: Any) -> None:
        for kept, pieces in () if self.is_loaded else zip(self.shards(layer), self.by_shard, strict=True):
            start = 0
            for source, rows, columns, format, _ in pieces:
                for part, weight in self.quant_config.file.pieces(source, rows, columns, format, kept.codes.device):
                    own = kept.rows(slice(start + part.start, start + part.stop))
                    own.codes.data.copy_(weight.codes)
                    if weight.scale is not None:
                        own.scale.data.copy_(weight.scale)
                start += len(rows)
        self.is_loaded = True

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, self.shards(layer), bias, self.activation)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        out = ids.new_empty((ids.numel(), layer.embedding_dim), dtype=self.dtype)
        packed_embedding(out, ids.flatten().long(), self.shards(layer)[0])
        return out.unflatten(0, ids.shape)

    def rows(self, layer: Any, ids: Tensor) -> Tensor:
        """[ids, K] of a head, in float32."""
        return self.shards(layer)[0].rows_at(ids).dequantize(torch.float32)

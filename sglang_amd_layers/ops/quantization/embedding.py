"""The rows of an embedding table that stays packed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.quantization.dequantize import launch_dequantize
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.weight import Weight, flatten, unflatten
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route
from ...utils.layout import Layout, layout_key, shown
from ..compiling import custom_op
from ..gates import never, no_triton
from .examples import random_weight, weight_oracle


@dataclass(frozen=True)
class EmbeddingCall(Call):
    out: Layout
    ids: Layout
    table: Weight

    def validate(self) -> None:
        self.table.validate()
        if not self.table.format.is_packed or tuple(self.out.shape) != (*self.ids.shape, self.table.k):
            raise ValueError(
                f"out {shown(self.out)} must have a row of the packed table for each of {shown(self.ids)}."
            )


def _triton_refusal(call: EmbeddingCall, machine: Machine) -> str | None:
    if not (call.ids.has_unit_stride and all(tensor.is_dense for tensor in (call.out, *call.table.tensors) if tensor)):
        return "our kernel needs ids, a table and an output that are contiguous"
    return no_triton(machine, call.out)


def _triton(out: Tensor, ids: Tensor, table: Weight) -> None:
    launch_dequantize(table, out, Machine.detect(out.device).hardware, ids)


def _torch(out: Tensor, ids: Tensor, table: Weight) -> None:
    out.copy_(table.rows_at(ids).dequantize(out.dtype))


def example(make: Tensors, rows: int, n: int, k: int, format: str) -> Arguments:
    ids = torch.randint(n, (rows,), device=make.device)
    if make.has_values:
        ids[-1] = n - 1
    return {"out": make.random(rows, k), "ids": ids, "table": random_weight(make, WeightFormat.named(format), (n, k))}


def _oracle(arguments: Arguments) -> Tensor:
    return weight_oracle(arguments["table"], arguments["ids"])


def _bytes_moved(arguments: Arguments) -> int:
    out = arguments["out"]
    return out.nbytes + arguments["table"].format.nbytes(*out.shape)


_OPTIONS = ({"n": 50, "k": 352, "format": "int8 1x32 float16"}, {"n": 50, "k": 512, "format": "q6_k 1x256 float16"})
PACKED_EMBEDDING = Op(
    "packed_embedding",
    EmbeddingCall,
    [Route("triton", _triton_refusal, _triton), Route("torch", never, _torch)],
    Examples(example, (1, 13), mutates=("out",), oracle=_oracle, options=_OPTIONS, bytes_moved=_bytes_moved),
)


@PACKED_EMBEDDING.entry_point
def packed_embedding(out: Tensor, ids: Tensor, table: Weight, route: str | None = None) -> None:
    """out = table[ids], for ids of one axis."""
    if torch.compiler.is_compiling():
        _compiled(out, ids, *flatten([table]))
    elif len(ids):
        PACKED_EMBEDDING.select(layout_key(out), layout_key(ids), table.key(), route)(out, ids, table)


@custom_op("packed_embedding", mutates=("out",))
def _compiled(out: Tensor, ids: Tensor, formats: str, tensors: list[Tensor | None]) -> None:
    (table,) = unflatten(formats, tensors)
    packed_embedding(out, ids, table)

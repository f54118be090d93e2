"""The frequency, presence and repetition penalties, in that order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.sampling import reference
from ...kernels.sampling.penalties import launch_penalize
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import Layout, layout_key
from ..gates import never, no_triton, outside_a_server


@dataclass(frozen=True)
class PenaltyCall(Call):
    logits: Layout
    counts: Layout
    in_server: bool = False


def _triton_refusal(call: PenaltyCall, machine: Machine) -> str | None:
    logits, counts = call.logits, call.counts
    is_packed = logits.has_unit_stride and counts.is_dense
    if logits.dtype != torch.float32 or not is_packed or logits.width != counts.width:
        return "our kernel needs packed rows of float32 logits, and a count for each"
    return no_triton(machine, logits)


def example(make: Tensors, rows: int, vocab: int, padding: int = 0, drafts: int = 0) -> Arguments:
    """One row of the logits has no penalty, and the others have theirs in another order."""
    frequency, presence, repetition = make.random(3, rows + 1, dtype=torch.float32)
    return {
        "logits": make.random((rows + 1) * max(1, drafts), vocab + padding, dtype=torch.float32)[:, :vocab],
        "rows": make.slots(rows), "histories": make.slots(rows).flip(0),
        "counts": make.random_bytes(rows + 1, vocab, below=4).int(),
        "frequency": frequency, "presence": presence, "repetition": repetition.abs() + 0.5,
        # Of so few tokens that a draft repeats some.
        "drafts": make.random_bytes(rows + 1, drafts, below=3).long() if drafts else None,
    }  # fmt: skip


def _oracle(arguments: Arguments) -> Tensor:
    logits, rows, histories = arguments["logits"].double(), arguments["rows"], arguments["histories"]
    counts = arguments["counts"][histories].double()
    frequency, presence, repetition = (
        arguments[name][histories, None].double() for name in ("frequency", "presence", "repetition")
    )
    drafts = arguments.get("drafts")
    width = 1 if drafts is None else drafts.shape[1]
    for column in range(width):
        if column and drafts is not None:
            counts[range(len(rows)), drafts[rows, column]] += 1
        lowered = logits[rows * width + column] - frequency * counts - presence * counts.sign()
        logits[rows * width + column] = lowered * repetition ** (-lowered.sign() * counts.sign())
    return logits


PENALIZE = Op(
    "penalize",
    PenaltyCall,
    [
        Route("triton", _triton_refusal, launch_penalize),
        Route("stock", outside_a_server, hand_over),
        Route("torch", never, reference.penalize),
    ],
    Examples(
        example,
        decode_rows=(1,),
        prefill_rows=(32,),
        mutates=("logits",),
        oracle=_oracle,
        options=({"vocab": 2100, "padding": 12}, {"vocab": 300, "drafts": 5}),
    ),
)


@PENALIZE.entry_point
def penalize(
    logits: Tensor, rows: Tensor, histories: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor,
    repetition: Tensor, drafts: Tensor | None = None, in_server: bool = False, *, route: str | None = None,
) -> bool:  # fmt: skip
    """Changes `logits[rows]` in place, by the rows `histories` of the other tensors. False leaves it to SGLang.

    With `drafts`, a chain of tokens for each request, `logits` has a row for each of those.
    """
    run = PENALIZE.select(layout_key(logits), layout_key(counts), in_server, route)
    if run is not hand_over:
        run(logits, rows, histories, counts, frequency, presence, repetition, drafts)
    return run is not hand_over

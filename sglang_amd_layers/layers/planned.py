"""The routes that a loaded model's layers are expected to take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..layout import dense_key
from ..machine import Machine
from ..routing import Op

# One count from each range of rows that a kernel limit or a timing tells apart.
_ROW_COUNTS = (1, 8, 16, 32, 128, 256, 2048)


class Planned(NamedTuple):
    op: Op[Any]
    route: str
    why: str


def plan_call(op: Op[Any], *facts: Any) -> Planned:
    decision = op.choose(op.describe(*facts), Machine.detect(facts[0][3]))
    return Planned(op, decision.route, decision.why)


def inputs(runner: Any, *row_shape: int) -> Iterator[tuple[Any, ...]]:
    """The layout keys of a dense input at decode and prefill sizes."""
    device = next(runner.model.parameters()).device
    return (dense_key((rows, *row_shape), runner.dtype, device) for rows in _ROW_COUNTS)

"""Draws each request's next token from its probabilities, under top-k, top-p and min-p."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.sampling import reference
from ...kernels.sampling.draw import launch_draw
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import Layout, layout_key
from ..gates import never, no_triton, outside_a_server

NO_TOP_K = 2**30
# (top-k, top-p, min-p). Each limit binds in one of them, and each lies clear of a token's edge in `example`.
_LIMITS = (
    (1, 1, 0), (NO_TOP_K, 1, 0), (4, 0.9, 0.1), (NO_TOP_K, 0.55, 0), (20, 0.28, 0.3), (NO_TOP_K, 1, 0.6),
    (NO_TOP_K, 0.2, 0),
)  # fmt: skip
# Most of the mass, with ties that the limits cut through. The rest is spread over all the other tokens.
_LIKELY = (0.25, 0.125, 0.125, 0.0625, 0.0625, 0.0625, 0.03125)
# A right sampler passes this many standard deviations once in 500 million checks.
_MOST_DEVIATIONS = 6


@dataclass(frozen=True)
class DrawCall(Call):
    probs: Layout
    in_server: bool = False


def _triton_refusal(call: DrawCall, machine: Machine) -> str | None:
    if call.probs.dtype != torch.float32 or not call.probs.has_unit_stride:
        return "our kernel needs packed rows of float32"
    return no_triton(machine, call.probs)


def _triton(probs: Tensor, *per_row: Tensor) -> Tensor:
    tokens = probs.new_empty(len(probs), dtype=torch.int32)
    top_ks, top_ps, min_ps, seeds, positions = (values.contiguous() for values in per_row)
    launch_draw(probs, top_ks, top_ps, min_ps, seeds, positions.long(), tokens)
    return tokens


def example(make: Tensors, rows: int, vocab: int, padding: int = 0) -> Arguments:
    probs = make.random(rows, vocab + padding, dtype=torch.float32)[:, :vocab]
    if make.has_values:
        # The likeliest token is at the end, two share a chunk, and the others lie wherever they fall.
        likely = [vocab - 1, 1, 2, *(torch.randperm(vocab - 4)[: len(_LIKELY) - 3] + 3).tolist()]
        probs.abs_()[:, likely] = 0
        probs *= (1 - sum(_LIKELY)) / probs.sum(1, keepdim=True)
        probs[:, likely] = probs.new_tensor(_LIKELY)
        # So that one row cannot stand for the next.
        probs[1::2] = probs[1::2].flip(1)
    each = torch.arange(rows)
    top_ks, top_ps, min_ps = torch.tensor(_LIMITS)[each % len(_LIMITS)].T.contiguous().to(make.device)
    # In half of the rows only the seed differs, and in the others only the position.
    seeds, positions = (torch.where(each % 2 == half, each, 0).to(make.device) for half in (0, 1))
    limits = {"top_ks": top_ks.int(), "top_ps": top_ps, "min_ps": min_ps}
    return {"probs": probs, **limits, "seeds": seeds, "positions": positions}


def _many_draws(make: Tensors, vocab: int, padding: int = 0) -> Arguments:
    """Enough of them to show a token that comes too often, from a vocabulary that gives each lane two chunks."""
    return example(make, 14 if make.is_shrunk else 1400, min(vocab, 16000), padding)


def truncated(arguments: Arguments) -> Tensor:
    """[rows, vocab]: the chance of each token, by a sort."""
    probs = arguments["probs"].double()
    ranked, tokens = probs.sort(dim=1, descending=True, stable=True)
    top_ks, top_ps, min_ps = (arguments[name][:, None] for name in ("top_ks", "top_ps", "min_ps"))
    is_allowed = torch.arange(probs.shape[1], device=probs.device) < top_ks
    is_allowed &= ((ranked.cumsum(1) - ranked <= top_ps) | (top_ps >= 1)) & (ranked >= min_ps * ranked[:, :1])
    kept = torch.zeros_like(probs).scatter(1, tokens, ranked * is_allowed)
    return kept / kept.sum(1, keepdim=True)


def _mismatch(tokens: Tensor, chances: Tensor) -> str | None:
    drawn = tokens[:, None] == torch.arange(chances.shape[1], device=tokens.device)
    if not (chances * drawn).sum(1).all():
        return "it drew a token that its limits rule out"
    # The others are each too rare to count.
    common = chances.amax(0) >= min(_LIKELY)
    excess, variance = (drawn.double() - chances).sum(0), (chances * (1 - chances)).sum(0)
    if (excess.abs() > _MOST_DEVIATIONS * (variance.sqrt() + 0.5))[common].any():
        return "it drew a token far more or less often than its probability"
    return None


DRAW = Op(
    "draw_tokens",
    DrawCall,
    [
        Route("triton", _triton_refusal, _triton),
        Route("stock", outside_a_server, hand_over),
        Route("torch", never, reference.draw_tokens),
    ],
    Examples(
        example, decode_rows=(1,), prefill_rows=(16 * len(_LIMITS),), oracle=truncated, mismatch=_mismatch,
        stress_case=_many_draws, options=({"vocab": 8300, "padding": 20},),
    ),
)  # fmt: skip


@DRAW.entry_point
def draw_tokens(
    probs: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor, seeds: Tensor, positions: Tensor,
    in_server: bool = False, *, route: str | None = None,
) -> Tensor | None:  # fmt: skip
    """An int32 token for each row of `probs`. It depends only on that row, its limits, its seed and its position.

    `in_server` allows None, which leaves the call to SGLang.
    """
    run = DRAW.select(layout_key(probs), in_server, route)
    return None if run is hand_over else run(probs, top_ks, top_ps, min_ps, seeds, positions)

"""What the two attention kernels share: the running softmax in base 2."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..quantization.fp8 import load_rows
from .heads import load_parts

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row with no visible key so far subtracts a number and not infinity.
NO_SCORE = tl.constexpr(-1e30)


class Tree(NamedTuple):
    """Which of its request's new tokens each drafted token sees, as SGLang lays that out."""

    mask: torch.Tensor
    """Flat bytes. A request has a row for each new token, of which only the last columns, one for each, are read."""
    indptr: torch.Tensor
    """[batch + 1]: where each request's rows start."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """How scores are formed and weighed. `window` counts the query's own position; 0 turns it, or the cap, off."""

    scale: float
    window: int = 0
    logit_cap: float = 0.0
    sinks: torch.Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    causal: bool = True
    tree: Tree | None = None

    def __post_init__(self) -> None:
        # Gemma 4's scale is the integer 1, for which Triton would build another kernel than the one that was checked.
        for name in ("scale", "logit_cap", "k_scale", "v_scale"):
            object.__setattr__(self, name, float(getattr(self, name)))


@triton.jit
def start_softmax(sinks: tl.tensor, heads: tl.tensor, has_sink: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    """The running `row_max`, `row_sum` and `acc`, which is in parts. A sink is one more key, whose value is zero."""
    row_max = tl.full(heads.shape, NO_SCORE, tl.float32)
    row_sum = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=has_sink, other=0.0).to(tl.float32) * LOG2_E
        row_max = tl.where(has_sink, tl.maximum(sink, row_max), row_max)
        row_sum = tl.where(has_sink, 1.0, row_sum)
    acc: tl.tuple = ()
    for _ in tl.static_range(HEAD.parts):
        acc += (tl.zeros((heads.shape[0], HEAD.block_dv), tl.float32),)
    return row_max, row_sum, acc


def as_slots(indices: torch.Tensor, low_words: bool) -> tuple[torch.Tensor, int]:
    """The indices as a kernel should load them, and the step from one to the next."""
    # The stride of a contiguous tensor with under two elements may be anything, and `view` wants 1.
    loadable = indices.as_strided(indices.shape, (1,)).view(torch.int32) if low_words else indices
    return loadable, indices.itemsize // loadable.itemsize


@triton.jit
def _narrowed(weights: tl.tensor, dtype: tl.constexpr, ROUND_BY_ADDING: tl.constexpr) -> tl.tensor:
    if ROUND_BY_ADDING and dtype == tl.bfloat16:
        # Ties go up, not to even. Without an instruction for it, the usual rounding takes four more for each value.
        high = (weights.to(tl.int32, bitcast=True) + 0x8000) >> 16
        return high.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return weights.to(dtype)


@triton.jit
def attend(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tuple, query: tl.tuple, q_starts: tl.tensor, k_starts: tl.tensor,
    v_starts: tl.tensor, first_column: tl.tensor, visible: tl.tensor, scale: tl.tensor,
    CAP: tl.constexpr, HEAD: tl.constexpr, FP8: tl.constexpr, IN_KEYS: tl.constexpr, ROUND_BY_ADDING: tl.constexpr,
) -> tl.tuple:
    """Folds one tile of keys into the running softmax. `visible` is None where every key is."""
    dtype: tl.constexpr = query[0].dtype
    if HEAD.is_held:
        keys, tails = load_parts(k_starts, dtype, HEAD, FP8)
        scores = tl.dot(query[0], tl.trans(keys))
        if HEAD.tail:
            scores = tl.dot(query[1], tl.trans(tails), scores)
    else:
        # Where the registers cannot hold whole heads, the query is read again, a part at a time.
        scores = tl.zeros((q_starts.shape[0], k_starts.shape[0]), tl.float32)
        for first in tl.range(0, HEAD.k_size, HEAD.block_dk, num_stages=1):
            keys = load_rows(k_starts[:, None], first, HEAD.k_size, HEAD.block_dk, dtype, FP8)
            queries = load_rows(q_starts[:, None], first, HEAD.k_size, HEAD.block_dk, dtype)
            scores = tl.dot(queries, tl.trans(keys), scores)
    if CAP > 0:
        scores = (2.0 * tl.sigmoid(scores * (scale * (2.0 / CAP))) - 1.0) * (CAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    rescale = tl.exp2(row_max - new_max)
    weights = tl.exp2(scores - new_max[:, None])
    new_acc: tl.tuple = ()
    for part in tl.static_range(HEAD.parts):
        column = first_column + part * HEAD.block_dv
        values = keys if IN_KEYS else load_rows(v_starts[:, None], column, HEAD.v_size, HEAD.block_dv, dtype, FP8)
        new_acc += (tl.dot(_narrowed(weights, dtype, ROUND_BY_ADDING), values, acc[part] * rescale[:, None]),)
    return new_max, row_sum * rescale + tl.sum(weights, axis=1), new_acc


@triton.jit
def scaled(acc: tl.tuple, factor: tl.tensor) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(tl.constexpr(len(acc))):
        parts += (acc[part] * factor,)
    return parts


@triton.jit
def normalise(row_sum: tl.tensor, acc: tl.tuple) -> tl.tuple:
    """Zeros for a row that saw no key."""
    return scaled(acc, (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None])


@triton.jit
def store_rows(
    starts: tl.tensor, live: tl.tensor, first_column: tl.tensor, acc: tl.tuple, HEAD: tl.constexpr
) -> None:
    for part in tl.static_range(HEAD.parts):
        columns = first_column + part * HEAD.block_dv + tl.arange(0, HEAD.block_dv)[None, :]
        tl.store(starts[:, None] + columns, acc[part], mask=live[:, None] & (columns < HEAD.v_size))

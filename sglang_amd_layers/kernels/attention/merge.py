"""Joins the partial results of the programs that shared a query's keys."""

import triton
import triton.language as tl

from .softmax import NO_SCORE


@triton.jit
def merged(
    partials: tl.tensor,
    partial_lse: tl.tensor,  # [pieces, HEAD] and [pieces], of which every STEP-th is this query's
    first: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tl.tensor:
    row_max = NO_SCORE
    row_sum = 0.0
    acc = tl.zeros(columns.shape, tl.float32)
    for start in tl.range(0, count, BLOCK_SPLITS, num_stages=1):
        split = start + tl.arange(0, BLOCK_SPLITS)
        piece = first + split * STEP
        mask = (split < count)[:, None] & (columns < HEAD)[None, :]
        partial = tl.load(partials + piece[:, None] * HEAD + columns[None, :], mask=mask, other=0.0)
        lse = tl.load(partial_lse + piece, mask=split < count, other=NO_SCORE)
        new_max = tl.maximum(row_max, tl.max(lse))
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(lse - new_max)
        row_sum = row_sum * rescale + tl.sum(weights)
        acc = acc * rescale + tl.sum(weights[:, None] * partial, axis=0)
        row_max = new_max
    return acc / row_sum

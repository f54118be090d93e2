"""Chooses each token's experts from its router logits, in one launch."""

import torch
import triton
import triton.language as tl

# Above the masked experts, so that even a row of NaN, as a graph's padding may hold, chooses real ones.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _in_best_groups(choice: tl.tensor, KEPT_GROUPS: tl.constexpr, BY_TWO: tl.constexpr) -> tl.tensor:
    """[groups, experts] -> [groups, 1]. A group is as good as its best expert, or as its best two together."""
    merit, best = tl.max(choice, axis=1, return_indices=True, keep_dims=True)
    if BY_TWO:
        merit += tl.max(tl.where(tl.arange(0, choice.shape[1]) == best, -float("inf"), choice), axis=1, keep_dims=True)
    group = tl.arange(0, choice.shape[0])
    ahead = (merit < merit.T) | ((merit == merit.T) & (group[None, :] < group[:, None]))
    return tl.sum(ahead.to(tl.int32), axis=1, keep_dims=True) < KEPT_GROUPS


@triton.jit
def _choose_experts(
    logits: tl.tensor,  # [tokens, GROUPS * SIZE]
    bias: tl.tensor,  # [GROUPS * SIZE]
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,  # [tokens, TOP_K]
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    expert, is_real = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    values = tl.load(logits + token * (GROUPS * SIZE) + expert, mask=is_real, other=-float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(values)
    choice = scores if bias is None else scores + tl.load(bias + expert, mask=is_real).to(tl.float32)
    choice = tl.where(is_real, tl.where(choice > _LOWEST, choice, _LOWEST), -float("inf"))
    if KEPT_GROUPS < GROUPS:
        choice = tl.where(_in_best_groups(choice, KEPT_GROUPS, bias is not None), choice, -float("inf"))
    slots = tl.full(choice.shape, TOP_K, tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.min(tl.where(choice == tl.max(choice), group * PADDED_SIZE + member, PADDED_GROUPS * PADDED_SIZE))
        is_best = group * PADDED_SIZE + member == best
        slots, choice = tl.where(is_best, slot, slots), tl.where(is_best, -float("inf"), choice)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(slots < TOP_K, scores, 0.0)) + 1e-20
    tl.store(topk_weights + token * TOP_K + slots, scores, mask=slots < TOP_K)
    tl.store(topk_ids + token * TOP_K + slots, expert, mask=slots < TOP_K)


def launch_choose_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    scoring: str,
    renormalize: bool,
    groups: int,
    kept_groups: int,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> None:
    size = logits.shape[1] // groups
    _choose_experts[(len(logits),)](
        logits,
        bias,
        topk_weights,
        topk_ids,
        TOP_K=topk_ids.shape[1],
        SOFTMAX=scoring == "softmax",
        RENORMALIZE=renormalize,
        GROUPS=groups,
        SIZE=size,
        KEPT_GROUPS=kept_groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        PADDED_SIZE=triton.next_power_of_2(size),
        num_warps=1,
    )

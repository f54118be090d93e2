"""The draw and the penalties in plain torch."""

import torch
from torch import Tensor


def draw_tokens(
    probs: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """With the kernel's distribution, but other random numbers."""
    drawn = []
    per_row = (values.tolist() for values in (top_ks, top_ps, min_ps, seeds, positions))
    for row, top_k, top_p, min_p, seed, position in zip(probs.cpu(), *per_row, strict=True):
        ranked, tokens = row.sort(descending=True, stable=True)
        in_nucleus = len(row) if top_p >= 1 else 1 + int((ranked.cumsum(0) <= top_p).sum())
        allowed = max(1, min(top_k, in_nucleus, int((ranked >= min_p * ranked[0]).sum())))
        generator = torch.Generator().manual_seed(hash((seed, position)))
        drawn.append(tokens[torch.multinomial(ranked[:allowed], 1, generator=generator)])
    return torch.cat(drawn).to(probs.device, torch.int32)


def penalize(
    logits: Tensor,
    rows: Tensor,
    histories: Tensor,
    counts: Tensor,
    frequency: Tensor,
    presence: Tensor,
    repetition: Tensor,
    drafts: Tensor | None,
) -> None:
    seen = counts[histories]
    if drafts is not None:
        width = drafts.shape[1]
        drafted = drafts[rows, :, None] == torch.arange(counts.shape[1], device=counts.device)
        seen = (seen[:, None] + drafted.cumsum(1) - drafted[:, :1].long()).flatten(0, 1)
        rows = (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten()
        histories = histories.repeat_interleave(width)
    own, factor = logits[rows], repetition[histories, None]
    lowered = own - seen * frequency[histories, None] - presence[histories, None]
    logits[rows] = torch.where(seen > 0, torch.where(lowered < 0, lowered * factor, lowered / factor), own)

"""Exact sampling probabilities, and how well counts of tokens fit them."""

import torch


def truncated(logits, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """[..., vocabulary] -> probabilities. Each limit is applied to the whole distribution, as SGLang's sampler does."""
    probs, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    kept = (probs.cumsum(-1) - probs < top_p) & (probs >= min_p * probs[..., :1])
    kept &= torch.arange(probs.shape[-1]) < (top_k or probs.shape[-1])
    probs = torch.zeros_like(probs).scatter(-1, order, probs * kept)
    return probs / probs.sum(-1, keepdim=True)


def chance_of(counts, probabilities):
    """The p-value of Pearson's chi-square test. Outcomes that are expected under five times count as one."""
    draws = counts.total()
    cells = [(counts[outcome], draws * chance) for outcome, chance in probabilities.items() if draws * chance >= 5]
    seen, expected = torch.tensor(cells, dtype=torch.float64).T
    rest = (draws - seen.sum() - (rest_expected := draws - expected.sum())) ** 2 / rest_expected.clamp(min=1)
    statistic = ((seen - expected) ** 2 / expected).sum() + rest
    return torch.special.gammaincc(torch.tensor(len(cells) / 2), statistic / 2).item()

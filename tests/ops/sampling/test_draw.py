"""The draw of a token, held to the distribution that a sort gives."""

from collections import Counter

import pytest
import torch

from sglang_amd_layers.ops.sampling.draw import NO_TOP_K, draw_tokens, truncated
from tests.rehearsal.chances import chance_of
from tests.servers import ON_THE_CPU
from tests.support import DEVICE, slow

DRAWS = 200 if DEVICE == "cpu" else 4000
# More than one chunk for each lane, and a ragged last chunk.
VOCAB = 9001 if DEVICE == "cpu" else 151_937


def drawn(probs, rows, top_k=NO_TOP_K, top_p=1.0, min_p=0.0, seeds=None, positions=None):
    limits = (torch.full((rows,), limit, device=DEVICE) for limit in (float(top_p), float(min_p)))
    top_ks = torch.full((rows,), top_k, dtype=torch.int32, device=DEVICE)
    each = torch.arange(rows, device=DEVICE)
    seeds, positions = each if seeds is None else seeds, 0 * each if positions is None else positions
    return draw_tokens(probs.to(DEVICE).expand(rows, -1), top_ks, *limits, seeds, positions, route="triton").tolist()


def by_a_sort(probs, top_k=NO_TOP_K, top_p=1.0, min_p=0.0):
    limits = {"top_ks": top_k, "top_ps": top_p, "min_ps": min_p}
    return truncated({"probs": probs[None]} | {name: torch.tensor([limit]) for name, limit in limits.items()})[0]


def probabilities(spread):
    """From bfloat16 logits, as a model's are, and so with many ties."""
    logits = spread * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    return logits.bfloat16().float().softmax(0)


@pytest.mark.parametrize(
    "spread, limits",
    [
        slow(4, {}),
        slow(4, {"top_k": 20, "top_p": 0.8}),
        slow(4, {"top_p": 0.3}),
        slow(3, {"min_p": 0.05}),
        slow(0.01, {"top_k": 20}),
        slow(1, {"top_p": 0.5}),
        slow(1, {"top_p": 0.01}),
        slow(1, {"top_k": 3000}),
        slow(0, {"top_k": 7}),
    ],
    ids=str,
)
def test_tokens_come_with_their_probabilities(spread, limits):
    probs = probabilities(spread)
    chances, tokens = by_a_sort(probs, **limits), drawn(probs, DRAWS, **limits)
    assert chances[tokens].all()
    # Pooled by rank, by place in the vocabulary and by lane, since most tokens are each too rare to count.
    ids, ranks = torch.arange(VOCAB), probs.argsort(descending=True, stable=True).argsort()
    for pools in ((ranks + 1).log2().mul(2).long(), ids * 8 // VOCAB, ids // 256 % 8):
        expected = dict(enumerate(pools.bincount(chances).tolist()))
        assert chance_of(Counter(pools[tokens].tolist()), expected) > 1e-4


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("limits", [(20, 0.8, 0.0), (NO_TOP_K, 0.3, 0.0), (50, 0.99, 0.05)], ids=str)
def test_the_oracle_combines_the_limits_as_sglang_does(limits):
    from sglang.srt.layers.sampler import top_k_top_p_min_p_filter_sorted_probs_torch as truncate

    ranked, tokens = probabilities(4).double()[None].sort(descending=True, stable=True)
    truncate(ranked, *(torch.tensor([limit]) for limit in limits), True)
    assert torch.allclose(by_a_sort(probabilities(4), *limits)[tokens], ranked / ranked.sum())


@pytest.mark.parametrize("limits", [{"top_k": 1}, {"top_p": 1e-6}, {"top_k": 0}, {"top_p": -1}], ids=str)
def test_the_narrowest_limits_give_the_first_of_the_likeliest_tokens(limits):
    probs = torch.zeros(600).index_fill(0, torch.tensor([300, 301, 599]), 1 / 3)
    assert drawn(probs, 4, **limits) == [300] * 4


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_broken_row_still_gives_a_token(value):
    assert all(0 <= token < 300 for token in drawn(torch.full((300,), float(value)), 2, top_k=5, top_p=0.9))


def test_a_token_follows_from_its_seed_and_position_alone():
    seeds, positions = torch.tensor([[7, 7, 7, 2**40 + 7, -7], [3, 3, 4, 3, 3]], device=DEVICE)
    first, *others = drawn(probabilities(0.1), 5, top_p=0.9, seeds=seeds, positions=positions)
    assert [token == first for token in others] == [True, False, False, False]

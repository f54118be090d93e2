"""Speculation must emit tokens with the target model's probabilities, through SGLang's own verify step on ROCm."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.rehearsal.chances import chance_of, truncated
from tests.support import DEVICE, ROOT, doubled, slow

# (each node's token, its parent). The root is the last token that was accepted.
CHAIN = [3, 1, 2], [-1, 0, 1]
TREE = [3, 1, 2, 0, 3], [-1, 0, 0, 1, 1]
# As the n-gram matcher fills a draft that it has too few matches for.
PADDED = [3, 1, 0, 0], [-1, 0, 0, 0]
# For each node.
LOGITS = [[0.0, 0.6, 0.3, -0.4], [0.5, -0.3, 0.9, 0.1], [-0.2, 0.4, 0.0, 0.8], [0.7, 0.0, -0.5, 0.2], [0, 1, 2, 0.5]]
DRAWS = 150 if DEVICE == "cpu" else 20_000
WARM = {"temperature": 0.8}


@pytest.fixture(scope="module")
def sglang():
    env = os.environ | doubled(REHEARSE_ARCH="gfx1100", SGLANG_AMD_LAYERS="1")
    command = [sys.executable, "-m", "tests.rehearsal.verify_steps"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=ROOT
    ) as steps:

        def call(name, **arguments):
            print(json.dumps([name, arguments]), file=steps.stdin, flush=True)
            return json.loads(steps.stdout.readline())

        yield call


def exact(tokens, parents, probs, node=0):
    """What a step emits -> its probability. A step goes on for as long as the target's tokens were drafted."""
    outcomes = {}
    for token, chance in enumerate(probs[node].tolist()):
        child = next((at for at, pair in enumerate(zip(tokens, parents, strict=True)) if pair == (token, node)), None)
        rests = {(): 1} if child is None else exact(tokens, parents, probs, child)
        outcomes |= {(token, *rest): chance * rest_chance for rest, rest_chance in rests.items()}
    return outcomes


def emitted(sglang, tree, sampling, draws=DRAWS, **options):
    (tokens, parents), logits = tree, LOGITS[: len(tree[0])]
    steps = sglang("verify", tokens=tokens, parents=parents, logits=logits, draws=draws, sampling=sampling, **options)
    return Counter(map(tuple, steps))


def chance_of_the_counts(sglang, tree, sampling, **options):
    probs = truncated(torch.tensor(LOGITS), **{name: value for name, value in sampling.items() if name != "seeded"})
    return chance_of(emitted(sglang, tree, sampling, **options), exact(*tree, probs))


@pytest.mark.parametrize(
    "tree, sampling, block",
    [
        (PADDED, WARM, False),
        (CHAIN, WARM, True),
        slow(CHAIN, WARM, False),
        slow(TREE, WARM, False),
        slow(TREE, WARM | {"seeded": True}, False),
        slow(TREE, {"temperature": 1.5, "top_k": 2}, False),
        pytest.param(CHAIN, WARM | {"top_p": 0.8}, False, marks=pytest.mark.gpu),
        slow(CHAIN, WARM | {"min_p": 0.4}, False),
        slow(CHAIN, WARM | {"top_k": 3, "top_p": 0.8}, True),
    ],
    ids=["n-gram", "DFlash", "chain", "tree", "seeded", "top-k", "top-p", "min-p", "DFlash, truncated"],
)
def test_tokens_come_with_the_targets_probabilities(sglang, tree, sampling, block):
    assert chance_of_the_counts(sglang, tree, sampling, block=block) > 1e-4


def test_they_do_without_our_sampler_too(sglang):
    assert chance_of_the_counts(sglang, PADDED, WARM, drawn=False) > 1e-4


def test_a_greedy_request_gets_the_likeliest_tokens(sglang):
    assert emitted(sglang, TREE, {"temperature": 1.0, "top_k": 1}, draws=2) == {(1, 2): 2}


def test_a_threshold_for_acceptance_is_still_heeded(sglang):
    assert {step[:2] for step in emitted(sglang, CHAIN, WARM, draws=8, threshold=0.2)} == {(1, 2)}


def test_top_k_sorts_a_few_rows_at_a_time(sglang):
    assert sglang("top_k_in_parts") == {"same": True, "rows": [2, 2, 1], "stock rows": 5}


def test_stock_still_takes_the_argmax(sglang):
    assert chance_of_the_counts(sglang, PADDED, WARM, stock="argmax") < 1e-12
    assert not sglang("stock_has_a_sampler")


def test_stocks_walk_still_favours_an_n_gram_drafts_padding(sglang):
    assert chance_of_the_counts(sglang, PADDED, WARM, stock="walk") < 1e-4

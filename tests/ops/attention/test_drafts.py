"""Extend attention over split prefixes: chains and trees of drafts, and short turns."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_amd_layers import extend_attention
from tests.ops.attention.test_attention import OPTIONS, ROUNDINGS, packed_heads
from tests.support import DEVICE, FP8, HALF, Pool, assert_close, attention_oracle, indptr, randn

TREE = [None, 0, 0, 1, 2, 2, 4]


def ancestors(parents, node):
    return [] if node is None else [*ancestors(parents, parents[node]), node]


def tree_arguments(trees, columns):
    """`columns` come before each request's own, as those of its prefix do in SGLang. They are never read."""
    masks = [
        torch.tensor(
            [
                [False] * more + [other in ancestors(tree, node) for other in range(len(tree))]
                for node in range(len(tree))
            ]
        )
        for tree, more in zip(trees, columns, strict=True)
    ]
    flat = torch.cat([mask.flatten() for mask in masks]).to(DEVICE)
    return {"tree_mask": flat, "tree_indptr": indptr([mask.numel() for mask in masks], torch.int64)}


def check(trees, pool, q_heads, dtype=torch.float16, route="triton", is_tree=True, k_scale=1.0, v_scale=1.0, **options):
    width, scales = len(trees[0]), {"k_scale": k_scale, "v_scale": v_scale}
    shapes = (q_heads, pool.k.shape[2]), pool.k.shape[1:], pool.v.shape[1:]
    q, k, v = (packed_heads(width * len(trees), *shape, dtype) for shape in shapes)
    tree = tree_arguments(trees, pool.indptr.diff().tolist()) if is_tree else {}
    result = extend_attention(
        q, k, v, pool.k, pool.v, indptr([width] * len(trees)), pool.indptr, pool.indices, route=route,
        draft_tokens=width, **tree, **scales, **options,
    )  # fmt: skip
    for request, parents in enumerate(trees):
        for node in range(width):
            path = [request * width + one for one in ancestors(parents, node)]
            keys, values = map(torch.cat, zip(pool.request(request, **scales), (k[path], v[path]), strict=True))
            assert_close(result[path[-1:]], attention_oracle(q[path[-1:]], keys, values, **options), ROUNDINGS)


def chain(width):
    return [None, *range(width - 1)]


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("option", ["window", "cap", "sinks", "all"])
def test_a_tree_whose_window_counts_back_from_each_nodes_depth(route, dtype, option):
    pool = Pool([700, 0, 35], 2, 64, dtype, page=3)
    check([TREE, chain(7), [None, 0, 0, 0, 0, 0, 0]], pool, 6, dtype, route, **OPTIONS[option](6))


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("q_heads, kv_heads, head, width", [(4, 1, 128, 1), (12, 2, 256, 4), (6, 1, 80, 8)])
def test_chains(dtype, q_heads, kv_heads, head, width):
    pool = Pool([17, 1300, 0, 400], kv_heads, head, dtype, page=16)
    check([chain(width)] * 4, pool, q_heads, dtype, is_tree=False, sinks=randn(q_heads) + 5)


def test_a_window_that_is_split():
    check([TREE, TREE], Pool([1500, 690], 1, 32), 2, window=700)


@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_fp8_caches_with_scales(fp8):
    check([TREE, TREE], Pool([900, 5], 1, 128, fp8), 4, k_scale=0.7, v_scale=3.0)


def test_mlas_values_lie_in_its_keys():
    pool = Pool([800, 70], 1, 48)
    pool.v = pool.k[..., :32]
    check([TREE, chain(7)], pool, 4)


@settings(max_examples=6)
@given(st.data())
def test_any_tree_of_the_largest_size(data):
    parents = [None, *(data.draw(st.integers(0, node)) for node in range(31))]
    check([parents], Pool([data.draw(st.integers(500, 700))], 1, 16), 5)


def test_more_requests_than_are_split():
    check([chain(2)] * 70, Pool([600] + [3] * 69, 1, 16), 2, is_tree=False)


def test_tokens_that_pad_a_graph_disturb_nothing():
    pool, (q, k, v) = Pool([900], 1, 32), (randn(9, heads, 32) for heads in (2, 1, 1))
    requests = indptr([5, 0]), torch.cat([pool.indptr, pool.indptr[-1:]]), pool.indices
    result = extend_attention(q, k, v, pool.k, pool.v, *requests, route="triton")
    keys, values = map(torch.cat, zip(pool.request(0), (k[:5], v[:5]), strict=True))
    assert_close(result[:5], attention_oracle(q[:5], keys, values), ROUNDINGS)


@pytest.mark.parametrize(
    "changes",
    [{"draft_tokens": 0}, {"draft_tokens": 33}, {"window": 6}, {"causal": False}, {"tree_indptr": None}],
    ids=str,
)
def test_a_tree_that_is_not_computed_is_refused(changes):
    pool, q = Pool([4], 1, 16), randn(7, 1, 16)
    options = {"draft_tokens": 7, **tree_arguments([TREE], [0])} | changes
    with pytest.raises(ValueError, match="tree"):
        extend_attention(q, q, q, pool.k, pool.v, indptr([7]), pool.indptr, pool.indices, **options)


@pytest.mark.gpu
def test_a_graph_replays_when_lengths_change():
    pool, (q, k, v) = Pool([9000], 8, 128), (randn(12, heads, 128) for heads in (32, 8, 8))
    new, bounds = indptr([4, 4, 4]), indptr([1, 1, 1])

    def attend(route):
        return extend_attention(q, k, v, pool.k, pool.v, new, bounds, pool.indices, draft_tokens=4, route=route)

    attend("triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = attend("triton")
    for lengths in ([8000, 3, 900], [0, 1, 1], [64, 65, 2000]):
        bounds.copy_(indptr(lengths))
        graph.replay()
        assert_close(result, attend("torch").double(), 2 * ROUNDINGS)

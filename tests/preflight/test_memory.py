import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_amd_layers.hardware.targets import card_memory_gib
from sglang_amd_layers.preflight.memory import GIB, Given, Needs, fit, reserve_bytes

SET_BY_THE_USER = {
    "fraction": "mem_fraction_static", "chunk": "chunked_prefill_size", "graph_batch": "cuda_graph_max_bs_decode",
    "requests": "max_running_requests",
}  # fmt: skip
GIVEN = st.builds(
    Given,
    fraction=st.none() | st.floats(0.5, 0.99),
    chunk=st.sampled_from([None, -1, 256, 8192]),
    graph_batch=st.sampled_from([None, 4, 256]),
    requests=st.sampled_from([None, 2, 500]),
    tokens=st.sampled_from([None, 4096]),
)


def fitted(weights_gib, memory_gib, own, **more):
    weights, free = weights_gib * GIB, memory_gib * GIB
    needs = Needs(
        weight_bytes=weights, loading_bytes=weights, linear_bytes=0.9 * weights, linear_elements=0.45 * weights,
        passing_bytes=0, token_bytes=150_000, kv_bytes=2**17, fp8_kv=False, vocab=151936,
        context=40960, q_heads=32, kv_heads=8, tp_size=1, **more,
    )  # fmt: skip

    def tokens_under(budget):
        fraction = budget.get("mem_fraction_static") or own.fraction or 0.7
        return max(0, int((fraction * free - weights) / needs.kv_bytes))

    return needs, fit(needs, own, free, tokens_under, may_choose=True), tokens_under({})


@given(st.floats(0.1, 60), st.floats(4, 64), GIVEN, st.sampled_from([None, 8, 128]))
def test_a_budget_keeps_the_users_flags_and_leaves_room_to_serve(weights_gib, memory_gib, own, graph_batch):
    needs, result, by_default = fitted(weights_gib, memory_gib, own, default_graph_batch=graph_batch)
    assert not [name for name, argument in SET_BY_THE_USER.items() if getattr(own, name) and argument in result.budget]
    assert result.kv_tokens >= by_default and result.fits == (result.kv_tokens >= 1024)
    assert result.fits or "What would fit" in result.why[1]
    if fraction := result.budget.get("mem_fraction_static"):
        chunk = needs.context if own.chunk == -1 else own.chunk or result.budget["chunked_prefill_size"]
        requests = own.requests or result.budget["max_running_requests"]
        assert (1 - fraction) * memory_gib * GIB >= reserve_bytes(needs, chunk, requests)


@given(st.floats(0.1, 60), st.floats(4, 64), st.floats(0, 8))
def test_more_memory_never_stops_a_model_from_fitting(weights_gib, memory_gib, more):
    assert fitted(weights_gib, memory_gib, Given())[1].fits <= fitted(weights_gib, memory_gib + more, Given())[1].fits


def test_sglangs_own_budget_is_kept_where_it_is_enough():
    assert fitted(8, 24, Given(), default_graph_batch=128)[1].budget == {}


def test_on_a_small_card_every_batch_that_may_run_gets_a_graph():
    budget = fitted(5, 16, Given(), default_graph_batch=8)[1].budget
    assert budget["cuda_graph_max_bs_decode"] == budget["max_running_requests"] == 64


@pytest.mark.parametrize("own, graph_batch", [(Given(graph_batch=4), 4), (Given(requests=4), 4), (Given(), None)])
def test_few_graphs_or_none_are_left_alone_where_the_user_asked(own, graph_batch):
    assert fitted(5, 16, own, default_graph_batch=graph_batch)[1].budget == {}


@pytest.mark.parametrize("weights_gib, chunk, requests", [(16, 4096, 64), (18, 2048, 32), (21, 512, 16)])
def test_a_fuller_card_gives_up_requests_before_long_chunks(weights_gib, chunk, requests):
    budget = fitted(weights_gib, 24, Given())[1].budget
    assert (budget["chunked_prefill_size"], budget["max_running_requests"]) == (chunk, requests)


def test_log_probabilities_that_are_not_formed_in_parts_get_room_for_a_whole_chunk():
    in_parts, whole = (fitted(8, 24, Given(), logprob_rows=rows)[0] for rows in (256, None))
    assert reserve_bytes(whole, 4096, 1) - reserve_bytes(in_parts, 4096, 1) >= (4096 - 256) * whole.vocab * 10


@pytest.mark.parametrize(
    "name, gib",
    [("RX 9070 XT", 16), ("amd radeon rx7900xtx", 24), ("MI300X", 192), ("gfx1100", None), ("Strix Halo", None)],
)
def test_a_cards_name_brings_its_memory(name, gib):
    assert card_memory_gib(name) == gib

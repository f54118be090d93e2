import pytest
import torch

from sglang_amd_layers import Machine, decode_attention, explain, extend_attention
from sglang_amd_layers.kernels.attention.heads import cut_head
from sglang_amd_layers.kernels.attention.heuristics import extend_config
from tests.support import DEVICE, FP8, HALF, Pool, assert_close, attention_oracle, indptr, meta, randn

# Probabilities are rounded to 16 bits before they weigh the values, and the output is rounded too.
ROUNDINGS = 2
HEADS = [(2, 2, 32), (3, 1, 80), (8, 2, 128), (8, 1, 96), (20, 1, 64), (2, 1, 256), (2, 1, 8)]
OPTIONS = {
    "A6 scale": lambda heads: {"scale": 1.0},
    "window": lambda heads: {"window": 37},
    "window of one": lambda heads: {"window": 1},
    "window of 2^31": lambda heads: {"window": 2**31},
    "window of 2^40": lambda heads: {"window": 2**40},
    "cap": lambda heads: {"logit_cap": 2.0},
    "sinks": lambda heads: {"sinks": randn(heads, dtype=torch.float32) * 3},
    "all": lambda heads: {"window": 100, "logit_cap": 30.0, "sinks": randn(heads)},
}


def packed_heads(tokens, heads, head, dtype):
    return randn(tokens, heads + 3, head, dtype=dtype)[:, 1 : heads + 1]


def check_decode(q, pool, route, k_scale=1.0, v_scale=1.0, **options):
    result = decode_attention(
        q, pool.k, pool.v, pool.indptr, pool.indices, route=route, k_scale=k_scale, v_scale=v_scale, **options
    )
    for i in range(len(q)):
        expected = attention_oracle(q[i : i + 1], *pool.request(i, k_scale, v_scale), **options)
        assert_close(result[i : i + 1], expected, ROUNDINGS)


def check_extend(new, pool, q_heads, dtype, route, k_scale=1.0, v_scale=1.0, **options):
    shapes = (q_heads, pool.k.shape[2]), pool.k.shape[1:], pool.v.shape[1:]
    q, k, v = (packed_heads(sum(new), *shape, dtype) for shape in shapes)
    indices = indptr(new, torch.int64), pool.indptr, pool.indices
    result = extend_attention(
        q, k, v, pool.k, pool.v, *indices, route=route, k_scale=k_scale, v_scale=v_scale, **options
    )
    for i, (out, query, *fresh) in enumerate(zip(*(x.split(new) for x in (result, q, k, v)), strict=True)):
        keys, values = map(torch.cat, zip(pool.request(i, k_scale, v_scale), fresh, strict=True))
        assert_close(out, attention_oracle(query, keys, values, **options), ROUNDINGS)


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("q_heads, kv_heads, head", HEADS)
def test_a3_a4_any_head_size_and_group_among_nan_slots(route, dtype, q_heads, kv_heads, head):
    pool = Pool([17, 0, 700, 1, 64], kv_heads, head, dtype, page=16)
    check_decode(packed_heads(5, q_heads, head, dtype), pool, route)
    check_extend([5, 150, 3, 0, 33], pool, q_heads, dtype, route)


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("option", OPTIONS)
def test_options(route, dtype, option):
    pool = Pool([500, 0, 36, 38], 2, 64, dtype, page=3, index_dtype=torch.int32)
    check_decode(packed_heads(4, 6, 64, dtype), pool, route, **OPTIONS[option](6))
    check_extend([70, 130, 1, 2], pool, 6, dtype, route, **OPTIONS[option](6))


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_fp8_caches_with_scales(route, dtype, fp8):
    pool = Pool([300, 5], 2, 128, fp8)
    check_decode(packed_heads(2, 8, 128, dtype), pool, route, k_scale=0.7, v_scale=3.0)
    check_extend([9, 40], pool, 8, dtype, route, k_scale=0.7, v_scale=3.0)


@pytest.mark.gpu
def test_a_bfloat16_query_beyond_float16_meets_an_fp8_cache():
    check_decode(
        randn(2, 8, 128, dtype=torch.bfloat16) * 2**20, Pool([300, 5], 2, 128, FP8[0]), "triton", k_scale=2**-20
    )


def test_more_requests_than_one_search_step():
    lengths = torch.randint(0, 4, (300,)).tolist()
    pool = Pool(lengths, 1, 16)
    check_decode(randn(300, 2, 16), pool, "triton")
    check_extend(lengths[::-1], pool, 2, torch.float16, "triton")


@pytest.mark.parametrize("route", ["triton", "torch"])
def test_a5_the_oldest_key_of_the_window_counts(route):
    keys, values = randn(6, 1, 16) * 0, randn(6, 1, 16) * 0
    values[2], values[1] = 100, 1000
    result = decode_attention(
        randn(1, 1, 16), keys, values, indptr([6]), torch.arange(6, device=DEVICE), window=4, route=route
    )
    assert (result == 25).all()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a9_aiter_gets_int32_indices(pretend, index_dtype):
    aiter = pretend("gfx942", aiter="strict")
    pool = Pool([300, 0, 17], 2, 64, index_dtype=index_dtype)
    check_decode(randn(3, 8, 64), pool, None, logit_cap=5.0, k_scale=0.5, v_scale=2.0)
    assert aiter.calls["decode"] == 1


@pytest.mark.parametrize(
    "slots, head, options, version, reason",
    [
        (8401239, 64, {}, "0.1.20", "past AITER's limit, which is 4,194,303 tokens"),
        (3000000, 64, {}, "0.1.12", "past AITER's limit, which is 2,097,151 tokens"),
        *((1000, head, {}, "0.1.20", f"head size {head}") for head in (32, 80, 96)),
        (1000, 128, {"window": 4}, "0.1.20", "windows"),
        (1000, 128, {"sinks": meta(32)}, "0.1.20", "sinks"),
    ],
)
def test_a1_a4_a9_calls_outside_aiters_contract_go_to_ours(slots, head, options, version, reason):
    cache, index = meta(slots, 8, head), meta(5, dtype=torch.int32)
    machine = Machine.for_arch("gfx942", libraries={"aiter": version})
    decision = explain(decode_attention, meta(4, 32, head), cache, cache, index, index, machine=machine, **options)
    assert decision.route == "triton" and reason in decision.rejected["aiter"]


def test_a8_what_is_not_computed_is_refused():
    pool, q = Pool([4], 1, 16), randn(1, 2, 16)
    call = q, pool.k, pool.v, pool.indptr, pool.indices
    with pytest.raises(TypeError, match="alibi_slopes"):
        decode_attention(*call, alibi_slopes=randn(2))
    with pytest.raises(ValueError, match="Flatten a paged cache"):
        decode_attention(q, pool.k[None], pool.v[None], *call[3:])
    with pytest.raises(ValueError, match="one per request"):
        decode_attention(randn(2, 2, 16), *call[1:])
    with pytest.raises(ValueError, match="at least 1"):
        decode_attention(*call, window=0)
    with pytest.raises(ValueError, match="int32 or int64"):
        decode_attention(*call[:4], pool.indices.float())


@pytest.mark.gpu
def test_a_graph_replays_when_lengths_change():
    pool, q = Pool([6000], 8, 128, torch.bfloat16), randn(4, 32, 128, dtype=torch.bfloat16)
    bounds = indptr([1, 1, 1, 1])
    decode_attention(q, pool.k, pool.v, bounds, pool.indices, route="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = decode_attention(q, pool.k, pool.v, bounds, pool.indices, route="triton")
    for lengths in ([5000, 3, 0, 900], [1, 1, 1, 1], [64, 65, 2000, 128]):
        bounds.copy_(indptr(lengths))
        graph.replay()
        for i, (keys, values) in enumerate(
            zip(*(x[: sum(lengths)].split(lengths) for x in pool.request(0)), strict=True)
        ):
            assert_close(result[i : i + 1], attention_oracle(q[i : i + 1], keys, values), ROUNDINGS)


@pytest.mark.gpu(gib=9)
def test_a1_int32_indices_reach_the_end_of_a_pool_past_2_to_the_32():
    cache = torch.empty(8401239, 8, 64, dtype=torch.bfloat16, device=DEVICE)
    tail = cache[-300:].normal_()
    indices = torch.arange(len(cache) - 300, len(cache), dtype=torch.int32, device=DEVICE)
    q, new = randn(1, 16, 64, dtype=torch.bfloat16), tail[:1]
    decoded = decode_attention(q, cache, cache, indptr([300]), indices, route="triton")
    assert_close(decoded, attention_oracle(q, tail, tail), ROUNDINGS)
    extended = extend_attention(q, new, new, cache, cache, indptr([1]), indptr([300]), indices, route="triton")
    assert_close(extended, attention_oracle(q, *2 * [torch.cat([tail, new])]), ROUNDINGS)


@pytest.mark.gpu(gib=18)
def test_a2_scratch_offsets_past_2_to_the_31():
    batch, long = 132_000, 400_000
    q = torch.empty(batch, 64, 256, dtype=torch.bfloat16, device=DEVICE)
    last = q[-1:].normal_()
    cache = randn(100, 4, 256, dtype=torch.bfloat16)
    indices = torch.arange(long, device=DEVICE) % 100
    result = decode_attention(q, cache, cache, indptr([0] * (batch - 1) + [long]), indices, route="triton")
    assert_close(result[-1:], attention_oracle(last, cache, cache), ROUNDINGS)


# (query heads, KV heads, key size, value size, whether a value is the start of its key)
WIDE_HEADS = [
    (16, 1, 576, 512, True), (20, 1, 576, 512, True), (4, 2, 512, 512, False), (2, 2, 192, 128, False),
    (2, 1, 72, 40, False), (2, 1, 320, 320, False), (2, 1, 64, 384, False),
]  # fmt: skip


def with_values_of(pool, size, latent):
    pool.v = pool.k[..., :size] if latent else randn(*pool.k.shape[:2], size).to(pool.k.dtype)
    return pool


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("q_heads, kv_heads, head, value_head, latent", WIDE_HEADS)
def test_wide_and_unequal_heads(route, dtype, q_heads, kv_heads, head, value_head, latent):
    pool = with_values_of(Pool([17, 0, 300], kv_heads, head, dtype, page=16), value_head, latent)
    check_decode(packed_heads(3, q_heads, head, dtype), pool, route)
    check_extend([5, 70, 3], pool, q_heads, dtype, route)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_a_latent_cache_in_fp8(dtype):
    pool = with_values_of(Pool([200, 5], 1, 576, FP8[0]), 512, latent=True)
    check_decode(packed_heads(2, 16, 576, dtype), pool, "triton", k_scale=0.7, v_scale=0.7)
    check_extend([9, 4], pool, 16, dtype, "triton", k_scale=0.7, v_scale=0.7)


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("head", [32, 72, 80])
def test_without_the_causal_mask_every_token_is_as_the_last(route, dtype, head):
    pool, new = Pool([0, 20, 0], 2, head, dtype), [300, 64, 1]
    q, k, v = (packed_heads(sum(new), heads, head, dtype) for heads in (4, 2, 2))
    result = extend_attention(
        q, k, v, pool.k, pool.v, indptr(new), pool.indptr, pool.indices, causal=False, route=route
    )
    for i, (out, query, *fresh) in enumerate(zip(*(x.split(new) for x in (result, q, k, v)), strict=True)):
        keys, values = map(torch.cat, zip(pool.request(i), fresh, strict=True))
        assert_close(out, torch.cat([attention_oracle(one, keys, values) for one in query.split(1)]), ROUNDINGS)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_no_part_of_a_value_starts_past_its_end(arch):
    """A part that fits in a row is loaded with no mask."""
    for size in range(16, 513, 16):
        head = cut_head(size, size, extend_config(Machine.for_arch(arch).hardware, size))
        assert 0 <= head.slices * head.parts * head.block_dv - size < head.block_dv


def test_what_has_no_meaning_is_refused():
    pool, q = Pool([4], 1, 16), randn(1, 1, 16)
    indices = indptr([1]), pool.indptr, pool.indices
    with pytest.raises(ValueError, match="needs causal=True"):
        extend_attention(q, q, q, pool.k, pool.v, *indices, causal=False, window=2)
    with pytest.raises(ValueError, match=r"v must be .* of shape \(1, 1, 8\)"):
        extend_attention(q, q, q, pool.k, pool.v[..., :8], *indices)

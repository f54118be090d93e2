"""Requests that a server must refuse, for a model with 320 ids and a hidden size of 256."""

from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

ROW = [0.5] * 256
SHORT = {"max_new_tokens": 2, "temperature": 0}
IDS = {"input_ids": [1, 2, 3], "sampling_params": SHORT}
CHAT = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
SCORE = {"model": "default", "query": [1], "items": [[2]], "label_token_ids": [3]}


def _generate(told, **fields):
    return "/generate", IDS | fields, told


def _sampling(told, **options):
    return _generate(told, sampling_params=SHORT | options)


def _embeds(told, rows, **fields):
    return "/generate", {"input_embeds": rows, "sampling_params": SHORT} | fields, told


def _vertex(told, sampling=(), **fields):
    """This endpoint hands its parameters on with no check of their types."""
    parameters = {"sampling_params": SHORT | dict(sampling)} | fields
    return "/vertex_generate", {"instances": [{"text": "Hi"}], "parameters": parameters}, told


def _with_an_id(token):
    told = f"token id {token}"
    return [
        _generate(told, input_ids=[1, token]),
        _generate(told, input_ids=[[1], [token]]),
        _generate(told, input_ids=[token], session_params={"id": "any"}),
        _generate(told, return_logprob=True, token_ids_logprob=[token]),
        _sampling(told, stop_token_ids=[token]),
        _sampling("logit_bias", logit_bias={token: 1}),
        ("/v1/completions", {"model": "default", "prompt": [token], "max_tokens": 2}, told),
        ("/v1/completions", {"model": "default", "prompt": [[1], [token]], "max_tokens": 2, "n": 2}, told),
        ("/v1/chat/completions", CHAT | {"input_ids": [token]}, told),
        ("/v1/score", SCORE | {"query": [token]}, told),
        ("/v1/score", SCORE | {"items": [[token]]}, told),
        ("/v1/score", SCORE | {"label_token_ids": [token]}, "label_token_ids" if token < 0 else "320"),
        ("/vertex_generate", {"instances": [{"input_ids": [token]}]}, told),
    ]


# (path, body, what the refusal must say)
REFUSED = [
    *_with_an_id(320),
    *_with_an_id(-1),
    ("/v1/completions", {"model": "default", "prompt": [2**63]}, "too large"),
    _generate("no tokens", input_ids=[[]]),
    _embeds("empty", []),
    *(_embeds("a row of 256", rows) for rows in ([[1.0]], [ROW, ROW[:5]], [ROW + ROW], [[ROW], [ROW[:3]]], [[[]]])),
    _embeds("not finite", [[1e30] * 256]),
    _embeds("A session keeps", [ROW], session_params={"id": "any"}),
    _generate("top_logprobs", return_logprob=True, top_logprobs_num=10**9),
    _generate(
        "the limit is", return_logprob=True, token_ids_logprob=[1] * 10_000, sampling_params={"max_new_tokens": 4000}
    ),
    *(_generate("logprob_start_len", return_logprob=True, logprob_start_len=start) for start in (-2, 9, [])),
    *(_sampling("", **{name: value}) for name in ("temperature", "top_p", "min_p") for value in (nan, inf)),
    _generate("return_hidden_states", return_hidden_states=[]),
    _generate("lora_id", lora_id=["x"]),
    _generate("lora_id", lora_id="x"),
    _generate("needs a GPU", bidir_prefix_len=2),
    _generate("positions in the prompt", multi_item_delimiter_indices=[7]),
    _generate("id has the wrong type", session_params={"id": [1]}),
    _generate("offset has the wrong type", session_params={"id": "any", "offset": "x"}),
    _vertex("max_new_tokens", {"max_new_tokens": 1.5}),
    _vertex("json_schema", {"json_schema": {"type": "object"}}),
    _vertex("skip_special_tokens", {"skip_special_tokens": 1.5}),
    _vertex("is_normalized", {"is_normalized": True, "top_k": 5}),
    _vertex("received_time", received_time="x"),
]


def embeddings_among_text(server, headers=None):
    """What input_embeds give alone, and while prompts in many chunks are under way."""
    embedded = {"input_embeds": [ROW] * 3, "sampling_params": SHORT}

    def generate(body):
        return server.post("/generate", headers, **body).json()["output_ids"]

    alone = generate(embedded)
    with ThreadPoolExecutor(8) as pool:
        return alone, list(pool.map(generate, [IDS | {"input_ids": [7] * 300}, embedded] * 4))[1::2]

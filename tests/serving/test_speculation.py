"""--speculate through the real server on the CPU, where Triton's interpreter runs the kernels."""

import re
from contextlib import contextmanager

import pytest
import requests

from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import speculating
from tests.servers import ON_THE_CPU, serve, token_prompts
from tests.serving.test_quantized import STRICT
from tests.speculating import assert_greedy_is_right, assert_sampled_as_without_drafts, generate, tokens_a_step
from tests.support import doubled

pytestmark = ON_THE_CPU
# So few that a text soon repeats itself.
VOCABULARY = 16
SIZES = {"vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1, "num_attention_heads": 2, "num_key_value_heads": 1}
PROMPTS = token_prompts(9, 60, vocabulary=VOCABULARY)


@contextmanager
def speculate(model, folder, *flags, **variables):
    flags = "--speculate", "--dtype", "float16", "--max-running-requests", "2", "--decode-log-interval", "2", *flags
    quick = "--skip-server-warmup", "--skip-tokenizer-init", "--max-total-tokens", "2048"
    env = doubled(INTERPRET_HYBRIDS="1", **{"EVERY_DRAFT_LENGTH": "1"} | variables) | STRICT
    with serve(model, *flags, *quick, log=folder / "server.log", env=env) as server:
        yield server


def accepted_lengths(server):
    return [float(length) for length in re.findall(r"accept len: ([\d.]+)", server.log.read_text())]


def check(server, model, cached=60, accepted=2):
    reference = load_reference(model)
    _, longer = assert_greedy_is_right(server, reference, PROMPTS, 14)
    assert_greedy_is_right(server, reference, [longer.tokens], 5, cached)
    assert max(accepted_lengths(server)) >= accepted
    assert_sampled_as_without_drafts(server, reference, PROMPTS, 10)


def test_a_dense_model_looks_up_n_grams(tmp_path):
    model = speculating.predictable(tmp_path, **SIZES).save()
    with speculate(model, tmp_path, "--enable-metrics") as server:
        check(server, model)
        speculating.assert_greedy_tokens(server, load_reference(model), PROMPTS[:1], 12, penalty=0.4)
        assert server.routes()["extend_attention"] == {"triton"}
        assert re.search(r"^sglang:spec_accept_length\S* [1-9]", requests.get(f"{server.url}/metrics").text, re.M)
    assert "Drafts come from n-grams" in server.log.read_text()


SAVING_STATES = "--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", "64"


def test_a_hybrid_drafts_with_its_mtp_layer_in_4_bits(tmp_path):
    model = speculating.with_mtp(tmp_path, **SIZES)
    with speculate(model, tmp_path, *SAVING_STATES) as server:
        # The state that the second turn begins with was saved in the middle of a draft.
        check(server, model, cached=64)
        sites = server.ranks()[0]["sites"]
    assert {site["op"] for site in sites if site["layer"] in ("lm_head", "fc")} == {"int_linear"}
    assert "Drafts come from the checkpoint's MTP layer" in server.log.read_text()


@pytest.mark.full
def test_a_hybrid_looks_up_n_grams(tmp_path):
    model = speculating.predictable(tmp_path, "qwen3_5", **SIZES).save()
    with speculate(model, tmp_path, *SAVING_STATES) as server:
        check(server, model, cached=64)


@pytest.mark.full
@pytest.mark.parametrize("breadth", [1, 2])
def test_eagle3(tmp_path, breadth):
    target = speculating.predictable(tmp_path, "llama", num_hidden_layers=7, **SIZES)
    model, flags = target.save(), ["--speculative-draft-model-path", speculating.eagle3_for(target, tmp_path)]
    if breadth > 1:
        flags += ["--speculative-num-steps=3", "--speculative-eagle-topk=2", "--speculative-num-draft-tokens=6"]
    with speculate(model, tmp_path, *flags) as server:
        # This draft is often wrong, and a chain's steps without drafts count too.
        check(server, model, accepted=1.5)
        assert server.routes()["extend_attention"] == {"triton"}


@pytest.mark.full
def test_a_draft_model_on_two_ranks_which_agree_on_each_length(tmp_path):
    model = speculating.predictable(tmp_path, **SIZES | {"num_key_value_heads": 2}).save()
    flags = "--speculative-draft-model-path", model, "--tp-size", "2"
    with speculate(model, tmp_path, *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1", EVERY_DRAFT_LENGTH="") as server:
        assert tokens_a_step(generate(server, PROMPTS[1:], 13, temperature=0)) > 2
        assert_greedy_is_right(server, load_reference(model), PROMPTS[:1], 50)
    assert "steps 3 -> 1" in server.log.read_text()

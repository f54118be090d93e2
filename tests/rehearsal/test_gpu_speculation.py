"""Each speculative algorithm samples as its target does, through the real server under the Radeon rehearsal."""

import re
from collections import Counter
from itertools import product
from unittest.mock import patch

import pytest
import torch
import transformers

from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints, speculating
from tests.rehearsal.chances import chance_of, truncated
from tests.rehearsal.test_gpu_replay import CHECKED, SIMULATED, radeon
from tests.servers import token_prompts
from tests.speculating import (
    assert_greedy_is_right,
    assert_greedy_tokens,
    assert_sampled_as_without_drafts,
    generate,
    tokens_a_step,
)

pytestmark = SIMULATED
# So few that every continuation has an exact probability, and that a draft with dummy weights is often right.
VOCABULARY = 16
SIZES = {"vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1}
PROMPT, DRAWS = [3, 9, 4, 4, 12, 7, 3, 9], 1200


def steps(depth, breadth, tokens):
    return [
        "--speculative-num-steps", str(depth), "--speculative-eagle-topk", str(breadth),
        "--speculative-num-draft-tokens", str(tokens),
    ]  # fmt: skip


def dummy_draft(folder, config, architecture):
    config.architectures, config.dtype = [architecture], "float16"
    config.save_pretrained(folder)
    return ["--speculative-draft-model-path", str(folder), "--speculative-draft-load-format", "dummy"]


def n_gram(folder):
    return checkpoints.seeded(folder / "model", **SIZES), ["NGRAM"]


def standalone_and_deterministic(folder):
    model = checkpoints.seeded(folder / "model", **SIZES)
    draft = ["--speculative-draft-model-path", model]
    return model, ["STANDALONE", *draft, *steps(3, 1, 4), "--enable-deterministic-inference"]


def eagle3_tree(folder):
    model = checkpoints.seeded(folder / "model", "llama", num_hidden_layers=8, **SIZES)
    config = transformers.LlamaConfig(**checkpoints.SMALL | SIZES | {"num_hidden_layers": 1}, draft_vocab_size=None)
    return model, ["EAGLE3", *dummy_draft(folder / "draft", config, "LlamaForCausalLMEagle3"), *steps(3, 4, 8)]


def mtp(folder, *flags):
    model = checkpoints.seeded(folder / "model", "qwen3_5", mtp_num_hidden_layers=1, **SIZES)
    return model, ["NEXTN", "--speculative-draft-load-format", "dummy", *flags]


def mtp_chain(folder):
    return mtp(folder, *steps(3, 1, 4))


def mtp_with_experts(folder):
    model = checkpoints.seeded(folder / "model", "qwen3_5_moe", mtp_num_hidden_layers=1, **SIZES)
    return model, ["NEXTN", "--speculative-draft-load-format", "dummy", "--speculate"]


def mtp_with_mla(folder):
    return speculating.with_nextn(folder, **SIZES), ["NEXTN", "--speculate"]


def mtp_tree_with_a_token_map(folder):
    torch.save(list(range(0, VOCABULARY, 2)), folder / "tokens.pt")
    return mtp(folder, *steps(2, 2, 4), "--speculative-token-map", str(folder / "tokens.pt"))


# SGLang's masked attention takes half a minute to compile for each graph, at the published head of 512.
@patch.dict(checkpoints.GEMMA4, head_dim=64, global_head_dim=128)
@patch.dict(checkpoints.PUBLISHED_KEYS["gemma4"], global_head_dim=128)
def gemma4_drafter(folder):
    model = checkpoints.seeded(folder / "model", "gemma4", **SIZES)
    text = checkpoints.CONFIGS["gemma4"](**checkpoints.SMALL | SIZES, vocab_size_per_layer_input=0)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=text.hidden_size)
    draft = dummy_draft(folder / "draft", config, "Gemma4AssistantForCausalLM")
    checkpoints.change_config(folder / "draft", text_config=text.to_dict() | checkpoints.PUBLISHED_KEYS["gemma4"])
    return model, ["NEXTN", *draft, *steps(3, 1, 4)]


def dflash(folder):
    model = checkpoints.seeded(folder / "model", num_hidden_layers=4, **SIZES)
    own = {"block_size": 4, "num_target_layers": 4, "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 2]}}
    config = transformers.Qwen3Config(**checkpoints.SMALL | SIZES | own)
    return model, ["DFLASH", *dummy_draft(folder / "draft", config, "DFlashDraftModel")]


@torch.no_grad()
def exact_pairs(reference, **sampling):
    """The probabilities of the second and third token, and of the third and fourth. The first comes from prefill."""
    starts = torch.tensor([PROMPT + list(start) for start in product(range(VOCABULARY), repeat=3)], device="cuda")
    logits = torch.cat([reference(part, use_cache=False).logits[:, -4:].cpu() for part in starts.split(256)])
    probs = truncated(logits, **sampling)
    of_starts = probs[:, :3].gather(2, starts[:, -3:, None].cpu()).prod(1)
    joint = (of_starts * probs[:, 3]).view(4 * [VOCABULARY])
    pairs = list(product(range(VOCABULARY), repeat=2))
    return [dict(zip(pairs, joint.sum(others).flatten().tolist(), strict=True)) for others in ((0, 3), (0, 1))]


def assert_the_targets_probabilities(server, reference):
    for sampling in ({"temperature": 1.5}, {"temperature": 2.0, "top_k": 12, "top_p": 0.98}):
        replies = generate(server, [PROMPT] * DRAWS, 4, **sampling)
        counts = [Counter(tuple(reply["output_ids"][at : at + 2]) for reply in replies) for at in (1, 2)]
        chances = list(map(chance_of, counts, exact_pairs(reference, **sampling)))
        print(f"{server.log.parent.name}, {sampling}: p-values {chances}, {tokens_a_step(replies):.2f} tokens a step")
        assert min(chances) > 1e-5
        assert 1 < tokens_a_step(replies) < 3


@pytest.mark.parametrize(
    "algorithm",
    [
        n_gram, standalone_and_deterministic, eagle3_tree, mtp_chain, mtp_with_experts, mtp_with_mla,
        mtp_tree_with_a_token_map, gemma4_drafter, dflash,
    ],
)  # fmt: skip
def test_tokens_come_with_the_targets_probabilities(tmp_path, algorithm):
    model, flags = algorithm(tmp_path)
    flags = ["--speculative-algorithm", *flags, "--skip-tokenizer-init", "--random-seed", "0"]
    with radeon(model, *flags, folder=tmp_path, running=32, graphs=(1, 32)) as server:
        assert_the_targets_probabilities(server, load_reference(model).cuda())
    assert CHECKED in server.log.read_text()


def by_mtp(folder):
    return speculating.with_mtp(folder, **SIZES, **checkpoints.GATED), []


def by_eagle3(folder):
    target = speculating.predictable(folder, "llama", num_hidden_layers=7, **SIZES)
    return target.save(), ["--speculative-draft-model-path", speculating.eagle3_for(target, folder)]


def by_an_eagle3_tree(folder):
    model, flags = by_eagle3(folder)
    return model, [*flags, *steps(3, 4, 8)]


def by_a_draft_model(folder):
    model = speculating.predictable(folder, **SIZES).save()
    return model, ["--speculative-draft-model-path", model]


def by_n_grams(family, *flags, **sizes):
    def build(folder):
        return speculating.predictable(folder, family, **SIZES | sizes).save(), list(flags)

    return pytest.param(build, id=f"by_n_grams_{family}")


@pytest.mark.parametrize(
    "method",
    [
        by_mtp, by_eagle3, by_an_eagle3_tree, by_a_draft_model, by_n_grams("qwen3"), by_n_grams("qwen3_5"),
        by_n_grams("gemma3", "--page-size", "16"),
        by_n_grams("glm4_moe_lite", num_experts_per_tok=6),
    ],
)  # fmt: skip
def test_one_flag_changes_no_token(tmp_path, method):
    """With graphs of every length, a prefix that is split, and a second turn that finds the first one's state."""
    model, flags = method(tmp_path)
    flags = "--speculate", *flags, "--skip-tokenizer-init", "--dtype", "float16", "--decode-log-interval", "1"
    prompts, reference = token_prompts(5, 250, 1500, vocabulary=VOCABULARY), load_reference(model).cuda()
    options = {"running": 32, "graphs": (1, 2, 4, 32), "EVERY_DRAFT_LENGTH": "1", "SGLANG_AMD_LAYERS_STRICT": "1"}
    with radeon(model, *flags, folder=tmp_path, **options) as server:
        assert_greedy_is_right(server, reference, prompts, 40)
        replies = assert_greedy_tokens(server, reference, prompts[1:], 300)
        second_turns = [prompt + reply["output_ids"] for prompt, reply in zip(prompts[1:], replies, strict=True)]
        assert_greedy_is_right(server, reference, second_turns, 40, cached=512)
        assert tokens_a_step(assert_greedy_tokens(server, reference, prompts[:1], 200)) > 1.3
        for some in (prompts, prompts[1:2]):
            assert_greedy_tokens(server, reference, some, 40, penalty=0.4)
        assert_sampled_as_without_drafts(server, reference, prompts, 40)
        assert_the_targets_probabilities(server, reference)
        assert server.routes()["extend_attention"] == {"triton"}
    log = server.log.read_text()
    assert CHECKED in log and not re.search("Decode batch.*graph: False", log)
    assert "Capture draft extend CUDA graph end" in log or "n-grams" in log
    assert ("steps are replayed whole" in log) == (method is not by_an_eagle3_tree)
    assert "could not be" not in log and "eagerly, " not in log

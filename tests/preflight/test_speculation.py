"""What --speculate chooses, and what the verdict makes of a draft."""

import re

import pytest

from benchmark.common import QWEN3_5_27B
from benchmark.serving.workload import write_dummy_model, write_eagle3_draft
from tests import checkpoints, configs, speculating
from tests.preflight.test_verdict import explain
from tests.servers import in_process

pytestmark = pytest.mark.usefixtures("forked_describer")
CARD = "RX 7900 XTX"


def told(answer):
    return " ".join(answer["verdict"]["why"])


def test_a_27b_model_has_room_for_its_mtp_layer_and_a_long_context(tmp_path):
    model = write_dummy_model(tmp_path / "model", awq=True, shapes=QWEN3_5_27B)
    plain, drafting = (explain(model, CARD, *flags) for flags in ([], ["--speculate"]))
    tokens = drafting["verdict"]["kv_tokens"]
    # A server has come within a tenth of the verdict.
    assert tokens * 0.9 >= 32768
    # One layer and 65,536 rows of the head in 4 bits. A second embedding and head would be 4.7 GiB.
    assert 0.3 < drafting["verdict"]["weights_gib"] - plain["verdict"]["weights_gib"] < 0.45
    assert "With --speculate" in told(plain) and f"{tokens:,} tokens" in told(plain)
    assert "the checkpoint's MTP layer" in told(drafting) and "With --speculate" not in told(drafting)


def test_a_draft_models_weights_and_cache_are_counted(tmp_path):
    model, draft = configs.write(tmp_path / "model", "Llama-3.2-3B"), configs.write(tmp_path / "draft", "Llama-3.2-3B")
    plain = explain(model, CARD)["verdict"]
    drafting = explain(model, CARD, "--speculate", "--speculative-draft-model-path", draft)
    assert "(STANDALONE)" in told(drafting)
    assert drafting["verdict"]["weights_gib"] == pytest.approx(2 * plain["weights_gib"], rel=0.01)
    assert drafting["verdict"]["kv_tokens"] < plain["kv_tokens"] / 2


def test_a_named_draft_is_told_by_its_architecture(tmp_path):
    model, draft = write_dummy_model(tmp_path / "model", awq=True), write_eagle3_draft(tmp_path / "draft")
    answer = explain(model, CARD, "--speculate", "--speculative-draft-model-path", draft)
    assert "(EAGLE3), at whichever length proves fastest" in told(answer)
    assert "draft attention, drafts of 8" in {layer["name"] for layer in answer["layers"]}


@pytest.mark.parametrize("model", ["GLM-4.7-Flash", "Qwen3-Next"])
def test_an_mtp_layer_may_have_experts(tmp_path, model):
    answer = explain(configs.write(tmp_path, model, num_nextn_predict_layers=1), "gfx1201", "--speculate")
    assert "the checkpoint's MTP layer" in told(answer)
    assert "draft MoE experts" in {layer["name"] for layer in answer["layers"]}


def test_an_mtp_layer_that_only_the_config_has_is_not_used(tmp_path):
    model = speculating.predictable(tmp_path, "qwen3_5", mtp_num_hidden_layers=1, **checkpoints.GATED).save()
    assert "Drafts come from n-grams" in told(explain(model, CARD, "--speculate"))


def test_a_length_that_the_user_gives_is_kept(tmp_path):
    model = configs.write(tmp_path, "Qwen3.5-text", mtp_num_hidden_layers=1)
    length = "--speculative-num-steps", "2", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "3"
    shown = in_process("serve", model, "--dry-run", "--arch", CARD, "--speculate", *length).stdout
    assert "MTP layer (NEXTN)." in shown and set(re.findall(r"drafts of (\d+)", shown)) == {"3"}

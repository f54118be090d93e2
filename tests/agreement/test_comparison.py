"""The comparison itself: it passes sound models, finds planted faults, and the sweep's results still hold."""

from functools import partial

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sglang_amd_layers.agreement.coverage import SWEPT
from sglang_amd_layers.agreement.result import AGREES, DIFFERS, NOT_COMPARED
from tests.agreement import planted, sweep, table
from tests.agreement.cases import DEFAULT, FULL, SLIDING, base, cases_of
from tests.configs import MODELS
from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
RESULTS = sweep.stored()


@pytest.fixture(scope="module")
def call():
    with sweep.comparing() as call:
        yield call


@pytest.fixture
def compare(call):
    return partial(call, sweep.compare_config)


@pytest.mark.parametrize("model", ["Qwen3-8B", "Qwen3-30B-A3B", "Qwen3-Next", "GLM-4.7-Flash", "gpt-oss-20b"])
def test_a_published_config_agrees(compare, model):
    found = compare(MODELS[model])
    assert found.status == AGREES and 0 < found.error < 1e-4, found


@pytest.mark.parametrize(
    "fault, architecture, where",
    [
        (planted.window_one_too_long, "MistralForCausalLM", "from position 12 of a prefill, before layer 0's mlp"),
        (planted.dropped_bias, "Qwen2ForCausalLM", "from position 0 of a prefill, before layer 1's mlp"),
        (planted.gain_of_one_plus_the_weight, "LlamaForCausalLM", "of a prefill, before layer 1's mlp"),
        (planted.another_epsilon, "LlamaForCausalLM", "of a prefill, before layer 0's self_attn"),
        (planted.rope_length_doubled, "GptOssForCausalLM", "from position 1 of a prefill, before layer 0's mlp"),
        (planted.no_routing_factor, "ExaoneMoeForCausalLM", "from position 0 of a prefill, before layer 2's self_attn"),
        (planted.decode_one_position_late, "LlamaForCausalLM", "from position 45 of decode after a prefill"),
        (partial(planted.prefix_forgotten, 64), "LlamaForCausalLM", "from position 64 of a prefill in chunks"),
        (partial(planted.prefix_forgotten, 94), "LlamaForCausalLM", "of a prefill after a cached prefix"),
        (planted.positions_run_on, "GPT2LMHeadModel", "of a mixed batch"),
    ],
)
def test_a_planted_fault_is_found_and_placed(compare, fault, architecture, where):
    found = compare(base(architecture), fault)
    assert found.status == DIFFERS and found.why.endswith(where), found


@pytest.mark.parametrize(
    "model, changes, position",
    [("Devstral-Small-2", {}, 32), ("StarCoder2-3B", {"sliding_window": 4096}, 12), ("Mistral-7B-v0.1", {}, 12)],
)
def test_a_model_that_sglang_gets_wrong_past_a_length_is_mended(compare, model, changes, position):
    config = MODELS[model] | changes
    assert compare(config).status == AGREES
    assert f"from position {position} of a prefill" in compare(config, sweep.without_the_repairs).why


@pytest.mark.full
@pytest.mark.parametrize("family", ["Mixtral", "Ministral3", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"])
def test_sglang_still_leaves_these_windows_out(compare, family):
    config = cases_of(f"{family}ForCausalLM")["a window"]
    assert compare(config, sweep.without_the_repairs).status != AGREES


def test_a_window_as_long_as_the_context_keeps_its_pool(compare):
    """As Ministral 8B's."""
    layers = {"layer_types": 16 * [FULL, SLIDING], "sliding_window": 32768, "head_dim": 128}
    assert compare(MODELS["Mistral-7B-v0.1"] | layers).status == AGREES


@pytest.mark.parametrize(
    "changes, why",
    [
        ({"model_type": "unheard_of"}, "no miniature can be made of it"),
        ({"hidden_act": "unheard_of"}, "transformers cannot build its miniature"),
        ({"hidden_act": "relu"}, "SGLang cannot run its miniature"),
        ({"head_dim": 2**20}, "transformers cannot build its miniature"),
    ],
)
def test_what_cannot_be_compared_says_why(compare, changes, why):
    found = compare(base("LlamaForCausalLM") | changes)
    assert found.status == NOT_COMPARED and found.why.startswith(why), found


def test_a_checkpoints_own_code_is_never_run(compare, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), f"{tmp_path}--code.Own")
    assert compare(base("LlamaForCausalLM") | {"auto_map": code}).status == AGREES
    assert not (tmp_path / "ran").exists()


def test_the_sweep_has_every_shared_architecture(call):
    assert call(sweep.shared_architectures) == list(RESULTS)


def test_the_manual_and_the_package_hold_the_sweeps_results():
    assert table.MANUAL.read_text() == table.manual(RESULTS)
    assert SWEPT.read_text() == table.swept(RESULTS)


def test_seventy_causal_architectures_agree_and_each_does_on_a_gpu_too():
    causal = RESULTS.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    assert sum(table.status_of(RESULTS[name]) in (table.VERIFIED, table.REPAIRED) for name in causal) >= 70
    # A user's own comparison is made on the CPU, and would miss that.
    agreeing = {
        device: {name for name, found in RESULTS.items() if found[device][DEFAULT]["status"] == AGREES}
        for device in ("cpu", "gpu")
    }
    assert agreeing["cpu"] <= agreeing["gpu"]


@pytest.mark.full
@pytest.mark.parametrize("architecture", RESULTS)
def test_the_sweep_finds_what_is_stored(call, architecture):
    """If one is no longer repaired, SGLang has mended it: take its row out of `layers/architectures`."""

    def outline(cases):
        return {name: [one.get(key) for key in ("status", "is_repaired", "likeness")] for name, one in cases.items()}

    assert outline(call(sweep.compare_cases, architecture)) == outline(RESULTS[architecture]["cpu"])

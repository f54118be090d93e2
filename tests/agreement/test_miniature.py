"""What a miniature keeps of its config, and which configs the sweep covers."""

import copy

import pytest

from sglang_amd_layers.agreement.coverage import known_of
from sglang_amd_layers.agreement.miniature import as_parsed, lengths_in, miniature, text_of
from sglang_amd_layers.agreement.result import AGREES, DUE, NOT_COMPARED
from tests.agreement.cases import YARN, base
from tests.configs import FORMATS, MODELS


@pytest.mark.parametrize("model", MODELS)
def test_it_keeps_every_flag_scale_and_activation(model):
    given = copy.deepcopy(MODELS[model])
    whole, small = (text_of(as_parsed(config)) for config in (given, miniature(given)))
    kept = {key: value for key, value in whole.items() if type(value) in (bool, float, str) and "dtype" not in key}
    assert {key: small[key] for key in kept} == kept
    assert given == MODELS[model]


@pytest.mark.parametrize(
    "model, key",
    [("Gemma-3-4B", "layer_types"), ("Nemotron-3-Nano", "layers_block_type"), ("Qwen3-Next", "layer_types")],
)
def test_it_has_a_few_layers_and_one_of_each_kind(model, key):
    whole, small = (text_of(as_parsed(config))[key] for config in (MODELS[model], miniature(MODELS[model])))
    assert set(small) == set(whole) and len(small) <= 6


def test_a_short_prompt_crosses_its_lengths():
    assert lengths_in(MODELS["Devstral-Small-2"]) == {"original_max_position_embeddings": 8192}
    assert lengths_in(miniature(MODELS["Devstral-Small-2"])) == {"original_max_position_embeddings": 32}
    assert lengths_in(miniature(MODELS["Mistral-7B-v0.1"])) == {"sliding_window": 12}
    assert lengths_in(miniature(MODELS["Mistral-7B-v0.1"] | {"sliding_window": 32768})) == {}


@pytest.mark.parametrize(
    "changes",
    [{}, {"quantization_config": FORMATS["awq"]}, {"num_hidden_layers": 64, "rms_norm_eps": 1e-5, "eos_token_id": 7}],
)
def test_the_sweep_covers_other_sizes_constants_and_formats(changes):
    assert known_of(MODELS["Qwen3-8B"] | changes).status == AGREES


@pytest.mark.parametrize(
    "config",
    [
        MODELS["Qwen3-8B"] | {"hidden_act": "gelu"},
        MODELS["Qwen3-8B"] | {"a_new_key": True},
        MODELS["Qwen3-8B"] | {"rope_parameters": YARN | {"attention_factor": 1.1}},
        base("StableLmForCausalLM", use_parallel_residual=True),
        # SGLang passes over one of its constants, so the default's agreement says nothing of others.
        base("OlmoeForCausalLM"),
    ],
)
def test_it_covers_no_other_arithmetic(config):
    assert known_of(config).why == DUE


@pytest.mark.parametrize("changes", [{"architectures": ["Own"]}, {"architectures": None}, {"model_type": "own"}])
def test_a_config_that_transformers_lacks_is_not_compared(changes):
    found = known_of(MODELS["Qwen3-8B"] | changes)
    assert found.status == NOT_COMPARED and found.why != DUE

"""Which integer checkpoints are served, with what sites, and which are refused, from their configs alone."""

import pytest

from sglang_amd_layers.cli.options import description_of, machine_for
from sglang_amd_layers.kernels.quantization.format import WeightFormat
from sglang_amd_layers.settings import STOCK
from tests import configs
from tests.configs import FORMATS

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("forked_describer")]
QUARK_32 = {"weight": FORMATS["quark int4"]["global_quant_config"]["weight"] | {"group_size": 32}}
TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


def described(folder, method, *flags, model="Qwen3-8B", arch="gfx1100", **changes):
    changes = {"num_hidden_layers": 2, "quantization_config": method} | changes
    return description_of(configs.write(folder, model, **changes), list(flags), machine_for(arch, aiter=True))


def compressed(inputs=None, targets=("Linear",), **changes):
    weights = FORMATS["compressed int4"]["config_groups"]["0"]["weights"] | changes
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return FORMATS["compressed int4"] | {"config_groups": {"0": group}}


def transformed(method, *places):
    uses = [{"targets": ["Linear"], "location": place} for place in places]
    return method | {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": uses}}}}


def with_8_bits_for(*targets):
    groups = compressed()["config_groups"] | {"1": compressed(targets=targets, num_bits=8)["config_groups"]["0"]}
    return compressed() | {"config_groups": groups}


def auto_round(**extra_config):
    return FORMATS["auto-round"] | {"extra_config": extra_config}


@pytest.mark.parametrize(
    "method, flags, layer, expected",
    [
        (FORMATS["awq"] | {"lm_head": True}, [], "lm_head", {"n": 151936, "offset": "zero_point"}),
        (FORMATS["awq"] | {"group_size": -1}, ["--tp-size", "2"], "o_proj", {"k": 2048, "group": 0}),
        (FORMATS["gptq"] | {"lm_head": True}, [], "lm_head", {"offset": None, "scale": "float16"}),
        (FORMATS["gptq act-order"] | {"static_groups": True}, ["--tp-size", "2"], "o_proj", {"k": 2048}),
        (
            FORMATS["gptq"] | {"dynamic": {".*down_proj": {"bits": 8, "group_size": 64, "sym": False}}},
            [], "down_proj", {"bits": 8, "group": 64, "offset": "zero_point"},
        ),
        (FORMATS["auto-round"] | {"packing_format": "auto_round", "sym": False}, [], "o_proj",
         {"offset": "zero_point"}),
        (auto_round(**{f".*\\.{part}_proj": {"bits": 8} for part in "qkv"}), [], "qkv_proj", {"bits": 8}),
        (auto_round(lm_head={"bits": 4, "group_size": 32}) | {"packing_format": "auto_round:auto_awq"}, [], "lm_head",
         {"group": 32}),
        (with_8_bits_for(r"re:.*\.[qkv]_proj"), [], "qkv_proj", {"bits": 8}),
        (with_8_bits_for(r"re:.*\.[qkv]_proj"), [], "gate_up_proj", {"bits": 4}),
        (FORMATS["quark int4"] | {"layer_quant_config": {"*.[qkv]_proj": QUARK_32}}, [], "qkv_proj", {"group": 32}),
        (compressed(TOKENS), [], "o_proj", {"bits": 4}),
        (compressed(targets=["Linear", "lm_head"]) | {"ignore": []}, [], "lm_head", {"group": 32}),
        (transformed(compressed(), "weight_input", "weight_output"), [], "o_proj", {"bits": 4}),
        (FORMATS["compressed int8"], ["--quantization", "w8a8_int8"], "o_proj", {"bits": 8, "group": 0}),
    ],
)  # fmt: skip
def test_a_layer_gets_the_site_that_its_settings_give(tmp_path, method, flags, layer, expected):
    description = described(tmp_path, method, *flags)
    assert description.verdict.starts, description.verdict.why
    (site,) = [site for site in description.model.sites if site.layer == layer]
    facts = site.facts | vars(WeightFormat.named(site.facts["format"]))
    assert (site.op, site.stock) == ("int_linear", None) and facts.items() >= expected.items()


@pytest.mark.parametrize(
    "method, flags, message",
    [
        (FORMATS["gptq"] | {"group_size": 16}, [], "groups of 16"),
        (FORMATS["gptq"] | {"group_size": 96}, [], "no whole number of groups of 96. Use a checkpoint"),
        (FORMATS["awq"] | {"group_size": 4096}, ["--tp-size", "2"], "Use a smaller --tp-size"),
        (FORMATS["gptq act-order"], ["--tp-size", "2"], "act-order"),
        (compressed(actorder="group"), ["--tp-size", "2"], "act-order"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, [], "packed as marlin"),
        (FORMATS["auto-round"] | {"bits": 2}, [], "2 bits"),
        (auto_round(**{"model.layers.0.mlp.down_proj": {"bits": 8, "data_type": "fp8"}}), [], "is in fp8"),
        (compressed(num_bits=2), [], "2 bits"),
        (compressed({"num_bits": 8, "type": "int", "strategy": "tensor"}), [], "stored activation scales"),
        (transformed(compressed(), "input", "weight_input"), [], "transforms activations"),
        (transformed(FORMATS["compressed fp8"], "k_cache"), [], "transforms activations"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, [], "sparse-bitmask"),
        (compressed(), ["--quantization", "w8a8_int8"], "Leave --quantization out"),
        (FORMATS["quark int4"] | {"export": {"kv_cache_group": [], "pack_method": "order"}}, [], "packed as order"),
        (FORMATS["quark int4"] | {"algo_config": [{"name": "rotation", "r4": True}]}, [], "rotates activations"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, method, flags, message):
    description = described(tmp_path, method, *flags)
    assert description.certain and not description.verdict.starts and message in description.verdict.why[0]


@pytest.mark.parametrize(
    "model, method, flags, refusal",
    [
        ("DeepSeek-V2-Lite", FORMATS["quark int4"], [], None),
        ("DeepSeek-V2-Lite", compressed(), [], None),
        ("DeepSeek-V2-Lite", FORMATS["compressed int8"], ["--quantization", "w8a8_int8"], None),
        ("GLM-4.7-Flash", compressed(), [], None),
        ("GLM-4.7-Flash", FORMATS["quark int4"], [], "cannot do in Quark INT4"),
    ],
)
def test_mla_takes_the_integers_that_sglang_can_load(tmp_path, model, method, flags, refusal):
    verdict = described(tmp_path, method, *flags, model=model, arch="gfx942", intermediate_size=11008).verdict
    assert verdict.starts == (refusal is None)
    assert refusal in " ".join(verdict.why) if refusal else not verdict.why


@pytest.mark.parametrize(
    "form, dtype, message",
    [
        ("awq", "float16", None),
        ("awq", "bfloat16", "--dtype float16"),
        ("gptq act-order", "float16", "act-order"),
        ("compressed int4", "float16", "CompressedTensorsWNA16"),
        ("compressed fp8 weights", "float16", "16-bit activations"),
    ],
)
def test_with_the_hooks_off_sglangs_own_limits_apply(tmp_path, monkeypatch, form, dtype, message):
    monkeypatch.setenv(STOCK, "int,fp8")
    description = described(tmp_path, FORMATS[form], dtype=dtype)
    if message:
        assert not description.verdict.starts and message in description.verdict.why[0]
    else:
        assert description.verdict.starts and "awq projections" in {site.layer for site in description.model.sites}

"""The verdict reads a checkpoint's headers where it has them, and its config's rules where not."""

import time
from pathlib import Path

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.kernels.quantization.format import WeightFormat
from sglang_amd_layers.preflight.ask import describe
from sglang_amd_layers.preflight.description import Request
from tests import checkpoints, configs
from tests.configs import FORMATS
from tests.damage import Checkpoint

pytestmark = pytest.mark.usefixtures("forked_describer")
KV_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def described(model):
    return describe(Request(str(model), Machine.for_arch("gfx1100"), []))


def integer_sites(description):
    assert description.verdict.starts, description.verdict.why
    sites = (site for site in description.model.sites if site.op == "int_linear")
    return {site.layer: WeightFormat.named(site.facts["format"]).group for site in sites}


@pytest.fixture
def gptq(tmp_path):
    return Checkpoint(checkpoints.seeded(tmp_path / "source"), tmp_path / "model").configure(FORMATS["gptq"])


def test_the_tensors_say_which_layers_are_quantized_and_in_what_groups(gptq):
    gptq.quantize("o_proj", checkpoints.as_gptq).quantize("lm_head", lambda weight: checkpoints.as_gptq(weight, 32))
    assert integer_sites(described(gptq.save())) == {"o_proj": 128, "lm_head": 32}


def test_a_file_that_is_cut_short_is_refused_by_name(gptq):
    path = Path(gptq.save(), "model.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    description = described(path.parent)
    assert description.certain and f"{path} is cut short" in description.verdict.why[0]


def test_a_rule_is_not_matched_against_sglangs_fused_name(tmp_path):
    method = FORMATS["gptq"] | {"dynamic": {r"+:.*qkv_proj": {"group_size": 32}, r"-:.*\.up_proj": {}}}
    sites = integer_sites(described(configs.write(tmp_path, num_hidden_layers=2, quantization_config=method)))
    assert sites == {"qkv_proj": 128, "o_proj": 128, "down_proj": 128}


@pytest.mark.parametrize("model, dtype", [("Qwen3-8B", "bfloat16"), ("Llama-3.2-3B", "float8_e4m3fn")])
def test_the_verdict_names_the_type_of_a_cache_that_the_checkpoint_has_a_scheme_for(tmp_path, model, dtype):
    method = FORMATS["compressed int4"] | {"kv_cache_scheme": KV_SCHEME}
    description = described(configs.write(tmp_path, model, num_hidden_layers=2, quantization_config=method))
    assert f"The KV cache is in {dtype}," in " ".join(description.verdict.why)
    assert {site.facts["kv_dtype"] for site in description.model.sites if site.op == "decode_attention"} == {dtype}


def with_patterns(folder, count):
    dynamic = {rf"+:.*\.{number}\.mlp\.other_{number}": {"bits": 8} for number in range(count)}
    return configs.write(folder, quantization_config=FORMATS["gptq"] | {"dynamic": dynamic})


def test_ten_times_the_patterns_take_less_than_ten_times_as_long(tmp_path):
    seconds = []
    # The first also waits for SGLang's import.
    for count in (0, 96, 960):
        started = time.monotonic()
        assert described(with_patterns(tmp_path, count)).verdict.starts
        seconds.append(time.monotonic() - started)
    assert seconds[2] < 10 * seconds[1]


def test_more_patterns_than_the_limit_are_refused(tmp_path):
    assert "the limit is 4096" in described(with_patterns(tmp_path, 4097)).verdict.why[0]

"""Architectures that did not start, or were wrong past a length, through the real server."""

import json

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints, configs, packing
from tests.agreement.cases import base
from tests.damage import Checkpoint
from tests.loader import loading
from tests.preflight.test_verdict import explain
from tests.servers import ON_THE_CPU, in_process, token_prompts
from tests.serving.test_quantized import on_a_radeon, on_the_cpu
from tests.vision_checkpoints import seeded_with_a_tower

PROMPTS = token_prompts(3, 40, 150)
FORMATS = {
    "16-bit": None,
    "awq": (configs.FORMATS["awq"] | {"group_size": 64}, lambda weight: checkpoints.as_awq(weight, 64)[0]),
    "compressed": (configs.FORMATS["compressed int4"], packing.compressed(packing.integers(32))),
}
SIMULATED = pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")


def stored(folder, family, form):
    if family == "devstral":
        source, layers = seeded_with_a_tower(folder / "source", "mistral3"), r"language_model.*_proj"
    else:
        # Every token takes every expert, so that no near tie adds to the drift.
        source, layers = checkpoints.seeded(folder / "source", family, num_experts_per_tok=6), "_proj"
    if not FORMATS[form]:
        return source
    method, pack = FORMATS[form]
    return Checkpoint(source, folder / "model").configure(method).quantize(layers, pack).save()


@pytest.mark.full
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "family, serving",
    [
        pytest.param("devstral", on_the_cpu, marks=ON_THE_CPU, id="devstral-cpu"),
        pytest.param("devstral", on_a_radeon, marks=SIMULATED, id="devstral-gfx1100"),
        pytest.param("nemotron_h", on_a_radeon, marks=SIMULATED, id="nemotron-gfx1100"),
    ],
)
def test_it_serves_as_transformers_does(tmp_path, family, serving, form):
    model = stored(tmp_path, family, form)
    with serving(model, tmp_path, "--max-total-tokens", "4096", "--max-running-requests", "4") as server:
        assert server.error(load_reference(model), PROMPTS).within(DRIFT_BOUNDS["float16"])
        assert family != "nemotron_h" or server.routes()["experts"] == {"triton"}


@pytest.mark.full
@pytest.mark.parametrize(
    "serving",
    [pytest.param(on_the_cpu, marks=ON_THE_CPU, id="cpu"), pytest.param(on_a_radeon, marks=SIMULATED, id="gfx1100")],
)
def test_starcoder2_keeps_to_its_window(tmp_path, serving):
    model = checkpoints.seeded(tmp_path / "model", "starcoder2", sliding_window=16)
    with serving(model, tmp_path, "--max-total-tokens", "4096", "--max-running-requests", "4") as server:
        assert server.error(load_reference(model), PROMPTS, new_tokens=20).within(DRIFT_BOUNDS["float16"])


@ON_THE_CPU
class TestThroughTheLoader:
    @pytest.fixture(scope="class")
    def load(self):
        with loading() as load:
            yield load

    def assert_agrees(self, loaded, expected, prompts):
        assert not (loaded.crash or loaded.refusal), loaded
        for prompt, found in zip(prompts, loaded.logprobs, strict=True):
            logits = expected(torch.tensor([prompt])).logits[0, -1].detach()
            torch.testing.assert_close(torch.tensor(found), logits.log_softmax(-1), atol=1e-3, rtol=0)

    def test_qwen2_moe_needs_no_interpreter(self, tmp_path, load):
        model = checkpoints.seeded(tmp_path, "qwen2_moe")
        self.assert_agrees(load(model, "--dtype", "float32", prompts=PROMPTS), load_reference(model), PROMPTS)

    @pytest.mark.parametrize(
        "flags, lengths",
        [((), (5, 60)), (("--context-length", "256"), (70, 200)), (("--context-length", "256"), (65,))],
    )
    def test_longrope_has_the_factors_of_its_context(self, tmp_path, load, flags, lengths):
        factors = {"short_factor": [1.5] * 32, "long_factor": [1.0 + index for index in range(32)]}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64} | factors
        model, prompts = checkpoints.seeded(tmp_path, "llama", rope_parameters=rope), token_prompts(*lengths)
        self.assert_agrees(load(model, "--dtype", "float32", *flags, prompts=prompts), load_reference(model), prompts)


@pytest.mark.usefixtures("forked_describer")
class TestTheVerdict:
    def written(self, folder, config):
        (folder / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
        return folder

    def test_llama_4_ends_at_its_attention_chunk(self, tmp_path):
        model = self.written(tmp_path, base("Llama4ForCausalLM", num_hidden_layers=4))
        assert "only up to 8,192 tokens" in explain(model, "gfx1100")["verdict"]["why"][0]
        result = in_process("serve", model, "--dry-run", "--arch", "gfx1100", "--context-length", 8193)
        assert result.exit_code == 2 and "attention_chunk_size" in result.output

    def test_gptq_experts_that_clamp_their_silu_are_refused_by_that(self, tmp_path):
        """As Step 3.5's."""
        layers = {
            "layer_types": ["full_attention"] * 2, "rope_theta": [1e4] * 2, "partial_rotary_factors": [1.0] * 2,
            "swiglu_limits": [0, 7], "swiglu_limits_shared": [0, 0], "moe_layers_enum": "1", "num_hidden_layers": 2,
        }  # fmt: skip
        config = {
            "architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5", "use_head_wise_attn_gate": True,
            "use_moe_router_bias": True, "need_fp32_gate": True, "moe_router_scaling_factor": 3.0,
            "yarn_only_types": [], "quantization_config": configs.FORMATS["gptq"],
        }  # fmt: skip
        (why, *_) = explain(self.written(tmp_path, config | layers), "gfx1100")["verdict"]["why"]
        assert "clamped silu" in why and "marlin" not in why

    @ON_THE_CPU
    def test_mamba_is_refused_on_a_cpu(self, tmp_path):
        assert "Serve it on a GPU" in explain(configs.write(tmp_path, "Nemotron-3-Nano"), None)["verdict"]["why"][0]

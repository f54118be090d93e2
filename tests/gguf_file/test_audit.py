"""A model holds exactly what its GGUF file does, or the start stops: through SGLang's own loader."""

import gguf
import numpy as np
import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests.gguf_models import random_gguf, with_metadata
from tests.loader import loading
from tests.servers import ON_THE_CPU, token_prompts

pytestmark = ON_THE_CPU
F32 = gguf.GGMLQuantizationType.F32


@pytest.fixture(scope="module")
def load():
    with loading() as load:
        yield load


@pytest.fixture
def changed(tmp_path):
    def write(change, model_type="qwen3_moe", **keys):
        return with_metadata(random_gguf(tmp_path / "sound.gguf", model_type), tmp_path / "model.gguf", keys, change)

    return write


def without(name):
    return lambda stored: {key: tensor for key, tensor in stored.items() if key != name}


def replaced(name, change, source=None):
    return lambda stored: stored | {name: (change(stored[source or name][0].copy()), stored[source or name][1])}


def with_an_infinite_scale(blocks):
    blocks.reshape(-1)[:2] = np.array([np.inf], np.float16).view(np.uint8)
    return blocks


FAULTS = {
    "gives the model no model.layers.1.self_attn.k_proj.weight": without("blk.1.attn_k.weight"),
    "gives the model no model.layers.0.self_attn.q_norm.weight": without("blk.0.attn_q_norm.weight"),
    "gives the model no model.layers.1.mlp.experts.up_proj": without("blk.1.ffn_up_exps.weight"),
    "Nothing in the model reads blk.0.other.weight": replaced("blk.0.other.weight", np.copy, "blk.0.attn_k.weight"),
    "Nothing in the model reads blk.2.attn_k.weight": replaced("blk.2.attn_k.weight", np.copy, "blk.0.attn_k.weight"),
    "model.layers.0.self_attn.q_a_proj.weight": replaced("blk.0.attn_q_a.weight", np.copy, "blk.0.attn_k.weight"),
    "blk.0.attn_k.weight (64, 256)": replaced("blk.0.attn_k.weight", lambda rows: rows[:64]),
    "blk.0.ffn_down_exps.weight (3, 256, 256)": replaced("blk.0.ffn_down_exps.weight", lambda stack: stack[:3]),
    "model.norm.weight does not fit": replaced("output_norm.weight", lambda gains: gains[:128]),
    "infinity in blk.1.ffn_gate_exps.weight": replaced("blk.1.ffn_gate_exps.weight", with_an_infinite_scale),
    "infinity in token_embd.weight": replaced("token_embd.weight", with_an_infinite_scale),
    "infinity in model.norm.weight": replaced("output_norm.weight", lambda gains: gains * np.nan),
}


@pytest.mark.parametrize("why", FAULTS)
def test_a_file_that_does_not_add_up_is_refused_by_name(load, changed, why):
    loaded = load(changed(FAULTS[why]))
    assert why in (loaded.refusal or loaded.crash or "served") and not loaded.crash


def test_rows_that_only_add_up_over_q_k_and_v_are_refused(load, changed):
    def moved(stored):
        (queries, type), (keys, _) = stored["blk.0.attn_q.weight"], stored["blk.0.attn_k.weight"]
        return stored | {"blk.0.attn_q.weight": (keys, type), "blk.0.attn_k.weight": (queries, type)}

    assert "blk.0.attn_q.weight (128, 256)" in (load(changed(moved)).refusal or "served")


def in_floats(*names):
    return lambda stored: stored | {name: (gguf.dequantize(*stored[name]), F32) for name in names}


@pytest.mark.parametrize(
    "change, layer, method",
    [
        (without("output.weight"), "lm_head", "GgufLinear"),
        (in_floats("blk.0.attn_k.weight"), "model.layers.0.self_attn.qkv_proj", "UnquantizedLinearMethod"),
        (in_floats("token_embd.weight"), "model.embed_tokens", "UnquantizedEmbeddingMethod"),
        (
            in_floats("blk.0.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"),
            "model.layers.0.mlp.experts",
            "GgufExperts",
        ),
    ],
    ids=["tied", "one shard in floats", "a table in floats", "experts in floats"],
)
def test_any_mix_with_floats_is_served(load, changed, change, layer, method):
    model, (prompt,) = str(changed(change)), token_prompts(12)
    loaded = load(model, "--dtype", "float32", prompts=[prompt])
    assert loaded.methods.get(layer) == method, loaded
    expected = load_reference(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert (torch.tensor(loaded.logprobs[0]) - expected).abs().mean() < DRIFT_BOUNDS["float32"]


@pytest.mark.parametrize("flag, refused", [("--quantization=gguf", False), ("--quantization=fp8", True)])
def test_a_file_is_served_as_it_is_stored(load, tmp_path, flag, refused):
    loaded = load(random_gguf(tmp_path / "model.gguf"), flag, "--load-format=gguf")
    assert not loaded.crash and ("Leave --quantization out" in (loaded.refusal or "")) == refused

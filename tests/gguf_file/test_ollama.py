"""Ollama's converter names some keys and tensors in its own way, and leaves others out."""

import re
import shutil
from dataclasses import replace

import pytest
import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.gguf_file.config import config_of
from sglang_amd_layers.gguf_file.contents import Contents, read_contents
from sglang_amd_layers.gguf_file.header import Stored
from sglang_amd_layers.gguf_file.ollama import in_llama_cpps_terms
from sglang_amd_layers.gguf_file.source import Part, locate
from sglang_amd_layers.gguf_file.tokenizer import stop_tokens, tokenizer_of
from tests import ollama
from tests.checkpoints import change_config, seeded
from tests.damage import Checkpoint
from tests.gguf_models import MODELS, fill_the_tokenizer, random_gguf
from tests.packing import mtp_tensors
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, token_prompts
from tests.serving.test_quantized import STRICT
from tests.support import doubled
from tests.vision_checkpoints import seeded_with_a_tower

_UNSCALED = {"rope_type": "default", "rope_theta": 1e6}
_LLAMA3 = MODELS["llama"][1]["rope_parameters"] | {"original_max_position_embeddings": 8192}
_GEMMA3_1B = {"rope_parameters": MODELS["gemma3"][1]["rope_parameters"] | {"full_attention": _UNSCALED}}
# Ollama knows a Gemma 3 by its number of layers.
_GEMMA3_4B = {"num_hidden_layers": 34, "num_key_value_heads": 4}
# name -> (one of `MODELS`, its other sizes, the family whose tower it has)
CASES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "head_dim": 32}, None),
    "qwen2": ("qwen2", {"rope_parameters": _UNSCALED}, None),
    "mistral3": ("mistral3", {}, None),
    "mistral3 with a tower": ("mistral3", {}, "mistral3"),
    "gemma3 1B": ("gemma3", _GEMMA3_1B | {"num_hidden_layers": 26}, None),
    "gemma3 4B": ("gemma3", _GEMMA3_4B, None),
    "gemma3 4B with a tower": ("gemma3", _GEMMA3_4B, "gemma3"),
    "gemma4": ("gemma4", {}, "gemma4"),
    "gemma4_moe": ("gemma4_moe", {}, "gemma4"),
    "gemma4_shared": ("gemma4_shared", {}, "gemma4"),
    "qwen3_5": ("qwen3_5", {}, "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe", {}, "qwen3_5"),
    "deepseek_v3": ("deepseek_v3", {}, None),
}


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    with ollama.converter(tmp_path_factory.mktemp("ollama")) as convert:
        yield convert


def as_published(config):
    """Ollama reads the keys that transformers wrote before its version 5."""
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    older = {"rope_theta": rope["rope_theta"], "partial_rotary_factor": rope.get("partial_rotary_factor", 1)}
    is_scaled = rope["rope_type"] in ("llama3", "yarn", "linear")
    return config | older | ({"rope_scaling": rope | {"type": rope["rope_type"]}} if is_scaled else {})


def put_beside_a_tower(text, family, folder):
    whole = Checkpoint(seeded_with_a_tower(folder / "tower", family), folder / "whole")
    prefix = "language_model.model." if family in ("gemma3", "mistral3") else "model.language_model."
    mtp = mtp_tensors(text.tensors) if family == "qwen3_5" else {}
    tensors = {re.sub(r"^model\.", prefix, name): one for name, one in text.tensors.items()}
    whole.drop("language_model", "lm_head").tensors |= tensors | mtp
    whole.config["text_config"] = text.config
    shutil.copy(text.folder / "tokenizer.json", whole.folder)
    return whole


def from_ollama(convert, folder, case):
    """The file, and the checkpoint of its text model."""
    name, more, tower = CASES[case]
    family, sizes = MODELS[name]
    source = seeded(folder / "source", family, **sizes | more)
    if name == "deepseek_v3":
        # Ollama does not store the groups of experts, and only a published model's can be known.
        change_config(folder / "source", n_group=1, topk_group=1)
    fill_the_tokenizer(source)
    checkpoint = Checkpoint(source, folder / "text")
    checkpoint.config = as_published(checkpoint.config)
    if tower:
        checkpoint = put_beside_a_tower(checkpoint, tower, folder)
    checkpoint.save()
    return convert(checkpoint.folder), source


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_transformers_computes_the_same_from_the_file(convert, tmp_path, case):
    prompts = torch.tensor(token_prompts(80))
    ours, theirs = (load_reference(one)(prompts).logits for one in from_ollama(convert, tmp_path, case))
    assert (ours - theirs).abs().max() < 1e-3


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("case, dtype", [("qwen3_5", "float16"), ("mistral3 with a tower", "float32")])
def test_a_file_with_a_tower_serves_text(convert, tmp_path, case, dtype):
    path, source = from_ollama(convert, tmp_path, case)
    env = doubled(INTERPRET_HYBRIDS="1") if dtype == "float16" else NO_INTERPRETER
    flags = "--dtype", dtype, "--skip-server-warmup", "--max-running-requests", "2", "--disable-radix-cache"
    with serve(path, *flags, log=tmp_path / "server.log", env=env | STRICT) as server:
        assert server.error(load_reference(source), token_prompts(24)).within(DRIFT_BOUNDS[dtype])


def header(architecture, own=(), **tokenizer):
    """Of a model of four tokens, as we read it."""
    sizes = {"block_count": 2, "embedding_length": 64, "feed_forward_length": 128, "context_length": 4096}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata = {f"{architecture}.{key}": value for key, value in (sizes | dict(own)).items() if value is not None}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    tensors = {"token_embd.weight": Stored("F32", (4, 64), 0)}
    return in_llama_cpps_terms(
        Contents([Part("blob", 0, "")], metadata | {"general.architecture": architecture}, tensors)
    )


def test_mistrals_queries_and_rope_keep_their_scaling():
    yarn = {"type": "yarn", "factor": 8.0, "beta_fast": 4.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    own = {f"rope.scaling.{key}": value for key, value in yarn.items()} | {"rope.scaling_beta": 0.1}
    rope = config_of(file := header("mistral3", own, pre="default"))["rope_parameters"]
    assert rope.items() >= (yarn.items() - {("type", "yarn")}) | {("llama_4_scaling_beta", 0.1)}
    assert file.metadata["tokenizer.ggml.pre"] == "tekken"


@pytest.mark.parametrize(
    "own, scaling",
    [
        (
            {
                "block_count": 26,
                "rope.global.freq_base": 1e6,
                "rope.local.freq_base": 1e4,
                "final_logit_softcapping": 30.0,
            },
            {"rope_type": "default"},
        ),
        (
            {"block_count": 62, "vision.block_count": 27, "attention.layer_norm_rms_epsilon": None},
            {"rope_type": "linear", "factor": 8},
        ),
    ],
    ids=["1B", "27B"],
)
def test_gemma3_has_what_ollama_assumes(own, scaling):
    config = config_of(header("gemma3", own))
    assert config["rope_parameters"]["full_attention"] == {"rope_theta": 1e6} | scaling
    assert (config["rms_norm_eps"], config["final_logit_softcapping"]) == (1e-6, None)


@pytest.mark.parametrize("architecture, split", [("gemma3", "default"), ("gemma4", "gemma4")])
def test_gemmas_text_gains_no_space_and_its_turn_ends(architecture, split):
    tokens = ["a", "\u2581", "\u2581a", "<stop>", "<image>"]
    stored = {"tokens": tokens, "scores": [0.0] * 5, "token_type": [1] * 5, "merges": ["\u2581 a"]}
    file = header(architecture, model="llama", pre=split, eos_token_ids=[3], **stored)
    assert tokenizer_of(file).encode("a a<stop>").ids == [0, 2, 3] and stop_tokens(file) == [3]
    assert tokenizer_of(file).get_vocab_size() == (4 if architecture == "gemma3" else 5)


@pytest.mark.parametrize("layers, experts, groups", [(61, 256, (8, 4)), (60, 160, (8, 3)), (61, 384, (1, 1))])
def test_deepseeks_experts_keep_their_groups(layers, experts, groups):
    own = {"block_count": layers, "expert_count": experts, "expert_used_count": 8, "expert_shared_count": 1}
    own |= {"expert_feed_forward_length": 64, "rope.dimension_count": 64, "attention.kv_lora_rank": 512}
    config = config_of(header("deepseek2", own | {"attention.key_length": 192, "attention.value_length": 128}))
    assert (config["n_group"], config["topk_group"]) == groups


def test_a_hybrid_reads_as_llama_cpps_file_of_it_does(tmp_path):
    plain = read_contents(locate(str(random_gguf(tmp_path / "tiny.gguf", "qwen3_5_text")))[0])
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): one for name, one in plain.tensors.items()}
    tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), plain.tensors["token_embd.weight"])
    keys = {"qwen35.attention.head_count_kv": [0, 2], "qwen35.rope.mrope_interleaved": True}
    assert in_llama_cpps_terms(replace(plain, metadata=plain.metadata | keys, tensors=tensors)) == plain
    assert in_llama_cpps_terms(plain) == plain

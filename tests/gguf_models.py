"""A seeded model of each architecture that is served from GGUF, as llama.cpp converts and quantizes it."""

import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download

from benchmark.random_gguf import write_random_gguf
from tests import llama_cpp
from tests.checkpoints import seeded, seeded_mxfp4
from tests.servers import SMOLLM

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
_LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 6.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_MINISTRAL = _YARN | {
    "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5,
}  # fmt: skip
_DELTA_NET = {"linear_num_value_heads": 6, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_GRANITE = {
    "num_local_experts": 6, "num_experts_per_tok": 2, "attention_multiplier": 0.2, "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6, "logits_scaling": 1.5, "head_dim": 32, "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA3 = {
    "num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 64, "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}  # fmt: skip
# llama.cpp knows the models that have no low-rank query by their number of layers.
_DEEPSEEK_V2 = {"num_hidden_layers": 26, "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
# As published. llama.cpp takes this cap for a file that names none.
_CAPPED = {"final_logit_softcapping": 30.0}
# Between them, every type that is served is in a projection.
_MIXES = {
    "llama": "attn_q=iq4_xs attn_k=q3_k attn_v=q2_k attn_output=iq3_s ffn_gate=q4_1 ffn_up=q5_1 ffn_down=iq4_nl",
    "qwen2": "attn_q=q4_0 attn_k=q4_0 attn_v=q8_0 attn_output=q5_0 ffn_gate=q5_k ffn_up=f16",
    "mixtral": "ffn_gate_exps=q8_0 ffn_up_exps=q8_0 ffn_down_exps=q4_0",
    "qwen3_5_moe": "blk.0.ffn_gate_exps=q5_k",
}
# name -> (the family in `checkpoints`, its sizes)
MODELS = {
    "llama": ("llama", {"rope_parameters": _LLAMA3}),
    "mixtral": ("mixtral", {}),
    "mistral3": ("ministral3", {"rope_parameters": _MINISTRAL, "max_position_embeddings": 64}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 256}),
    "qwen3_5": ("qwen3_5", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "gemma3": ("gemma3_published", _GEMMA3),
    "gemma4": ("gemma4", {}),
    "gemma4_shared": ("gemma4_shared", _CAPPED),
    "gemma4_moe": ("gemma4_moe", _CAPPED),
    "gpt_oss": ("gpt_oss", {"rope_parameters": _YARN | {"truncate": True}}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK_V2),
    "deepseek_v3": ("deepseek_v3", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {"scoring_func": "sigmoid"}),
    "glm4_moe": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    "granite_moe": ("granite_moe", _GRANITE),
}


REAL = {"smollm": SMOLLM, "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# For a host without llama.cpp: a folder that keeps what `with_logprobs` has written.
WRITTEN_BEFOREHAND = "GGUF_TEST_FILES"
_TEXT = "The quick brown fox jumps over 12 lazy dogs."


def fill_the_tokenizer(checkpoint):
    """llama.cpp refuses a tokenizer that has none, and its Gemma cuts the embedding to the tokenizer's size."""
    path = Path(checkpoint, "tokenizer.json")
    stored = json.loads(path.read_text())
    stored["model"]["vocab"] |= {"<eos>": 256, "he": 257} | {f"<{index}>": index for index in range(258, 319)}
    stored["model"]["merges"] = [["h", "e"]]
    path.write_text(json.dumps(stored))


def real_gguf(folder, name):
    checkpoint = snapshot_download(REAL[name], allow_patterns=["*.json", "*.safetensors", "*.txt"])
    return llama_cpp.quantized(llama_cpp.converted(checkpoint, folder / f"{name}.gguf"), "Q4_K_M")


def seeded_gguf(folder, name, *flags, recipe="Q4_K_M", fuses=False):
    family, sizes = MODELS[name]
    checkpoint = folder / name
    if name == "gpt_oss":
        seeded_mxfp4(checkpoint, **sizes)
    else:
        seeded(checkpoint, family, torch.bfloat16, **sizes)
    fill_the_tokenizer(checkpoint)
    split = "glm4" if name.startswith("glm") else "smollm"
    flags += ("--no-mtp",) * name.startswith(("qwen3_5", "glm"))
    plain = llama_cpp.converted(checkpoint, folder / f"{name}.gguf", *flags, split=split, fuses=fuses)
    mix = [word for change in _MIXES.get(name, "").split() for word in ("--tensor-type", change)]
    return llama_cpp.quantized(plain, recipe, *mix) if recipe else plain


def with_logprobs(name, scratch):
    """The path of a Q4_K_M file, a text, and llama.cpp's tokens and log-probabilities for it."""
    folder = Path(os.environ.get(WRITTEN_BEFOREHAND) or scratch).absolute()
    path, results = folder / f"{name}-Q4_K_M.gguf", folder / f"{name}.npz"
    if not results.exists():
        llama_cpp.require()
        shutil.move((real_gguf if name in REAL else seeded_gguf)(scratch, name), path)
        (scratch / f"{name}.gguf").unlink()
        np.savez(results, *llama_cpp.logprobs(path, _TEXT))
    text, tokens, logprobs = np.load(results).values()
    return str(path), str(text), tokens.tolist(), logprobs


_TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 320}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 4096}
_TINY_SIZES = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "qwen3_5_text": _DELTA_NET | {
        "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4, "full_attention_interval": 2, "head_dim": 256,
        "mtp_num_hidden_layers": 1,
    },
}  # fmt: skip


def random_gguf(path, model_type="qwen3", **options):
    """A small one, which takes no llama.cpp."""
    return write_random_gguf(path, _TINY | _TINY_SIZES[model_type] | {"model_type": model_type}, **options)


def with_metadata(source, path, changes, tensors=lambda stored: stored):
    """A copy. `tensors` may change the dict of each one's name to its data and type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(
        path, changes.get("general.architecture") or reader.fields["general.architecture"].contents()
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in changes.items() - {("general.architecture", writer.arch)}:
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    for name, (data, stored_type) in tensors({one.name: (one.data, one.tensor_type) for one in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Reads a file from Ollama's own converter as llama.cpp's would have written it.

That converter names some keys in its own way, leaves out some that Ollama then assumes, and keeps a model's towers in
the same file. A file from llama.cpp comes through unchanged.
"""

from dataclasses import replace
from typing import Any

from .contents import Contents, Count

_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# With these values a key says nothing.
_IDLE = {
    "feed_forward_length": 0,
    "rope.mrope_interleaved": True,
    "rope.scaling.beta_fast": 0,
    "rope.scaling.beta_slow": 0,
    "rope.scaling.mscale": 1,
    "rope.scaling.type": "",
}
# The towers for images and sound, and the MTP layer, whose norms are stored with or without their 1 by release.
_LEFT_OUT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
# The layers of Gemma 3's 4B, 12B and 27B.
_SCALED_GEMMAS = (34, 48, 62)


def _gemma3(file: Contents, own: dict[str, Any]) -> dict[str, Any]:
    assumed: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if file.own("block_count") in _SCALED_GEMMAS:
        assumed |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    # The first releases, which alone have this key, gave every Gemma 3 the cap of Gemma 2.
    is_uncapped = "gemma3.rope.global.freq_base" in file.metadata
    return assumed | own | ({"final_logit_softcapping": 0.0} if is_uncapped else {})


def _own_keys(file: Contents) -> dict[str, Any]:
    """The architecture's, without its name."""
    prefix = f"{file.architecture}."
    stored = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    own = {_RENAMED.get(key, key): value for key, value in stored.items() if value != _IDLE.get(key)}
    if file.architecture.startswith("qwen35") and isinstance(own.get("attention.head_count_kv"), list):
        # The layers of the delta net have 0.
        own["attention.head_count_kv"] = max(file.own("attention.head_count_kv", list[Count]), default=0)
    if file.architecture == "gemma3" and stored.keys() & {"rope.local.freq_base", "vision.block_count"}:
        return _gemma3(file, own)
    return own


def _tokenizer_keys(file: Contents) -> dict[str, Any]:
    """Those that change, without their `tokenizer.ggml`."""
    split = file.get("tokenizer.ggml.pre", str, "")
    if split == "gemma4":
        return {"model": "gemma4"}
    if file.architecture == "mistral3" and split == "default":
        return {"pre": "tekken"}
    if file.architecture != "gemma3" or "tokenizer.ggml.scores" not in file.metadata:
        return {}
    # The token that stands for an image may lie past the last row.
    rows = file.matrix("token_embd.weight")[0]
    lists = {key: file.get(f"tokenizer.ggml.{key}", list)[:rows] for key in ("tokens", "scores", "token_type")}
    return lists | {"add_space_prefix": file.get("tokenizer.ggml.add_space_prefix", bool, False)}


def in_llama_cpps_terms(file: Contents) -> Contents:
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{file.architecture}.")}
    metadata |= {f"{file.architecture}.{key}": value for key, value in _own_keys(file).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in _tokenizer_keys(file).items()}
    tensors = {
        f"{name}.bias" if name.endswith(".ssm_dt") else name: tensor
        for name, tensor in file.tensors.items()
        if not name.startswith(_LEFT_OUT)
    }
    return replace(file, metadata=metadata, tensors=tensors)

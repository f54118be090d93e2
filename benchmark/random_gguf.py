"""Writes a Qwen model's shapes as a GGUF file of random blocks, in the types of llama.cpp's Q4_K_M."""

import argparse
import json
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

Config = dict[str, Any]
_ARCHITECTURES = {"qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
# What a layer makes of an input of size 1, as in `serving.launch`.
_LAYER_GAIN = 0.25
# A prime, so that no two rows of a table are the same.
_POOL_BLOCKS = 250_007
# The GGUF key -> config.json's
_SIZES = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.value_length": "head_dim", "expert_count": "num_experts", "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size", "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim", "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads", "full_attention_interval": "full_attention_interval",
    "nextn_predict_layers": "mtp_num_hidden_layers",
}  # fmt: skip


def _block_count(config: Config) -> int:
    return config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)


def _layer_shapes(config: Config, layer: int) -> dict[str, tuple[int, ...]]:
    hidden, head, is_hybrid = config["hidden_size"], config["head_dim"], "full_attention_interval" in config
    shapes = {"attn_norm": (hidden,), "post_attention_norm" if is_hybrid else "ffn_norm": (hidden,)}
    is_mtp = layer >= config["num_hidden_layers"]
    if is_hybrid and not is_mtp and (layer + 1) % config["full_attention_interval"]:
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        mixed = heads * size + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        shapes |= {
            "attn_qkv": (mixed, hidden), "attn_gate": (heads * size, hidden), "ssm_beta": (heads, hidden),
            "ssm_alpha": (heads, hidden), "ssm_a": (heads,), "ssm_dt": (heads,), "ssm_norm": (size,),
            "ssm_conv1d": (mixed, config["linear_conv_kernel_dim"]), "ssm_out": (hidden, heads * size),
        }  # fmt: skip
    else:
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        shapes |= {
            "attn_q": (queries * (1 + is_hybrid), hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden),
            "attn_output": (hidden, queries), "attn_q_norm": (head,), "attn_k_norm": (head,),
        }  # fmt: skip
    if is_mtp:
        norms = {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
        shapes |= norms | {"nextn.eh_proj": (hidden, 2 * hidden)}
    if experts := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        stacks = {f"ffn_{name}_exps": (experts, width, hidden) for name in ("gate", "up")}
        return shapes | stacks | {"ffn_down_exps": (experts, hidden, width), "ffn_gate_inp": (experts, hidden)}
    width = config["intermediate_size"]
    return shapes | {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}


def _tensors(config: Config) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """The name, shape and type of each."""
    table, count = (config["vocab_size"], config["hidden_size"]), _block_count(config)
    yield from (("token_embd.weight", table, "Q4_K"), ("output.weight", table, "Q6_K"))
    yield "output_norm.weight", table[1:], "F32"
    for layer in range(count):
        has_more_bits = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
        for kind, shape in _layer_shapes(config, layer).items():
            type = "Q6_K" if has_more_bits and kind.startswith(("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"
            ending = {"ssm_a": "", "ssm_dt": ".bias"}.get(kind, ".weight")
            is_plain = len(shape) == 1 or kind in ("ssm_conv1d", "ffn_gate_inp")
            yield f"blk.{layer}.{kind}{ending}", shape, "F32" if is_plain else type


@cache
def _pool(type: str, size: float) -> np.ndarray:
    """Blocks whose values are about `size`, and average 0."""
    _, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = np.random.default_rng(0).integers(256, size=(_POOL_BLOCKS, nbytes), dtype=np.uint8)
    floats = blocks.view(np.float16)
    if type == "Q4_K":
        floats[:, :2] = size / 250, 7.5 * size / 250
    else:
        floats[:, -1] = size / 1370
    return blocks


def _values(name: str, shape: tuple[int, ...], type: str, generator: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
    is_a_layer = name.startswith("blk") and "ffn_gate_inp" not in name
    size = 1 if name.startswith("token_embd") else shape[-1] ** -0.5 * (_LAYER_GAIN if is_a_layer else 1)
    if type == "F32":
        return size * generator.standard_normal(shape, np.float32)
    places = generator.integers(_POOL_BLOCKS) + np.arange(math.prod(shape) // 256)
    return _pool(type, size).take(places, 0, mode="wrap")


def _describe(writer: gguf.GGUFWriter, config: Config) -> None:
    for key, name in _SIZES.items():
        if name in config:
            writer.add_uint32(f"{writer.arch}.{key}", config[name])
    writer.add_block_count(_block_count(config))
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    if writer.arch == "qwen35":
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
        writer.add_rope_dimension_count(config["head_dim"] // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    letters = [*sorted(ByteLevel.alphabet()), "he", "<|im_end|>"]
    tokens = letters + [f"w{index}" for index in range(len(letters), config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token == "<|im_end|>" else 1 for token in tokens])
    writer.add_token_merges(["h e"])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}")


def write_random_gguf(path: Path, config: Config, **options: Any) -> Path:
    """`options` are `GGUFWriter`'s."""
    writer, tensors = gguf.GGUFWriter(path, _ARCHITECTURES[config["model_type"]], **options), list(_tensors(config))
    _describe(writer, config)
    for name, shape, type in tensors:
        weights, nbytes = gguf.GGML_QUANT_SIZES[own := gguf.GGMLQuantizationType[type]]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // weights * nbytes, own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for tensor in tensors:
        writer.write_tensor_data(_values(*tensor, generator))
    writer.close()
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.random_gguf", description=__doc__)
    parser.add_argument("shapes", type=Path, help="a folder with a config.json, such as benchmark/qwen3-8b")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    write_random_gguf(args.output, json.loads((args.shapes / "config.json").read_text()))


if __name__ == "__main__":
    main()

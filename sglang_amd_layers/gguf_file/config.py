"""The config.json of the checkpoint that a GGUF file was converted from.

transformers' own reading of it drops RoPE's scaling and several sizes, and knows few of these architectures.
"""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from ..errors import UserError
from .contents import Contents, Count, Positive, Size
from .rope import FREQUENCIES, rope_of

Config = dict[str, Any]
_Layers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Sizes = Size | Annotated[list[Size], msgspec.Meta(min_length=1)]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIGMOID = 2
# Older converters, and Ollama's, do not store how experts are grouped. (layers, experts) -> (groups, those chosen)
_DEEPSEEK_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def _model(architecture: str, model_type: str) -> Config:
    return {"architectures": [architecture], "model_type": model_type}


def layer_count(file: Contents) -> int:
    """Without the MTP layers that follow them."""
    return max(1, file.own("block_count", _Layers) - file.own("nextn_predict_layers", Count, 0))


def _mtp_layers(file: Contents) -> int:
    is_stored = f"blk.{layer_count(file)}.nextn.eh_proj.weight" in file.tensors
    return file.own("nextn_predict_layers", Count, 0) if is_stored else 0


def _first(sizes: int | list[int]) -> int:
    """Some files give a size for each layer."""
    return sizes if isinstance(sizes, int) else sizes[0]


def _common(file: Contents) -> Config:
    hidden, heads = file.own("embedding_length"), _first(file.own("attention.head_count", _Sizes))
    head = file.own("attention.key_length", Size, max(1, hidden // heads))
    has_dense_layers = f"{file.architecture}.feed_forward_length" in file.metadata or "moe" not in file.architecture
    return {
        "dtype": "bfloat16",
        "num_hidden_layers": layer_count(file),
        "hidden_size": hidden,
        **({"intermediate_size": _first(file.own("feed_forward_length", _Sizes))} if has_dense_layers else {}),
        "num_attention_heads": heads,
        "num_key_value_heads": _first(file.own("attention.head_count_kv", _Sizes, heads)),
        "head_dim": head,
        "vocab_size": file.matrix("token_embd.weight")[0],
        "max_position_embeddings": file.own("context_length", Annotated[int, msgspec.Meta(ge=1)]),
        "rms_norm_eps": float(f"{file.own('attention.layer_norm_rms_epsilon', Positive):.6g}"),
        "rope_parameters": rope_of(file, head),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors or "blk.0.attn_qkv.bias" in file.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _experts(file: Contents, count_key: str = "num_experts") -> Config:
    return {count_key: file.own("expert_count"), "num_experts_per_tok": file.own("expert_used_count")}


def _with_rotated_part(file: Contents, common: Config) -> Config:
    share = file.own("rope.dimension_count", Size, common["head_dim"]) / common["head_dim"]
    if share == 1:
        return {}
    return {
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": share},
        "partial_rotary_factor": share,
    }


def _llama(file: Contents, common: Config) -> Config:
    if beta := file.own("attention.temperature_scale", float, 0):
        rope = common["rope_parameters"] | {"llama_4_scaling_beta": round(beta, 6)}
        return _model("Ministral3ForCausalLM", "ministral3") | {"rope_parameters": rope}
    if file.own("expert_count", Count, 0):
        return _model("MixtralForCausalLM", "mixtral") | _experts(file, "num_local_experts")
    return _model("LlamaForCausalLM", "llama") | _with_rotated_part(file, common)


def _qwen_experts(file: Contents) -> Config:
    return _experts(file) | {"moe_intermediate_size": file.own("expert_feed_forward_length"), "norm_topk_prob": True}


def _qwen3_5(file: Contents, common: Config) -> Config:
    value_heads, layers = file.own("ssm.time_step_rank"), range(common["num_hidden_layers"])
    found = _model("Qwen3_5ForCausalLM", "qwen3_5_text") | {
        "layer_types": ["linear_attention" if f"blk.{layer}.ssm_a" in file.tensors else _FULL for layer in layers],
        "full_attention_interval": file.own("full_attention_interval", Size, 4),
        "linear_conv_kernel_dim": file.own("ssm.conv_kernel"),
        "linear_num_key_heads": file.own("ssm.group_count"),
        "linear_key_head_dim": file.own("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.own("ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": _mtp_layers(file),
        **_with_rotated_part(file, common),
    }
    if file.architecture == "qwen35moe":
        found |= _model("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text") | _qwen_experts(file)
        found["shared_expert_intermediate_size"] = file.own("expert_shared_feed_forward_length")
    return found


def _gemma(file: Contents, common: Config, period: int) -> Config:
    layers = common["num_hidden_layers"]
    window = file.own("attention.sliding_window", Size, None)
    pattern = file.own("attention.sliding_window_pattern", Size | list[bool], period if window else 1)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern > 0 for layer in range(layers)]
    if len(slides) != layers:
        raise UserError(f"{file.name} has {layers} layers, and says which of {len(slides)} slide. Convert it again.")
    local = {"rope_type": "default", "rope_theta": file.own("rope.freq_base_swa", Positive, 10000.0)}
    return {
        "layer_types": [_SLIDING if one else _FULL for one in slides],
        "sliding_window": window or common["max_position_embeddings"],
        "rope_parameters": {_FULL: common["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": file.own("final_logit_softcapping", float, 0) or None,
        "hidden_activation": "gelu_pytorch_tanh",
    }


def _gemma3(file: Contents, common: Config) -> Config:
    found = _model("Gemma3ForCausalLM", "gemma3_text") | _gemma(file, common, 6)
    # No key has it. Only the 27B, which has 62 layers, does not take the size of a head.
    scalar = common["hidden_size"] // common["num_attention_heads"] if common["num_hidden_layers"] == 62 else None
    period = [*found["layer_types"], _FULL].index(_FULL) + 1
    return found | {"query_pre_attn_scalar": scalar or common["head_dim"], "sliding_window_pattern": period}


def _gemma4(file: Contents, common: Config) -> Config:
    found = _model("Gemma4ForCausalLM", "gemma4_text") | _gemma(file, common, 6)
    types, full_head = found["layer_types"], common["head_dim"]
    if _FULL not in types or _SLIDING not in types:
        raise UserError(f"{file.name} has only one kind of attention, unlike any Gemma 4. Convert it again.")
    rotated = sum(divisor == 1 for divisor in file.vector(FREQUENCIES, full_head // 2))
    found["rope_parameters"][_FULL] |= {"rope_type": "proportional", "partial_rotary_factor": 2 * rotated / full_head}
    kv_heads, widths = file.own("attention.head_count_kv", _Sizes), file.own("feed_forward_length", _Sizes)
    kv_heads = dict(zip(types, kv_heads, strict=False)) if isinstance(kv_heads, list) else {}
    found |= {
        "head_dim": file.own("attention.key_length_swa"),
        "global_head_dim": full_head,
        "num_key_value_heads": kv_heads.get(_SLIDING, common["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get(_FULL),
        "attention_k_eq_v": f"blk.{types.index(_FULL)}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.own("attention.shared_kv_layers", Count, 0),
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.own("embedding_length_per_layer_input", Count, 0),
    }
    if found["hidden_size_per_layer_input"]:
        found["vocab_size_per_layer_input"] = file.matrix("per_layer_token_embd.weight")[0]
    if file.own("expert_count", Count, 0):
        found |= {
            "enable_moe_block": True,
            "num_experts": file.own("expert_count"),
            "top_k_experts": file.own("expert_used_count"),
            "moe_intermediate_size": file.own("expert_feed_forward_length"),
        }
    return found


def _gpt_oss(file: Contents, common: Config) -> Config:
    return _model("GptOssForCausalLM", "gpt_oss") | {
        **_experts(file, "num_local_experts"),
        "intermediate_size": file.own("expert_feed_forward_length"),
        "sliding_window": file.own("attention.sliding_window"),
        "layer_types": [_FULL if layer % 2 else _SLIDING for layer in range(common["num_hidden_layers"])],
        "swiglu_limit": 7.0,
    }


def _grouped_experts(file: Contents) -> Config:
    groups, chosen = _DEEPSEEK_GROUPS.get((layer_count(file), file.own("expert_count")), (1, 1))
    return _experts(file, "n_routed_experts") | {
        "moe_intermediate_size": file.own("expert_feed_forward_length"),
        "n_shared_experts": file.own("expert_shared_count", Count),
        "first_k_dense_replace": file.own("leading_dense_block_count", Count, 0),
        "routed_scaling_factor": round(file.own("expert_weights_scale", float, 0), 6) or 1.0,
        "norm_topk_prob": file.own("expert_weights_norm", bool, False),
        "n_group": file.own("expert_group_count", Count, 0) or groups,
        "topk_group": file.own("expert_group_used_count", Count, 0) or chosen,
        "num_nextn_predict_layers": _mtp_layers(file),
    }


def _deepseek(file: Contents, common: Config) -> Config:
    rotated = file.own("rope.dimension_count")
    # Older files have these sizes under the keys that now hold those of the latent cache.
    key, value = (
        file.own(f"attention.{name}_length_mla", Size, None) or file.own(f"attention.{name}_length")
        for name in ("key", "value")
    )
    found: Config = _grouped_experts(file) | {
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": rotated,
        "q_lora_rank": file.own("attention.q_lora_rank", Count, 0) or None,
        "kv_lora_rank": file.own("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
    }
    if file.own("attention.temperature_scale", float, 0):
        raise UserError(f"{file.name} is a Mistral Large 3, which is not read here. Use its safetensors checkpoint.")
    # The first files of GLM-4.7-Flash do not name their scoring.
    has_bias = any(name.endswith("exp_probs_b.bias") for name in file.tensors)
    if file.own("expert_gating_func", int, _SIGMOID if has_bias else 1) != _SIGMOID:
        method = "group_limited_greedy" if found["n_group"] > 1 else "greedy"
        return found | _model("DeepseekV2ForCausalLM", "deepseek_v2") | {"topk_method": method}
    if file.get("tokenizer.ggml.pre", str, "") == "glm4":
        layers = range(common["num_hidden_layers"])
        found["mlp_layer_types"] = ["dense" if layer < found["first_k_dense_replace"] else "sparse" for layer in layers]
        return found | _model("Glm4MoeLiteForCausalLM", "glm4_moe_lite")
    return found | _model("DeepseekV3ForCausalLM", "deepseek_v3")


def _glm_moe(file: Contents, common: Config) -> Config:
    found = _model("Glm4MoeForCausalLM", "glm4_moe") | _grouped_experts(file) | {"partial_rotary_factor": 1.0}
    return found | _with_rotated_part(file, common) | {"use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors}


def _granite_moe(file: Contents, common: Config) -> Config:
    if file.own("expert_shared_feed_forward_length", Count, 0) or not file.own("rope.scaling.finetuned", bool, True):
        raise UserError(f"{file.name} is a Granite 4, which is not read here. Use its safetensors checkpoint.")
    return _model("GraniteMoeForCausalLM", "granitemoe") | {
        **_experts(file, "num_local_experts"),
        "attention_multiplier": file.own("attention.scale", Positive, common["head_dim"] ** -0.5),
        "embedding_multiplier": file.own("embedding_scale", Positive, 1.0),
        "residual_multiplier": file.own("residual_scale", Positive, 1.0),
        "logits_scaling": file.own("logit_scale", Positive, 1.0),
    }


ARCHITECTURES: dict[str, Callable[[Contents, Config], Config]] = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": lambda file, common: _model("Qwen2ForCausalLM", "qwen2"),
    "qwen3": lambda file, common: _model("Qwen3ForCausalLM", "qwen3"),
    "qwen3moe": lambda file, common: _model("Qwen3MoeForCausalLM", "qwen3_moe") | _qwen_experts(file),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "glm4moe": _glm_moe,
    "granitemoe": _granite_moe,
}


def config_of(file: Contents) -> Config:
    if file.architecture == "clip":
        raise UserError(f"{file.name} is a model's projector for images. Pass the model's own GGUF file.")
    if file.architecture not in ARCHITECTURES:
        raise UserError(
            f"{file.name} has the architecture {file.architecture[:64]}, and in GGUF these are served: "
            f"{', '.join(ARCHITECTURES)}. Use the model's safetensors checkpoint."
        )
    if file.get("general.type", str, "model") != "model":
        raise UserError(f"{file.name} is an adapter or a like part of a model. Pass the model's own GGUF file.")
    if file.own("pooling_type", int, 0) or not file.own("attention.causal", bool, True):
        raise UserError(
            f"{file.name} is a model for embeddings, which in GGUF is not served. Use its safetensors checkpoint."
        )
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise UserError(f"{file.name} rotates its activations as it runs, which SGLang would skip. Use another file.")
    common = _common(file)
    return common | ARCHITECTURES[file.architecture](file, common)

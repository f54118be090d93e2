"""The configs that the sweep compares: each shared architecture as transformers has it, and with its options."""

import copy
import json
import re
from contextlib import suppress

import transformers
from huggingface_hub.errors import StrictDataclassError

from sglang_amd_layers.agreement.coverage import INERT
from sglang_amd_layers.agreement.miniature import as_parsed, text_of
from tests.configs import MODELS

DEFAULT = "default"
SLIDING, FULL = "sliding_attention", "full_attention"
# Floats that set a size, or matter only in training.
_NO_CONSTANT = re.compile(r"partial_rotary_factor|factor|time_step_.*|block_ffn_dim_multiplier|learnable_sink_init")
# Flags that choose an implementation, matter only in training, or have an option of their own.
_NO_OPTION = re.compile(
    r"use_(sliding_window|mamba.*|associative_scan)|add_cross_attention|rescale_prenorm_residual|.*fp32.*|.*overlap|"
    r"reorder_and_upcast_attn|enable_moe_block|use_bidirectional_attention"
)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
_MLA_YARN = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 163840}
_DEEPSEEK = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_QWEN_HYBRID = {"full_attention_interval": 4}
_GEMMA4 = {"global_head_dim": 512}


def _mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(section), **more}}


_QWEN3_5 = _QWEN_HYBRID | _mrope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
# What published configs of a type have and transformers' default lacks: a key that only SGLang reads, a value without
# which there is no model, or a kind of layer.
PUBLISHED = {
    "deepseek_v2": _MLA_YARN | {
        "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    },
    "deepseek_v3": _MLA_YARN,
    "deepseek_v32": _DEEPSEEK | _MLA_YARN,
    "glm_moe_dsa": _DEEPSEEK,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4 | {"hidden_size_per_layer_input": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 8, "clip_qkv": 8.0, "rope_theta": 500000},
        "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4},
    },
    "kimi_linear": {
        "linear_attn_config": {
            "kda_layers": [layer for layer in range(1, 28) if layer % 4], "full_attn_layers": list(range(4, 28, 4)),
            "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4,
        },
        "first_k_dense_replace": 1, "mla_use_nope": True,
    },
    "inkling_text": {"local_layer_ids": [layer for layer in range(66) if layer % 6 != 5]},
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen2_vl_text": _mrope(16, 24, 24),
    "qwen2_5_vl_text": _mrope(16, 24, 24),
    "qwen3_vl_text": _mrope(24, 20, 20, mrope_interleaved=True),
    "qwen3_vl_moe_text": _mrope(24, 20, 20, mrope_interleaved=True),
    "paddleocr_vl_text": _mrope(16, 24, 24),
    "glm4v_text": _mrope(8, 12, 12, partial_rotary_factor=0.5),
    "glm4v_moe_text": _mrope(8, 12, 12, partial_rotary_factor=0.5) | {"head_dim": 128},
    "glm_ocr_text": _mrope(16, 24, 24) | {"head_dim": 128},
    "exaone4": {"sliding_window_pattern": "LLLG", "layer_types": 8 * [SLIDING, SLIDING, SLIDING, FULL]},
    "granitemoehybrid": {"layer_types": 16 * ["mamba", "attention"], "position_embedding_type": "nope"},
    "falcon_h1": {"mamba_norm_before_gate": False},
    "granitemoeshared": {"shared_intermediate_size": 1024},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": 8 * ["conv", "conv", FULL, "conv"]},
    "laguna": {"layer_types": 10 * [FULL, SLIDING, SLIDING, SLIDING]},
    "mellum": {"layer_types": 7 * [SLIDING, SLIDING, SLIDING, FULL]},
}  # fmt: skip
OUTER = {
    "gemma4": {"vision_config": {}},
    "mistral3": {"tie_word_embeddings": False},
    "cohere2_vision": {"text_config": {"model_type": "cohere2_moe"}},
}


def _with(kind, changes):
    """The config that transformers writes for these changes to the language model's defaults."""
    default = kind()
    text = default.get_text_config()
    if text is not default:
        outer = OUTER.get(kind.model_type, {}) | {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
        inner = {"model_type": text.model_type} | outer.pop("text_config", {}) | changes
        config = kind(text_config=copy.deepcopy(inner), **copy.deepcopy(outer))
    else:
        config = kind(**copy.deepcopy(changes))
    written = json.loads(config.to_json_string())
    text_of(written).update({key: value for key, value in changes.items() if key not in text_of(written)})
    # SGLang's class refuses it, and no published config has it.
    written.get("ffn_config", {}).pop("hidden_size", None)
    return written


def base(architecture, **changes):
    kind = getattr(transformers, architecture).config_class
    published = PUBLISHED.get(kind().get_text_config().model_type, {})
    return _with(kind, published | changes) | {"architectures": [architecture]}


def _rope(text, **changes):
    rope = text.get("rope_parameters") or {}
    if FULL in rope:
        return {"rope_parameters": rope | {FULL: rope[FULL] | changes}} if rope[FULL]["rope_type"] == "default" else {}
    return {"rope_parameters": rope | changes} if rope.get("rope_type") == "default" else {}


def _other_constants(config):
    changes = {}
    for key, value in config.items():
        if isinstance(value, dict) and (key == "rope_parameters" or key in (SLIDING, FULL)):
            changes[key] = value | _other_constants(value)
        elif type(value) is float and not INERT.fullmatch(key) and not _NO_CONSTANT.fullmatch(key):
            changes[key] = value * (10 if "eps" in key else 1.5)
    return changes


def _window(text):
    if "use_sliding_window" in text:
        return {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 1}
    is_unused = text.get("sliding_window", 0) is None and "layer_types" not in text
    return {"sliding_window": 1024} if is_unused else {}


def _options(text):
    """name -> its changes. One that does not apply has none."""
    present = lambda **values: {key: value for key, value in values.items() if key in text and text[key] != value}  # noqa: E731
    flags = [key for key, value in text.items() if type(value) is bool and not _NO_OPTION.fullmatch(key)]
    heads, is_latent = text.get("num_attention_heads"), "kv_lora_rank" in text
    is_grouped = text.get("n_group") == 1 and "qk_rope_head_dim" in text
    return {
        "other constants": _other_constants(text),
        "a window": _window(text),
        "YaRN": _rope(text, rope_type="yarn", factor=4.0, original_max_position_embeddings=512),
        "grouped keys": present(num_key_value_heads=heads // 4)
        if heads == text.get("num_key_value_heads", 0) and not is_latent
        else {},
        "sigmoid routing": present(expert_selection_fn="sigmoid", norm_topk_prob=False)
        if "expert_selection_fn" in text
        else {},
        "clip_qkv": present(clip_qkv=1.5),
        "two shared experts": present(n_shared_experts=2, num_shared_experts=2),
        "groups of experts": present(n_group=4, topk_group=2, topk_method="group_limited_greedy") if is_grouped else {},
        **{f"{key} {str(not text[key]).lower()}": {key: not text[key]} for key in flags if not INERT.fullmatch(key)},
    }


def _more_ropes(text):
    """All classes get theirs from one function, so two stand for them."""
    half = text["hidden_size"] // text["num_attention_heads"] // 2
    factors = {"short_factor": [1 + i / half for i in range(half)], "long_factor": [2 + i for i in range(half)]}
    original = {"original_max_position_embeddings": 4096}
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    longer = {"max_position_embeddings": 131072}
    return {
        "LlamaForCausalLM": {
            "linear RoPE": _rope(text, rope_type="linear", factor=4.0),
            "dynamic RoPE": _rope(text, rope_type="dynamic", factor=2.0),
            "Llama 3's RoPE": _rope(text, rope_type="llama3", **llama3, **original) | longer,
            "YaRN's attention_factor": _rope(text, rope_type="yarn", factor=32.0, attention_factor=1.1, **original)
            | longer,
        },
        "Phi3ForCausalLM": {"LongRoPE": _rope(text, rope_type="longrope", **factors, **original) | longer},
    }


def cases_of(architecture):
    """name -> config"""
    cases = {DEFAULT: base(architecture)}
    text = text_of(as_parsed(cases[DEFAULT]))
    options = _options(text)
    if architecture in ("LlamaForCausalLM", "Phi3ForCausalLM"):
        options |= _more_ropes(text)[architecture]
    for name, changes in options.items():
        # transformers refuses some, such as YaRN for Phi-3.
        with suppress(StrictDataclassError, ValueError, KeyError, NotImplementedError):
            cases |= {name: base(architecture, **changes)} if changes else {}
    return cases | {name: config for name, config in MODELS.items() if config["architectures"] == [architecture]}

"""The values that SGLang's classes look for under a key that transformers does not write.

Where one is missing, a class either stops or takes a default that is not the model's.
"""

from collections.abc import Callable
from typing import Any

from ...layers.base import AFTER, Hook

SLIDING, FULL = "sliding_attention", "full_attention"


def _leading_dense_layers(config: Any) -> int:
    return [*config.mlp_layer_types, "sparse"].index("sparse")


def _sparse_layers(config: Any) -> list[int]:
    return [int(kind == "sparse") for kind in config.mlp_layer_types]


def _one_rope_or_none(config: Any) -> dict[str, Any] | None:
    """The class takes no RoPE for each kind of layer. It finds their bases under keys of its own."""
    rope = getattr(config, "rope_parameters", None)
    return None if rope and FULL in rope else rope


_DEEPSEEK = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_HUNYUAN: dict[str, Any] = {"use_qk_norm": True}

# model_type -> key -> its value, or how to get that from the config. A value in the file wins.
MISSING: dict[str, dict[str, Any | Callable[[Any], Any]]] = {
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK,
    "exaone_moe": {"is_moe_layer": _sparse_layers},
    "gemma2": {"hidden_act": lambda config: config.hidden_activation},
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": _leading_dense_layers},
    "glm_ocr": {"attention_bias": False, "partial_rotary_factor": 1.0},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN | {"moe_intermediate_size": None, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
    "hy_v3": {"route_norm": True, "qk_norm": True, "first_k_dense_replace": _leading_dense_layers},
    "longcat_flash": {
        "rope_parameters": lambda config: {"rope_type": "default", "rope_theta": config.rope_theta},
        "hidden_act": "silu",
    },
    "mamba2": {"intermediate_size": lambda config: int(config.expand * config.hidden_size), "rms_norm": True},
    "mimo_v2_flash": _DEEPSEEK
    | {
        "moe_layer_freq": _sparse_layers,
        "hybrid_layer_pattern": lambda config: [int(kind == SLIDING) for kind in config.layer_types],
        "layernorm_epsilon": lambda config: config.rms_norm_eps,
        "rope_theta": lambda config: config.rope_parameters[FULL]["rope_theta"],
        "swa_rope_theta": lambda config: config.rope_parameters[SLIDING]["rope_theta"],
        "partial_rotary_factor": lambda config: config.rope_parameters[FULL]["partial_rotary_factor"],
        "sliding_window_size": lambda config: config.sliding_window,
        "swa_num_attention_heads": lambda config: config.num_attention_heads,
        "swa_num_key_value_heads": lambda config: 2 * config.num_key_value_heads,
        "swa_head_dim": lambda config: config.head_dim,
        "swa_v_head_dim": lambda config: config.v_head_dim,
        "add_swa_attention_sink_bias": True,
    },
    "minimax_m2": {"scoring_func": "sigmoid", "use_qk_norm": True, "use_routing_bias": True},
    "ministral3": {
        "original_max_position_embeddings": lambda config: config.rope_parameters.get(
            "original_max_position_embeddings", config.max_position_embeddings
        )
    },
    "paddleocr_vl": {"rope_is_neox_style": True},
    "phi": {"n_inner": lambda config: config.intermediate_size},
    "qwen2_vl_vision": {"in_chans": lambda config: config.in_channels},
}
# As above, for the keys where the value that SGLang's config class ends up with is not the model's.
MISREAD: dict[str, dict[str, Any | Callable[[Any], Any]]] = {
    "mimo_v2_flash": {"rope_parameters": _one_rope_or_none},
    "nemotron_h": {"mamba_n_groups": lambda config: config.n_groups},
}
# SGLang's own config classes for these drop rope_parameters, and take a default base.
KNOW_ONLY_OLDER_ROPE_KEYS = {"longcat_flash", "qwen3_next"}


def with_older_rope_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is config.json, before any class has read it."""
    if stored.get("model_type") not in KNOW_ONLY_OLDER_ROPE_KEYS or not stored.get("rope_parameters"):
        return stored
    rope = stored.pop("rope_parameters")
    return (
        stored
        | {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        | {"rope_scaling": rope}
    )


def mend(config: Any) -> None:
    # transformers moves it into rope_parameters, even from a file that has it at the top.
    if theta := (getattr(config, "rope_parameters", None) or {}).get("rope_theta"):
        vars(config).setdefault("rope_theta", theta)
    missing = MISSING.get(config.model_type, {})
    changes = {key: value for key, value in missing.items() if getattr(config, key, None) is None}
    for key, value in (changes | MISREAD.get(config.model_type, {})).items():
        setattr(config, key, value(config) if callable(value) else value)
    for part in list(vars(config).values()):
        if hasattr(part, "model_type"):
            mend(part)


HOOK = Hook("sglang.srt.hf_transformers.config.get_config", AFTER, lambda config, *args, **kwargs: mend(config))

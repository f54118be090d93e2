"""Configs with the shapes of published models, and the quantization formats that they come in."""

import json

from tests.support import ROOT


def _benchmarked(name):
    return json.loads((ROOT / "benchmark" / name / "config.json").read_text())


QWEN3_8B = _benchmarked("qwen3-8b")


def _config(architecture, family, **sizes):
    return {"architectures": [architecture], "model_type": family, "dtype": "bfloat16", **sizes}


def _sizes(layers, hidden, q_heads, kv_heads, intermediate, vocab, context):
    return {
        "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads, "intermediate_size": intermediate, "vocab_size": vocab,
        "max_position_embeddings": context,
    }  # fmt: skip


_MLA = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK = _sizes(4, 2048, 16, 16, 10944, 102400, 4096) | _MLA | {
    "n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_shared_experts": 2,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
_HYBRID = {
    "head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
}  # fmt: skip
QWEN3_5_ROPE = {
    "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}  # fmt: skip
MODELS = {
    "Qwen3-8B": QWEN3_8B,
    "Qwen3, 18 GiB": QWEN3_8B | {"num_hidden_layers": 44},
    "Qwen3-32B": QWEN3_8B | _sizes(64, 5120, 64, 8, 25600, 151936, 40960),
    "Qwen2.5-7B": _config("Qwen2ForCausalLM", "qwen2", **_sizes(28, 3584, 28, 4, 18944, 152064, 32768)),
    "Llama-3.2-3B": _config(
        "LlamaForCausalLM", "llama", **_sizes(28, 3072, 24, 8, 8192, 128256, 131072), tie_word_embeddings=True
    ),
    "Llama-70B": _config("LlamaForCausalLM", "llama", **_sizes(80, 8192, 64, 8, 28672, 128256, 131072)),
    "StarCoder2-3B": _config("Starcoder2ForCausalLM", "starcoder2", **_sizes(30, 3072, 24, 2, 12288, 49152, 16384)),
    # As on the Hub: heads, vocabulary and context are left to their defaults.
    "Gemma-3-4B": _config(
        "Gemma3ForConditionalGeneration", "gemma3", mm_tokens_per_image=256,
        text_config={
            "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
            "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        vision_config={
            "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "image_size": 896,
            "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14, "vision_use_head": False,
        },
    ),
    "Gemma-3-text": _config(
        "Gemma3ForCausalLM", "gemma3_text", **_sizes(34, 2560, 8, 4, 10240, 262208, 131072), sliding_window=1024
    ),
    "Gemma-4": _config("Gemma4ForCausalLM", "gemma4_text", **_sizes(12, 2816, 16, 8, 2112, 262144, 131072)),
    "Qwen3.5-9B": _config(
        "Qwen3_5ForConditionalGeneration", "qwen3_5",
        text_config={
            "model_type": "qwen3_5_text", "dtype": "bfloat16", **_sizes(32, 4096, 16, 4, 12288, 248320, 262144),
            **_HYBRID, "rope_parameters": QWEN3_5_ROPE,
        },
        vision_config={"model_type": "qwen3_5", "out_hidden_size": 4096, "deepstack_visual_indexes": []},
    ),
    "Qwen3.5-text": _config(
        "Qwen3_5ForCausalLM", "qwen3_5_text", **_sizes(32, 4096, 16, 4, 12288, 248320, 262144), **_HYBRID,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    ),
    "Qwen3-Next": _config(
        "Qwen3NextForCausalLM", "qwen3_next", **_sizes(8, 2048, 16, 2, 5120, 151936, 262144), **_HYBRID
    ),
    "Qwen3-30B-A3B": _benchmarked("qwen3-30b-a3b"),
    "DeepSeek-V2-Lite": _config(
        "DeepseekV2ForCausalLM", "deepseek_v2", **_DEEPSEEK, scoring_func="softmax", topk_method="greedy"
    ),
    "DeepSeek-V3-like": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", **_DEEPSEEK, scoring_func="sigmoid", topk_method="noaux_tc",
        routed_scaling_factor=2.5,
    ),
    "GLM-4.7-Flash": _config(
        "Glm4MoeLiteForCausalLM", "glm4_moe_lite", **_DEEPSEEK | _sizes(4, 2048, 20, 20, 10240, 154880, 202752) | {
            "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "num_experts_per_tok": 4,
            "moe_intermediate_size": 1536, "n_shared_experts": 1, "routed_scaling_factor": 1.8,
            "topk_method": "noaux_tc",
        },
    ),
    "Qwen3.5-35B-A3B": _benchmarked("qwen3.5-35b-a3b"),
    "gpt-oss-20b": _benchmarked("gpt-oss-20b"),
    "Mistral-7B-v0.1": _config(
        "MistralForCausalLM", "mistral", **_sizes(32, 4096, 32, 8, 14336, 32000, 32768), sliding_window=4096
    ),
    "Devstral-Small-2": _config(
        "Mistral3ForConditionalGeneration", "mistral3", tie_word_embeddings=False, image_token_index=10,
        spatial_merge_size=2, vision_feature_layer=-1, multimodal_projector_bias=False,
        text_config={
            "model_type": "ministral3", **_sizes(40, 5120, 32, 8, 32768, 131072, 393216), "head_dim": 128,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e8, "factor": 48.0, "original_max_position_embeddings": 8192,
                "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
                "type": "yarn",
            },
        },
        vision_config={
            "model_type": "pixtral", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16,
            "num_hidden_layers": 24, "head_dim": 64, "image_size": 1540, "patch_size": 14, "hidden_act": "silu",
        },
    ),
    "Nemotron-3-Nano": _config(
        "NemotronHForCausalLM", "nemotron_h", **_sizes(52, 2688, 32, 2, 1856, 131072, 262144), head_dim=128,
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", mamba_num_heads=64,
        mamba_head_dim=64, n_groups=8, ssm_state_size=128, conv_kernel=4, chunk_size=128, n_routed_experts=128,
        num_experts_per_tok=6, moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        n_shared_experts=1, routed_scaling_factor=2.5, n_group=1, topk_group=1, mlp_hidden_act="relu2",
    ),
}  # fmt: skip


def _compressed(form, bits, kind, strategy, activations=False, **more):
    scheme = {"num_bits": bits, "type": kind, "symmetric": True}
    inputs = scheme | {"strategy": "token", "dynamic": True} if activations else None
    group = {"targets": ["Linear"], "weights": scheme | {"strategy": strategy, **more}, "input_activations": inputs}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"0": group}, "ignore": ignored}


def _quark(weight, inputs=None):
    export = {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"}
    scheme = {"weight": weight, "input_tensors": inputs}
    no_overrides = {"layer_quant_config": {}, "layer_type_quant_config": {}}
    return {
        "quant_method": "quark",
        "global_quant_config": scheme,
        "exclude": ["lm_head"],
        "export": export,
    } | no_overrides


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": False}
_TENSOR_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
FORMATS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8 tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "awq": _AWQ,
    "awq gemv": _AWQ | {"version": "gemv"},
    "gptq": _GPTQ,
    "gptq act-order": _GPTQ | {"desc_act": True},
    "gptq 8-bit": _GPTQ | {"bits": 8},
    "gptq 3-bit": _GPTQ | {"bits": 3},
    "gptq, MLP only": _GPTQ | {"dynamic": {"-:.*attn.*": {}}},
    "auto-round": _GPTQ | {"quant_method": "auto-round", "data_type": "int", "packing_format": "auto_round:auto_gptq"},
    "compressed fp8": _compressed("float-quantized", 8, "float", "channel", activations=True),
    "compressed fp8 weights": _compressed("float-quantized", 8, "float", "channel"),
    "compressed int4": _compressed("pack-quantized", 4, "int", "group", group_size=32),
    "compressed int8": _compressed("int-quantized", 8, "int", "channel", activations=True),
    "quark int4": _quark({"dtype": "int4", "qscheme": "per_group", "group_size": 128, "symmetric": True}),
    "quark fp8": _quark(_TENSOR_FP8, _TENSOR_FP8),
    "quark mxfp4": _quark(_MXFP4, _MXFP4 | {"is_dynamic": True}),
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
}


def write(folder, model="Qwen3-8B", form=None, **changes):
    config = MODELS[model] | ({"quantization_config": FORMATS[form]} if form else {})
    if form and form.startswith(("awq", "gptq")):
        config["dtype"] = "float16"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)

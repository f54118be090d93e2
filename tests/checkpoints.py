"""Small seeded checkpoints with a byte-level tokenizer, for architectures whose real weights are not at hand."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMALL = {
    "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 320, "max_position_embeddings": 4096,
    "tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None,
}  # fmt: skip
GEMMA = {
    "sliding_window": 8, "query_pre_attn_scalar": 48, "final_logit_softcapping": None, "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
}  # fmt: skip
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 64, "linear_value_head_dim": 64,
}  # fmt: skip
# A width of three groups of 128, which two ranks split inside one.
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "norm_topk_prob": True}
# Two ranks cannot split nine groups of 32 evenly.
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 288, "sliding_window": 16}
GROUPED = {
    "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 1,
    "moe_intermediate_size": 128, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
}  # fmt: skip
MLA = {
    "num_key_value_heads": 8, "kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024, "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}  # fmt: skip
# Heads of 256, as published, of which a quarter is rotated.
GATED = HYBRID | {"head_dim": 256, "num_attention_heads": 4}
SHARED_EXPERT = QWEN3_MOE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "num_attention_heads": 4,
    "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0, "tie_word_embeddings": True,
}  # fmt: skip
# Gemma 4 as its small models are: the last layers read the keys of earlier ones, and each layer has an embedding.
SHARED_KEYS = GEMMA4 | {
    "num_hidden_layers": 4, "layer_types": 2 * GEMMA4["layer_types"], "num_kv_shared_layers": 2,
    "attention_k_eq_v": False, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320,
}  # fmt: skip
# SGLang cannot report its choices, so every token takes every expert, and no near tie adds to the drift.
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 3, "moe_intermediate_size": 128}
FEW_EXPERTS = GROUPED | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK_V2 = FEW_EXPERTS | MLA | {"q_lora_rank": None, "routed_scaling_factor": 1.0, "norm_topk_prob": False}
GLM_FLASH = {
    "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128, "routed_scaling_factor": 1.8
}  # fmt: skip
# As Nemotron 3 Nano: experts with no gate, whose width is no multiple of 128.
NEMOTRON = {
    "hybrid_override_pattern": "ME*E", "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 128,
    "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "routed_scaling_factor": 2.5,
    "moe_shared_expert_intermediate_size": 384,
}  # fmt: skip
# Published configs have these keys, which SGLang reads and transformers does not write.
PUBLISHED_KEYS = {
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2},
    "gemma4": {"global_head_dim": 512, "num_global_key_value_heads": 1},
    "gemma4_moe": {"global_head_dim": 512, "num_global_key_value_heads": 1},
    "gemma4_shared": {"global_head_dim": 512},
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax"},
    "glm4_moe_lite": {"topk_method": "noaux_tc"},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}
# Their norms' gain is one plus the weight.
ZERO_CENTRED = ("gemma2", "gemma3", "gemma3_published", "qwen3_5", "qwen3_5_moe", "qwen3_next")


def _rope_in(sizes):
    return {key: value for key, value in sizes.items() if key == "rope_parameters"}


CONFIGS = {
    "qwen3": transformers.Qwen3Config,
    "llama": transformers.LlamaConfig,
    "mistral": transformers.MistralConfig,
    "qwen2": lambda **sizes: transformers.Qwen2Config(**sizes | {"head_dim": 32}),
    "gemma2": lambda **sizes: transformers.Gemma2Config(**sizes | GEMMA),
    "gemma3": lambda **sizes: transformers.Gemma3TextConfig(
        **sizes | GEMMA, layer_types=["sliding_attention", "full_attention"], sliding_window_pattern=2
    ),
    "gemma3_published": lambda **sizes: transformers.Gemma3TextConfig(**sizes | {"tie_word_embeddings": True}),
    "starcoder2": lambda **sizes: transformers.Starcoder2Config(
        **sizes | {"head_dim": 32, "tie_word_embeddings": True}
    ),
    "qwen3_5": lambda **sizes: transformers.Qwen3_5TextConfig(**HYBRID | sizes),
    "qwen3_moe": lambda **sizes: transformers.Qwen3MoeConfig(**QWEN3_MOE | sizes),
    "mixtral": lambda **sizes: transformers.MixtralConfig(num_local_experts=6, **sizes | {"head_dim": 32}),
    "gpt_oss": lambda **sizes: transformers.GptOssConfig(**sizes | GPT_OSS),
    "glm4_moe": lambda **sizes: transformers.Glm4MoeConfig(**sizes | GROUPED),
    "deepseek_v3": lambda **sizes: transformers.DeepseekV3Config(**sizes | GROUPED | MLA),
    "deepseek_v2": lambda **sizes: transformers.DeepseekV2Config(**sizes | DEEPSEEK_V2 | _rope_in(sizes)),
    "glm4_moe_lite": lambda **sizes: transformers.Glm4MoeLiteConfig(**FEW_EXPERTS | sizes | GLM_FLASH),
    "gemma4": lambda **sizes: transformers.Gemma4TextConfig(**{"final_logit_softcapping": 30.0} | sizes | GEMMA4),
    "gemma4_shared": lambda **sizes: transformers.Gemma4TextConfig(**sizes | SHARED_KEYS),
    "gemma4_moe": lambda **sizes: transformers.Gemma4TextConfig(**sizes | GEMMA4_MOE),
    "qwen3_5_moe": lambda **sizes: transformers.Qwen3_5MoeTextConfig(**sizes | GATED | SHARED_EXPERT),
    "qwen2_moe": lambda **sizes: transformers.Qwen2MoeConfig(**sizes | SHARED_EXPERT | {"head_dim": 32}),
    "nemotron_h": lambda **sizes: transformers.NemotronHConfig(**NEMOTRON | sizes | {"num_hidden_layers": 4}),
    "qwen3_next": lambda **sizes: transformers.Qwen3NextConfig(**sizes | GATED | SHARED_EXPERT),
    "ministral3": transformers.Ministral3Config,
    "granite_moe": lambda **sizes: transformers.GraniteMoeConfig(
        **sizes | {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"]}
    ),
}
PROJECTIONS = ("proj.weight", "with_mqa.weight", "w1.weight", "w2.weight", "w3.weight")
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_tokenizer(**options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE, **options
    )


def save_tokenizer(folder):
    byte_tokenizer().save_pretrained(folder)


def reseed(model, is_zero_centred, seed=0):
    """Weights are scaled so that attention is sharp and every norm has a gain of its own: faults then show."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            # The recurrent state then lasts for tens of tokens.
            weight.data = noise - 3
        elif weight.dim() == 1:
            weight.data = (0 if is_zero_centred(name) or name.endswith(".bias") else 1) + 0.2 * noise
            # Gemma 4 leaves the scale of its scores to these.
            if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                weight.data *= 2 * len(weight) ** -0.5
        else:
            inputs = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
            weight.data = noise * inputs**-0.5 * (2 if "lm_head" in name else 1.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.1 * torch.randn(buffer.shape, generator=generator))


def seeded(folder, family="qwen3", dtype=torch.float16, seed=0, **sizes):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](**SMALL | sizes))
    reseed(model, lambda name: family in ZERO_CENTRED and "linear_attn" not in name, seed)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    change_config(folder, **PUBLISHED_KEYS.get(family, {}))
    return str(folder)


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def as_fp8(weight, scheme):
    """(FP8 weight, the scale as it is stored, that scale for each element)"""
    n, k = weight.shape
    rows, columns = {"block": (128, 128), "tensor": (n, k), "channel": (1, k)}[scheme]
    padded = torch.nn.functional.pad(weight.float(), (0, 0, 0, -n % rows))
    scale = padded.view(-1, rows, k // columns, columns).abs().amax((1, 3)) / 448
    each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n]
    return (weight.float() / each).to(torch.float8_e4m3fn), scale.flatten()[0] if scheme == "tensor" else scale, each


def seeded_fp8(folder, scheme, dtype=torch.float16, kv_scales=(), **sizes):
    """Returns an FP8 Qwen3, and a float32 one that holds the same weights dequantized."""
    quantized, plain = (folder / name for name in ("fp8", "dequantized"))
    for path in (quantized, plain):
        seeded(path, dtype=dtype, **sizes)
    stored = load_file(quantized / "model.safetensors")
    exact = {name: weight.float() for name, weight in stored.items()}
    for name in [name for name in stored if name.endswith(PROJECTIONS)]:
        scale_name = name + ("_scale_inv" if scheme == "block" else "_scale")
        stored[name], stored[scale_name], each = as_fp8(stored[name], scheme)
        exact[name] = stored[name].float() * each
        for part, scale in zip("kv", kv_scales if name.endswith("o_proj.weight") else (), strict=False):
            stored[name.replace("o_proj.weight", f"{part}_scale")] = torch.tensor(scale)
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    save_file(exact, plain / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "dynamic"} | (
        {"weight_block_size": [128, 128]} if scheme == "block" else {}
    )
    if scheme == "channel":
        kind = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": kind | {"strategy": "channel", "dynamic": False},
            "input_activations": kind | {"strategy": "token", "dynamic": True},
        }
        method = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }
    change_config(quantized, quantization_config=method)
    return str(quantized), str(plain)


def with_kv_scales(folder):
    """As `seeded_fp8`, but a Llama: SGLang's Qwen3 does not load KV scales."""
    return seeded_fp8(folder, "tensor", kv_scales=(0.02, 0.03), family="llama")


def seeded_mxfp4(folder, **sizes):
    """A gpt-oss as it is published. Any bytes are valid codes. The gates are large enough to be clamped at times."""
    seeded(folder, "gpt_oss", torch.bfloat16, **sizes)
    stored, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, k, n = stored.pop(name).shape
        lowest = 122 if "gate_up" in name else 116
        stored[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), generator=generator).byte()
        stored[f"{name}_scales"] = torch.randint(lowest, lowest + 3, (experts, n, k // 32), generator=generator).byte()
        stored[f"{name}_bias"] *= 8
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return str(folder)


def _pack_awq(codes):
    """Eight outputs to a word, the even ones first."""
    nibbles = codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].long()
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def as_awq(weight, group=128):
    """A layer's tensors by the last word of their names, and the float32 weight that they stand for."""
    groups = weight.float().T.unflatten(0, (-1, group))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    packed = {"qweight": _pack_awq(codes.flatten(0, 1)), "qzeros": _pack_awq(zeros[:, 0]), "scales": scales[:, 0]}
    return packed, ((codes - zeros) * scales).flatten(0, 1).T.contiguous()


def as_gptq(weight, group=128):
    """A layer's tensors, in 4 symmetric bits."""
    groups = weight.float().T.unflatten(0, (-1, group))
    scales = (groups.abs().amax(1, keepdim=True) / 7).half()
    codes = ((groups / scales).round() + 8).long().flatten(0, 1)
    words = (codes.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
    zeros = torch.full((len(groups), codes.shape[1] // 8), 0x77777777, dtype=torch.int32)
    index = torch.arange(len(codes), dtype=torch.int32) // group
    return {"qweight": words, "qzeros": zeros, "scales": scales[:, 0], "g_idx": index}


def seeded_awq(folder, group=128, **sizes):
    """Returns an AWQ Qwen3, and a float32 one that holds the same weights dequantized."""
    quantized, plain = (folder / name for name in ("awq", "dequantized"))
    for path in (quantized, plain):
        seeded(path, **sizes)
    stored = load_file(quantized / "model.safetensors")
    exact = {name: weight.float() for name, weight in stored.items()}
    for name in [name for name in stored if name.endswith(PROJECTIONS)]:
        packed, exact[name] = as_awq(stored.pop(name), group)
        stored |= {name.replace("weight", part): tensor.contiguous() for part, tensor in packed.items()}
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    save_file(exact, plain / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    # As Mixtral's is published: the name of its router, which is also a part of "gate_proj".
    skipped = {"modules_to_not_convert": ["gate"]} if sizes.get("family") == "mixtral" else {}
    change_config(quantized, quantization_config=method | skipped)
    return str(quantized), str(plain)


def seeded_gptq_experts(folder, family, group=128):
    """As Qwen publishes Qwen3.5 in 4 bits: symmetric GPTQ, and only the routed experts."""
    seeded(folder, family)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        packed = as_gptq(stored.pop(name), group)
        stored |= {name.replace("weight", part): tensor.contiguous() for part, tensor in packed.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False}
    change_config(folder, quantization_config=method | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}})
    return str(folder)

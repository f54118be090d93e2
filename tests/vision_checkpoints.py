"""Small seeded vision-language checkpoints with their processors. The towers have heads of 72 or 80."""

import re

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.checkpoints import CHAT_TEMPLATE, GATED, GEMMA, GEMMA4, SMALL, byte_tokenizer, change_config, reseed
from tests.configs import MODELS

_TOWER = {"hidden_size": 144, "intermediate_size": 256}
_QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>", "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}  # fmt: skip
_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "boa_token": "<|audio>",
    "eoa_token": "<audio|>", "audio_token": "<|audio|>",
}  # fmt: skip
_PIXTRAL_TOKENS = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
# family -> what stands for an image in a prompt
IMAGE = {
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "mistral3": "[IMG]",
}


def _qwen(kind, text, section, **tower):
    tokenizer = byte_tokenizer(extra_special_tokens=_QWEN_TOKENS, pad_token="<eos>")
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": section, "mrope_interleaved": True}
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "num_position_embeddings": 64} | tower
    config = kind(text_config=SMALL | text | {"rope_parameters": rope}, vision_config=tower, **ids)
    images = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 4096, "longest_edge": 2**18})
    return config, hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), CHAT_TEMPLATE)


def _gemma3():
    """As published, an image is 256 tokens, and the window is longer than that."""
    tokenizer = byte_tokenizer(extra_special_tokens=_GEMMA3_TOKENS, pad_token="<eos>")
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA3_TOKENS.items()}
    text = SMALL | GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 288}
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 224, "patch_size": 14}
    config = hf.Gemma3Config(text_config=text, vision_config=tower | {"vision_use_head": False}, **ids)
    return config, hf.Gemma3Processor(hf.Gemma3ImageProcessor(), tokenizer, CHAT_TEMPLATE)


def _gemma4():
    tokenizer = byte_tokenizer(extra_special_tokens=_GEMMA4_TOKENS, pad_token="<eos>")
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(), tokenizer, hf.Gemma4VideoProcessor()
    processor = hf.Gemma4Processor(*parts, CHAT_TEMPLATE)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA4_TOKENS.items()}
    text = SMALL | GEMMA4 | {"sliding_window": 288, "use_bidirectional_attention": "vision", "pad_token_id": 0}
    tower = _TOWER | {
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 72,
        "position_embedding_size": 128,
    }  # fmt: skip
    return hf.Gemma4Config(
        text_config=text, vision_config=tower, video_token_id=processor.video_token_id, **ids
    ), processor


def _mistral3():
    """As Devstral Small 2, but its queries are scaled from 64 tokens on."""
    tokenizer = byte_tokenizer(extra_special_tokens=_PIXTRAL_TOKENS, pad_token="<eos>")
    published = MODELS["Devstral-Small-2"]
    rope = published["text_config"]["rope_parameters"] | {"original_max_position_embeddings": 64, "factor": 64.0}
    text = SMALL | {"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": 0.3}}
    tower = published["vision_config"] | {
        "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    }  # fmt: skip
    config = hf.Mistral3Config(
        text_config=text, vision_config=tower, tie_word_embeddings=False,
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )  # fmt: skip
    images = hf.PixtralImageProcessor(patch_size=14)
    return config, hf.PixtralProcessor(images, tokenizer, 14, spatial_merge_size=2, chat_template=CHAT_TEMPLATE)


_FAMILIES = {
    "mistral3": _mistral3,
    "qwen3_vl": lambda: _qwen(hf.Qwen3VLConfig, {}, [12, 10, 10], hidden_size=160, deepstack_visual_indexes=[0]),
    "qwen3_5": lambda: _qwen(hf.Qwen3_5Config, GATED, [11, 11, 10]),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}


def seeded_with_a_tower(folder, family):
    config, processor = _FAMILIES[family]()
    model = hf.AutoModelForImageTextToText.from_config(config)

    def is_zero_centred(name):
        return family in ("gemma3", "qwen3_5") and not any(word in name for word in ("visual", "vision", "linear_attn"))

    reseed(model, is_zero_centred)
    model.to(torch.float16).save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "gemma3":
        # As published. Today's transformers writes no "vision_model", which SGLang needs.
        stored = load_file(folder / "model.safetensors").items()
        renamed = {
            re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): one for name, one in stored
        }
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    if family == "qwen3_5":
        published = {"full_attention_interval": 2, "deepstack_visual_indexes": []}
        change_config(folder, **{part: getattr(config, part).to_dict() | published for part in config.sub_configs})
    return str(folder)

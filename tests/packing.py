"""Quantizes chosen layers of a seeded checkpoint. compressed-tensors packs its own format."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from sglang_amd_layers.accuracy.validation.quantized import dequantized
from tests import checkpoints
from tests.configs import FORMATS
from tests.damage import Checkpoint
from tests.vision_checkpoints import seeded_with_a_tower

PUBLISHED = (
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct", "openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2",
)  # fmt: skip


def awq(weight):
    return checkpoints.as_awq(weight)[0]


def fp8_blocks(weight):
    return dict(zip(("weight", "weight_scale_inv"), checkpoints.as_fp8(weight, "block"), strict=False))


def fp8_channels(weight):
    return dict(zip(("weight", "weight_scale"), checkpoints.as_fp8(weight, "channel"), strict=False))


def integers(group_size):
    return {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": group_size}


def compressed(settings):
    def pack(weight):
        arguments, groups = QuantizationArgs(**settings), weight.float().unflatten(1, (-1, settings["group_size"]))
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        packer = BaseCompressor.get_value_from_registry("pack-quantized")
        return packer.compress({"weight": weight.float(), "weight_scale": scale.half()}, scheme)

    return pack


def compressed_config(targets):
    groups = {
        str(i): {"targets": [target], "weights": settings} for i, (target, settings) in enumerate(targets.items())
    }
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, "ignore": []}


def with_a_plain_tower(folder, family, form):
    """As llm-compressor writes one: `ignore` lists each layer of the tower. Returns it, and its float32 twin."""
    source = seeded_with_a_tower(folder / "source", family)
    model, twin = Checkpoint(source, folder / "model"), Checkpoint(source, folder / "twin")
    tower = [name.removesuffix(".weight") for name, one in model.tensors.items() if "vision" in name and one.dim() == 2]
    model.configure(
        FORMATS[form] | {"ignore": ["lm_head", *(f"model.{name.removeprefix('model.')}" for name in tower)]}
    )
    model.quantize(r"language_model.*_proj", fp8_channels if "fp8" in form else compressed(integers(32)))
    twin.tensors = dequantized(model.save(), None, model.method)
    return str(model.folder), twin.save()


def mtp_tensors(tensors):
    """For a Qwen3.5 whose second layer has full attention."""
    hidden = len(tensors["model.norm.weight"])
    layer = {
        name.replace("model.layers.1.", "mtp.layers.0."): one for name, one in tensors.items() if ".layers.1." in name
    }
    norms = {
        f"mtp.{name}.weight": torch.zeros(hidden) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return layer | norms | {"mtp.fc.weight": torch.eye(hidden).repeat(1, 2)}

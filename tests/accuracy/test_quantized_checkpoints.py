"""The checkpoints that other tests rely on hold the values at which a reader goes wrong."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.quantized_checkpoints import pair

FOUR_BITS, EIGHT_BITS = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.up_proj"


def stored(name):
    return load_file(Path(pair(name)[0], "model.safetensors"))


def fields(words, bits):
    return {word >> shift & 2**bits - 1 for word in words.flatten().tolist() for shift in range(0, 32, bits)}


@pytest.mark.parametrize(
    "name, tensor, bits, ends",
    [
        ("awq", f"{FOUR_BITS}.qzeros", 4, {0, 15}),
        # Stored less one: these are 0, 1 and the largest.
        ("gptq", f"{FOUR_BITS}.qzeros", 4, {15, 0, 14}),
        ("gptq", f"{EIGHT_BITS}.qzeros", 8, {255, 0, 254}),
        ("gptq", "lm_head.qzeros", 4, {15, 0, 14}),
        ("gptq-v2", f"{FOUR_BITS}.qzeros", 4, {0, 15}),
        ("gptq-v2", f"{EIGHT_BITS}.qzeros", 8, {0, 255}),
        ("auto-round", f"{FOUR_BITS}.qzeros", 4, {0, 15}),
        ("auto-round", f"{EIGHT_BITS}.qzeros", 8, {0, 255}),
        ("compressed", f"{FOUR_BITS}.weight_zero_point", 4, {0, 15}),
        ("compressed", f"{EIGHT_BITS}.weight_zero_point", 8, {0, 255}),
        ("compressed-mixed", f"{FOUR_BITS}.weight_zero_point", 4, {0, 15}),
    ],
)
def test_zero_points_reach_both_ends(name, tensor, bits, ends):
    assert fields(stored(name)[tensor], bits) >= ends


@pytest.mark.parametrize(
    "name",
    ["gptq-act-order", "auto-round-gptq", "auto-round-awq", "auto-round-compressed", "compressed", "compressed-mixed"],
)
def test_scales_have_both_signs(name):
    (scales,) = (one for key, one in stored(name).items() if key.startswith(FOUR_BITS) and "scale" in key)
    assert 0.2 < (scales < 0).float().mean() < 0.8


@pytest.mark.parametrize("name, part", [("gptq-act-order", "g_idx"), ("compressed-mixed", "weight_g_idx")])
def test_act_order_scatters_the_groups(name, part):
    assert (stored(name)[f"{FOUR_BITS}.{part}"].diff() < 0).float().mean() > 0.25


@pytest.mark.parametrize("name", ["gptq", "auto-round", "auto-round-gptq", "compressed"])
def test_layers_differ_in_their_groups_and_the_head_is_quantized(name):
    weights, twin = stored(name), load_file(Path(pair(name)[1], "model.safetensors"))
    scales = {key.rpartition(".")[0]: one for key, one in weights.items() if "scale" in key}
    sizes = {twin[f"{layer}.weight"].numel() // one.numel() for layer, one in scales.items()}
    assert sizes >= {32, 64, 128, 512} and "lm_head" in scales and f"{FOUR_BITS}.bias" in weights
    assert weights["model.layers.1.self_attn.o_proj.weight"].dtype in (torch.float16, torch.bfloat16)


@pytest.mark.parametrize(
    "name, packing",
    [("auto-round", ""), ("auto-round-gptq", ":auto_gptq"), ("auto-round-awq", ":auto_awq")],
)
def test_auto_round_kept_the_packing_that_it_was_asked_for(name, packing):
    config = json.loads(Path(pair(name)[0], "config.json").read_text())
    assert config["quantization_config"]["packing_format"] == f"auto_round{packing}"

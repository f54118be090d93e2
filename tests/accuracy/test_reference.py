"""The model that `validate` holds a server to."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_amd_layers.accuracy.validation import parity, reference
from sglang_amd_layers.accuracy.validation.parity import Trace
from sglang_amd_layers.accuracy.validation.reference import load_reference, reference_traces
from sglang_amd_layers.errors import UserError
from tests import checkpoints, quantized_checkpoints
from tests.servers import token_prompts


def trace_of(length):
    (tokens,) = token_prompts(length)
    return Trace(tokens, length - 20, [{token: 0.0} for token in tokens[1:]])


@pytest.mark.parametrize("scheme", ["block", "tensor", "channel"])
def test_an_fp8_checkpoint_gives_its_dequantized_weights(tmp_path, scheme):
    made = checkpoints.seeded_fp8(tmp_path, scheme, kv_scales=(2, 3))
    read, exact = (load_reference(model).state_dict() for model in made)
    torch.testing.assert_close(read, exact, rtol=0, atol=0)


@pytest.mark.parametrize("name", quantized_checkpoints.NAMES + quantized_checkpoints.EXPERT_NAMES)
def test_each_format_is_read_as_its_own_tool_reads_it(name):
    read, exact = (load_reference(model).state_dict() for model in quantized_checkpoints.pair(name))
    torch.testing.assert_close(read, exact, rtol=0, atol=0)


def copy_of(name, folder):
    model, twin = quantized_checkpoints.pair(name)
    return shutil.copytree(model, folder / "model") / "model.safetensors", twin


def test_a_symmetric_gptq_export_may_store_its_zero_points_as_they_are(tmp_path):
    path, twin = copy_of("gptq-act-order", tmp_path)
    eights = torch.tensor(0x88888888).int()
    weights = {name: one.fill_(eights) if "qzeros" in name else one for name, one in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    read, exact = (load_reference(model).state_dict() for model in (str(path.parent), twin))
    torch.testing.assert_close(read, exact, rtol=0, atol=0)


def test_a_width_that_cannot_be_read_is_named(tmp_path):
    path, _ = copy_of("gptq", tmp_path)
    weights = load_file(path)
    weights["lm_head.qzeros"] = weights["lm_head.qzeros"][:, ::2].contiguous()
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(UserError, match="lm_head holds neither 4- nor 8-bit"):
        load_reference(str(path.parent))


@pytest.mark.parametrize(
    "method, named",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "transform_config": {"u": {}}},
            "transformed",
        ),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "qscheme": "per_group"}}}, "fp4"),
    ],
)
def test_weights_that_cannot_be_read_are_named(tmp_path, method, named):
    checkpoints.seeded(tmp_path)
    checkpoints.change_config(tmp_path, quantization_config=method)
    with pytest.raises(UserError, match=f"{named}.* weights cannot be read"):
        load_reference(str(tmp_path))


def test_a_missing_weight_is_not_made_up(tmp_path):
    path = Path(checkpoints.seeded(tmp_path), "model.safetensors")
    save_file({name: one for name, one in load_file(path).items() if name != "lm_head.weight"}, path, {"format": "pt"})
    with pytest.raises(UserError, match=r"has no lm_head\.weight"):
        load_reference(str(tmp_path))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5"])
def test_a_long_prompt_in_parts_is_the_prompt_whole(tmp_path, family):
    model, trace = load_reference(checkpoints.seeded(tmp_path, family)), trace_of(600)
    whole = model(torch.tensor([trace.tokens])).logits[0, :-1].log_softmax(-1)[range(599), trace.tokens[1:]]
    (in_parts,) = reference_traces(model, [trace])
    torch.testing.assert_close(
        torch.tensor([[*one.values()] for one in in_parts.logprobs])[:, 0], whole, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_in_float32_errs_as_much_as_running_in_that_dtype(tmp_path, dtype):
    model, traces = load_reference(checkpoints.seeded(tmp_path)), [trace_of(300)]
    exact = reference_traces(model, traces)
    with reference.rounding(model, dtype):
        rounded = parity.drift(reference_traces(model, traces), exact)
    assert reference_traces(model, traces) == exact
    narrow = type(model).from_pretrained(tmp_path, dtype=dtype, attn_implementation="eager")
    real = parity.drift(reference_traces(narrow, traces), exact)
    assert 0.6 < rounded.prefill / real.prefill < 1.1

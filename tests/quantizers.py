"""Writes small seeded checkpoints with each format's own tool, and a float32 twin of each with that tool's reader.

`tests.quantized_checkpoints` runs it, in a process that has the tools on its path.
"""

import gc
import json
import os
import shutil
import sys
import tempfile
import zlib
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round.utils.device import CpuInfo
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils.match import is_match
from quark.torch import ModelQuantizer, export_safetensors, import_model_from_safetensors
from quark.torch.quantization.config.config import Int4PerGroupSpec, QConfig, QLayerConfig
from safetensors.torch import load_file, save_file

from tests import checkpoints

SIZES = {"num_attention_heads": 4, "attention_bias": True}
# A row of one sign has its zero points at an end. An odd step takes such rows through every place in a word.
POSITIVE, NEGATIVE = slice(0, None, 17), slice(9, None, 17)
# The model-free mode starts workers that each import the tools again, and the low-memory one leaves a head unpacked.
ROUND_TO_NEAREST = {
    "iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "low_cpu_mem_usage": False, "device_map": "cpu",
}  # fmt: skip


def weights_of(folder):
    return {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}


def save_weights(folder, weights):
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.index.json")]:
        path.unlink()
    save_file({name: one.contiguous() for name, one in weights.items()}, folder / "model.safetensors", {"format": "pt"})


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def set_method(folder, method):
    checkpoints.change_config(folder, quantization_config=method)
    for path in folder.glob("quantiz*_config.json"):
        path.write_text(json.dumps(method))


def write_source(folder, dtype, family):
    checkpoints.seeded(folder, family, dtype, **SIZES if family.startswith("qwen3") else {})
    weights = weights_of(folder)
    for name, weight in weights.items():
        if name.endswith(("proj.weight", "lm_head.weight")):
            weight[POSITIVE], weight[NEGATIVE] = weight[POSITIVE].abs(), -weight[NEGATIVE].abs()
    save_weights(folder, weights)


def layers_with(part, stored):
    return [name.removesuffix(f".{part}") for name in stored if name.endswith(f".{part}")]


def input_order(layer, inputs):
    """Projections of one input share an order, as they do after a real calibration."""
    key = layer if layer.endswith(("o_proj", "down_proj")) else layer.rpartition(".")[0]
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))


def read_gptq(stored, layer, inputs, reader):
    qweight, qzeros, scales = (stored[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales"))
    bits, pieces = 32 * len(qweight) // inputs, []
    # With `g_idx`, the reader drops the outputs past the number of inputs.
    for parts in zip(*(one.chunk(scales.shape[1] // 64, 1) for one in (qweight, qzeros, scales.float())), strict=True):
        linear = reader.QuantLinear(bits, inputs // len(scales), inputs, 64, bias=False)
        linear.qweight, linear.qzeros, linear.scales = parts
        if f"{layer}.g_idx" in stored:
            linear.g_idx = stored[f"{layer}.g_idx"]
        pieces.append(linear(torch.eye(inputs)).T)
    return torch.cat(pieces)


def read_auto_round(source, folder):
    stored, plain, method = weights_of(folder), weights_of(source), method_of(folder)
    if method["quant_method"] == "compressed-tensors":
        return read_compressed_tensors(folder)
    packing = method.get("packing_format") or method.get("checkpoint_format") or method["quant_method"]
    read = {}
    for layer in layers_with("qweight", stored):
        inputs = plain[f"{layer}.weight"].shape[1]
        if packing.endswith("awq"):
            qweight, qzeros, scales = (stored[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales"))
            read[layer] = dequantize_gemm(qweight, qzeros, scales.float(), 4, inputs // len(scales)).T
        else:
            read[layer] = read_gptq(
                stored, layer, inputs, qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
            )
    return read


def by_auto_round(source, folder, packing, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        tool = AutoRound(str(source), scheme="W4A16", **ROUND_TO_NEAREST, **settings)
        tool.quantize_and_save(scratch, format=packing)
        (config,) = Path(scratch).rglob("config.json")
        shutil.copytree(config.parent, folder)
    return read_auto_round(source, folder)


def gptq_with_wrapped_zeros(source, folder, **settings):
    """GPTQ stores a zero point less one. For a 0, that either wraps to all ones or, as in auto-round, stops at 0.

    Every other such row is changed to the first form, which auto-round's reader would take for a 16.
    """
    read, stored = by_auto_round(source, folder, "auto_gptq", **settings), weights_of(folder)
    for layer, weight in read.items():
        qzeros, scales = stored[f"{layer}.qzeros"], stored[f"{layer}.scales"]
        bits = 32 * qzeros.shape[1] // len(weight)
        for row in range(len(weight))[POSITIVE][::2]:
            word, shift = divmod(row * bits, 32)
            field = torch.tensor(2**bits - 1 << shift).int()
            assert not (qzeros[:, word] & field).any()
            qzeros[:, word] |= field
            weight[row] += scales[:, row].float().repeat_interleave(weight.shape[1] // len(scales))
    save_weights(folder, stored)
    return read


def gptq_in_act_order(source, folder, **settings):
    """auto-round has no act-order, so the groups of its `g_idx` are shuffled."""
    by_auto_round(source, folder, "auto_gptq", **settings)
    stored = weights_of(folder)
    for layer in layers_with("g_idx", stored):
        groups = stored[f"{layer}.g_idx"]
        stored[f"{layer}.g_idx"] = groups[input_order(layer, len(groups))]
    save_weights(folder, stored)
    set_method(folder, method_of(folder) | {"desc_act": True})
    return read_auto_round(source, folder)


def gptq_v2(source, folder, group_size):
    """The tensors of auto-round's own packing are those of GPTQ v2, less `g_idx`."""
    read = by_auto_round(
        source, folder, "auto_round", group_size=group_size, sym=False, layer_config={"mlp": {"bits": 8}}
    )
    assert method_of(folder)["packing_format"] == "auto_round"
    groups = {f"{layer}.g_idx": torch.arange(weight.shape[1]).int() // group_size for layer, weight in read.items()}
    save_weights(folder, weights_of(folder) | groups)
    method = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False, "desc_act": False}
    set_method(folder, method | {"bits": 4, "group_size": group_size, "dynamic": {r"+:.*\.mlp\.": {"bits": 8}}})
    return read


def read_compressed_tensors(folder):
    stored, config, read = weights_of(folder), ct.QuantizationConfig.model_validate(method_of(folder)), {}
    for layer in layers_with("weight_scale", stored):
        groups = sorted(config.config_groups.values(), key=lambda group: group.targets == ["Linear"])
        scheme = next(group for group in groups if is_match(layer, torch.nn.Linear(1, 1), group.targets))
        parts = {name.rpartition(".")[2]: one for name, one in stored.items() if name.startswith(f"{layer}.")}
        reader = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        read[layer] = reader.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]
    return read


def calibrate(layer, module):
    """Sets what llm-compressor's observer would. Every third row of integers gets negative scales."""
    weight, arguments = module.weight.data.clone(), module.quantization_scheme.weights
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(1 / 16)
    if arguments.strategy == "tensor":
        module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(*weight.aminmax(), arguments)
        return
    signs = torch.ones(len(weight), 1, dtype=weight.dtype)
    if arguments.type == "int":
        signs[::3] = -1
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.data = input_order(layer, weight.shape[1]).int() // arguments.group_size
        weight = weight[:, module.weight_g_idx.argsort()]
    groups = (weight * signs).unflatten(1, (module.weight_scale.shape[1], -1))
    scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
    module.weight_scale.data, module.weight_zero_point.data = scale * signs, zero_point


def with_linear_experts(source):
    """transformers stacks a layer's experts, and the tools want them as the checkpoint has them."""
    model, stored = transformers.AutoModelForCausalLM.from_pretrained(source), weights_of(source)
    for mlp in (layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")):
        # The router has a row for each, also after auto-round has swapped the class that holds them.
        mlp.experts = torch.nn.ModuleList(torch.nn.Module() for _ in mlp.gate.weight)
    for name in (name for name in layers_with("weight", stored) if ".experts." in name):
        weight = stored[f"{name}.weight"]
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
        linear.weight.data = weight
        model.set_submodule(name, linear)
    return model


def by_compressed_tensors(source, folder, schemes, ignore=("lm_head",)):
    model = with_linear_experts(source)
    groups = {f"group_{i}": {"targets": [target], **scheme} for i, (target, scheme) in enumerate(schemes.items())}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            calibrate(layer, module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder)
    save_weights(folder, model.state_dict())
    compressor.update_config(folder)
    return read_compressed_tensors(folder)


def by_quark(source, folder, group_size, other_sizes, exclude):
    def groups_of(size):
        return QLayerConfig(weight=Int4PerGroupSpec(ch_axis=-1, group_size=size).to_quantization_spec())

    others = {pattern: groups_of(size) for pattern, size in other_sizes.items()}
    config = QConfig(global_quant_config=groups_of(group_size), layer_quant_config=others, exclude=exclude)
    load = partial(with_linear_experts, source)
    export_safetensors(ModelQuantizer(config).quantize_model(load()), folder)
    checkpoints.save_tokenizer(folder)
    model, read = import_model_from_safetensors(load(), str(folder), device="cpu").float(), {}
    for layer in layers_with("weight_scale", weights_of(folder)):
        linear = model.get_submodule(layer)
        linear.bias = None
        read[layer] = linear(torch.eye(linear.in_features)).detach().T
    return read


def integers(bits=4, group_size=None, symmetric=True, **more):
    grouping = {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    return {"weights": {"type": "int", "num_bits": bits, "symmetric": symmetric, **grouping, **more}}


W8A8 = integers(8) | {"input_activations": {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}}
FP8 = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
TENSOR_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
SKIPPED = "model.layers.1.self_attn.o_proj"
BY_LAYER = {
    "model.layers.0.self_attn.o_proj": {"bits": 4, "group_size": 32},
    "model.layers.0.mlp.gate_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.mlp.up_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.mlp.down_proj": {"bits": 4, "group_size": -1},
    "model.layers.1.mlp.down_proj": {"bits": 4, "group_size": 64},
    SKIPPED: {"bits": 16},
    "lm_head": {"bits": 4, "group_size": 32},
}
SKIPPING = {SKIPPED: {"bits": 16}}
SMALL_GROUPS = {"group_size": 32, "layer_config": SKIPPING}
FP16, BF16 = torch.float16, torch.bfloat16
# name -> (the source's dtype, the writer, its settings)
RECIPES = {
    "awq": (BF16, by_auto_round, {"packing": "auto_awq", "sym": False, "layer_config": SKIPPING}),
    "gptq": (BF16, gptq_with_wrapped_zeros, {"sym": False, "layer_config": BY_LAYER}),
    "gptq-act-order": (BF16, gptq_in_act_order, {"sym": True, "group_size": 32}),
    "gptq-v2": (BF16, gptq_v2, {"group_size": 64}),
    "auto-round": (BF16, by_auto_round, {"packing": "auto_round", "sym": False, "layer_config": BY_LAYER}),
    "auto-round-gptq": (BF16, by_auto_round, {"packing": "auto_round:auto_gptq", "layer_config": BY_LAYER}),
    "auto-round-awq": (BF16, by_auto_round, {"packing": "auto_round:auto_awq", **SMALL_GROUPS}),
    "auto-round-compressed": (BF16, by_auto_round, {"packing": "llm_compressor", **SMALL_GROUPS}),
    "compressed": (FP16, by_compressed_tensors, {"ignore": [SKIPPED], "schemes": {
        r"re:.*0\.self_attn\.[qkv]_proj": integers(4, 128, symmetric=False),
        r"re:.*0\.self_attn\.o_proj": integers(4, 32, symmetric=False),
        r"re:.*0\.mlp\.(gate|up)_proj": integers(8, 64, symmetric=False),
        r"re:.*0\.mlp\.down_proj": integers(4, symmetric=False),
        r"re:.*1\.self_attn\.[qkv]_proj": integers(4, 64, actorder="weight"),
        r"re:.*1\.mlp\.(gate|up)_proj": integers(4),
        r"re:.*1\.mlp\.down_proj": integers(8, 128),
        "re:.*lm_head": integers(4, 32),
    }}),
    "compressed-mixed": (FP16, by_compressed_tensors, {"schemes": {
        r"re:.*0\.self_attn\..*_proj": integers(4, 32, symmetric=False, actorder="group"),
        r"re:.*0\.mlp\..*_proj": integers(4, 128, actorder="group"),
        r"re:.*1\.self_attn\..*_proj": W8A8,
        r"re:.*1\.mlp\..*_proj": FP8,
    }}),
    "w8a8": (BF16, by_compressed_tensors, {"schemes": {"Linear": W8A8}}),
    "fp8-weights": (FP16, by_compressed_tensors, {"schemes": {"Linear": FP8}}),
    "quark": (FP16, by_quark, {
        "group_size": 128, "other_sizes": {"*0.mlp.down_proj": 32, "*0.self_attn.*": 64},
        "exclude": [SKIPPED, "lm_head"],
    }),
    "moe-awq": (BF16, by_auto_round, {"packing": "auto_awq", "sym": False}),
    "moe-gptq": (BF16, gptq_with_wrapped_zeros, {"sym": False, "group_size": 64}),
    "moe-act-order": (BF16, gptq_in_act_order, {"sym": True, "group_size": 32}),
    "moe-auto-round": (BF16, by_auto_round, {"packing": "auto_round", "sym": False}),
    "moe-compressed": (FP16, by_compressed_tensors, {"schemes": {
        r"re:.*0\.mlp\.experts.*_proj": integers(4, 32, symmetric=False),
        r"re:.*1\.mlp\.experts.*_proj": integers(4, 128),
        r"re:.*self_attn\..*_proj": integers(4, 32),
    }}),
    "moe-8-bit": (FP16, by_compressed_tensors, {"schemes": {
        r"re:.*0\.mlp\.experts.*_proj": W8A8, r"re:.*1\.mlp\.experts.*_proj": FP8,
        r"re:.*self_attn\..*_proj": integers(8, 64),
    }}),
    "moe-quark": (FP16, by_quark, {"group_size": 128, "other_sizes": {}, "exclude": ["lm_head", "*.mlp.gate"]}),
    "mla-awq": (BF16, by_auto_round, {"packing": "auto_awq", "sym": False}),
    "mla-gptq": (BF16, by_auto_round, {"packing": "auto_gptq", "sym": True, "group_size": 64}),
    "mla-compressed": (FP16, by_compressed_tensors, {"schemes": {
        r"re:.*_proj(_with_mqa)?$": integers(4, 32, symmetric=False),
    }}),
    "mla-w8a8": (FP16, by_compressed_tensors, {"schemes": {r"re:.*_proj(_with_mqa)?$": W8A8}}),
    "mla-per-tensor": (FP16, by_compressed_tensors, {"schemes": {
        r"re:.*0\.self_attn\..*_proj(_with_mqa)?$": W8A8 | integers(8, strategy="tensor"),
        r"re:.*1\.self_attn\..*_proj(_with_mqa)?$": {"weights": TENSOR_FP8, "input_activations": TENSOR_FP8},
    }}),
    "mla-quark": (FP16, by_quark, {"group_size": 32, "other_sizes": {}, "exclude": ["lm_head", "*.mlp.gate"]}),
}  # fmt: skip


def write(folder, writer, settings):
    """The twin starts as the source, and takes what the tool stored: some round the biases to float16."""
    model, twin = folder / "model", folder / "twin"
    read = {f"{layer}.weight": weight for layer, weight in writer(twin, model, **deepcopy(settings)).items()}
    stored = weights_of(model) | read
    save_weights(twin, {name: stored[name].float() for name in weights_of(twin)})


if __name__ == "__main__":
    # auto-round collects garbage after every step, which otherwise takes most of its time.
    gc.freeze()
    # On a CPU without bfloat16 instructions it would work in float32, and write other checkpoints. torch needs none.
    CpuInfo.bf16 = property(lambda self: True)
    os.environ["AR_ALLOW_W8_ASYM"] = "1"
    # All first, since a tool that has run changes how transformers saves experts.
    for name in sys.argv[2:]:
        family = {"moe": "qwen3_moe", "mla": "glm4_moe_lite"}.get(name[:3], "qwen3")
        # GLM's joined projections are refused in Quark INT4.
        family = "deepseek_v2" if name == "mla-quark" else family
        write_source(Path(sys.argv[1], name, "twin"), RECIPES[name][0], family)
    for name in sys.argv[2:]:
        write(Path(sys.argv[1], name), *RECIPES[name][1:])

"""A quantized checkpoint's weights in float32, for transformers. It shares no code with the kernels that serve them."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError

Weights = dict[str, Tensor]
Method = dict[str, Any]
# The place of each output in a word of eight, as AWQ packs them.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# They say how a server rounds activations or its KV cache, which the reference does not.
_NOT_WEIGHTS = ("input_scale", "input_zero_point", "k_scale", "v_scale", "kv_scale")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


def _layers(stored: Weights, part: str) -> list[str]:
    return [name.removesuffix(f".{part}") for name in stored if name.endswith(f".{part}")]


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's words as their unsigned fields, the lowest first."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & 2**bits - 1).flatten(1)


def _awq_fields(words: Tensor) -> Tensor:
    return _fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _width(layer: str, words: Tensor, values: int) -> int:
    """The bits of each value, if a row of `words` holds so many. It can differ from one layer to the next."""
    for bits in (4, 8):
        if words.dtype == torch.int32 and words.shape[1] == math.ceil(values * bits / 32):
            return bits
    raise UserError(f"{layer} holds neither 4- nor 8-bit integers, so it cannot be read here")


def _weight(layer: str, codes: Tensor, zeros: Tensor | int, scales: Tensor, groups: Tensor | None = None) -> Tensor:
    """`codes` is [outputs, inputs]; `zeros` and `scales` are [outputs, groups]; `groups` is that of each input."""
    if groups is None:
        size, left_over = divmod(codes.shape[1], scales.shape[1])
        if left_over:
            raise UserError(f"{layer} has groups of unequal sizes, which cannot be read here")
        groups = torch.arange(codes.shape[1]) // size
    each_zero = zeros[:, groups] if isinstance(zeros, Tensor) else zeros
    return ((codes.float() - each_zero) * scales.float()[:, groups]).contiguous()


def _groups(inputs: int, count: int, method: Method) -> Tensor | None:
    """By the config's size, which alone can tell of a short last group. None for a layer with a size of its own."""
    size = method.get("group_size") or -1
    return torch.arange(inputs) // size if size > 0 and math.ceil(inputs / size) == count else None


def _awq(stored: Weights, method: Method) -> None:
    for layer in _layers(stored, "qweight"):
        words, zeros, scales = (stored.pop(f"{layer}.{part}") for part in ("qweight", "qzeros", "scales"))
        if _width(layer, words, scales.shape[1]) != 4:
            raise UserError(f"{layer} is 8-bit AWQ, which cannot be read here")
        groups = _groups(len(words), len(scales), method)
        stored[f"{layer}.weight"] = _weight(layer, _awq_fields(words).T, _awq_fields(zeros).T, scales.T, groups)


def _gptq(stored: Weights, method: Method, zeros_are_less_one: bool = False) -> None:
    for layer in _layers(stored, "qweight"):
        words, zeros, scales = (stored.pop(f"{layer}.{part}") for part in ("qweight", "qzeros", "scales"))
        bits = _width(layer, zeros, scales.shape[1])
        codes, zeros = _fields(words.T, bits), _fields(zeros, bits).T
        # Some symmetric exports store the midpoint itself.
        if zeros_are_less_one and not (method.get("sym") and (zeros == 2 ** (bits - 1)).all()):
            zeros = (zeros + 1) % 2**bits
        groups = stored.pop(f"{layer}.g_idx", _groups(codes.shape[1], len(scales), method))
        stored[f"{layer}.weight"] = _weight(layer, codes, zeros, scales.T, groups)


def _quark(stored: Weights, method: Method) -> None:
    def signed(words: Tensor) -> Tensor:
        nibbles = _awq_fields(words) if method["export"]["pack_method"] == "reorder" else _fields(words, 4)
        return torch.where(nibbles < 8, nibbles, nibbles - 16).T

    for layer in _layers(stored, "weight_scale"):
        codes, zeros = (signed(stored.pop(f"{layer}.{part}")) for part in ("weight", "weight_zero_point"))
        stored[f"{layer}.weight"] = _weight(layer, codes, zeros, stored.pop(f"{layer}.weight_scale").T)


def _scaled_bytes(stored: Weights, method: Method) -> None:
    """FP8 or INT8, with a scale for the tensor, or for each row, group or block."""
    schemes = (method.get("config_groups") or {}).values()
    blocks = [method.get("weight_block_size"), *((one.get("weights") or {}).get("block_structure") for one in schemes)]
    for name in [name for name in stored if name.endswith((".weight_scale", ".weight_scale_inv"))]:
        layer, scale = name.rpartition(".")[0], stored.pop(name)
        weight = stored[f"{layer}.weight"]
        if weight.dtype not in (torch.float8_e4m3fn, torch.int8) or not scale.is_floating_point():
            raise UserError(f"{layer} is in {weight.dtype} with scales in {scale.dtype}, which cannot be read here")
        scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
        zeros = stored.pop(f"{layer}.weight_zero_point", torch.zeros_like(scale)).float().reshape(scale.shape)
        groups = stored.pop(f"{layer}.weight_g_idx", None)
        for rows, columns in filter(None, blocks):
            if scale.shape == (math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns)):
                scale, zeros = (one.repeat_interleave(rows, 0)[: len(weight)] for one in (scale, zeros))
                groups = torch.arange(weight.shape[1]) // columns
                break
        stored[f"{layer}.weight"] = _weight(layer, weight, zeros, scale, groups)


def _compressed_tensors(stored: Weights, method: Method) -> None:
    for layer in _layers(stored, "weight_packed"):
        words, scales, shape = (stored.pop(f"{layer}.weight_{part}") for part in ("packed", "scale", "shape"))
        outputs, inputs = shape.tolist()
        bits = _width(layer, words, inputs)
        packed_zeros = stored.pop(f"{layer}.weight_zero_point", None)
        zeros = 2 ** (bits - 1) if packed_zeros is None else _fields(packed_zeros.T, bits).T[:outputs]
        codes, groups = _fields(words, bits)[:, :inputs], stored.pop(f"{layer}.weight_g_idx", None)
        stored[f"{layer}.weight"] = _weight(layer, codes, zeros, scales.reshape(len(scales), -1), groups)
    _scaled_bytes(stored, method)


def _mxfp4(stored: Weights, method: Method) -> None:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        blocks, scales = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales")
        stored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()


def _layout(method: Method) -> str:
    """The method, with whichever of its settings says how the tensors are laid out."""
    name = method.get("quant_method")
    if name == "awq":
        return f"awq {str(method.get('version') or 'gemm').lower().rpartition('.')[2]}"
    if name == "gptq":
        return str(method.get("checkpoint_format") or method.get("format") or "gptq")
    if name == "auto-round":
        return str(method.get("packing_format") or "auto_round:auto_gptq")
    if name == "compressed-tensors":
        # A transform rotates the activations as the model runs, so the weights alone do not say what it computes.
        return f"{name} {'transformed' if method.get('transform_config') else method.get('format')}"
    if name == "quark":
        schemes = [method.get("global_quant_config") or {}, *(method.get("layer_quant_config") or {}).values()]
        weights = [one["weight"] for one in schemes if isinstance(one.get("weight"), dict)]
        return " ".join([name, *sorted({f"{one.get('dtype')} {one.get('qscheme')}" for one in weights})])
    return str(name)


_READERS: dict[str, Callable[[Weights, Method], None]] = {
    "fp8": _scaled_bytes,
    "mxfp4": _mxfp4,
    "awq gemm": _awq,
    "gptq": partial(_gptq, zeros_are_less_one=True),
    "gptq_v2": _gptq,
    "auto_round": _gptq,
    "auto_round:auto_gptq": partial(_gptq, zeros_are_less_one=True),
    "auto_round:auto_awq": _awq,
    "quark int4 per_group": _quark,
    **{f"compressed-tensors {name}": _compressed_tensors for name in _COMPRESSED_FORMATS},
}


def dequantized(model: str, revision: str | None, method: Method) -> Weights:
    """`method` is the config's `quantization_config`."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    if (layout := _layout(method)) not in _READERS:
        raise UserError(f"its {layout} weights cannot be read here, only FP8, MXFP4 and 4- or 8-bit integer ones")
    folder = (
        model if Path(model).is_dir() else snapshot_download(model, revision=revision, allow_patterns="*.safetensors")
    )
    stored = {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}
    _READERS[layout](stored, method)
    return {name: tensor for name, tensor in stored.items() if not name.endswith(_NOT_WEIGHTS)}

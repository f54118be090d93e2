"""A quantized checkpoint's weights in float32, for transformers. It shares no code with the kernels that serve them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

Weights = dict[str, Tensor]
# The place of each output in a word of eight, as AWQ packs them.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
# They say how a server rounds activations or its KV cache, which the reference does not.
_NOT_WEIGHTS = ("input_scale", "k_scale", "v_scale", "kv_scale")


def _scaled_fp8(stored: Weights, method: dict[str, Any]) -> None:
    groups = (method.get("config_groups") or {}).values()
    blocks = [
        method.get("weight_block_size"),
        *((group.get("weights") or {}).get("block_structure") for group in groups),
    ]
    for name in [name for name in stored if name.endswith((".weight_scale", ".weight_scale_inv"))]:
        layer, scale = name.rpartition(".")[0], stored.pop(name)
        weight = stored[f"{layer}.weight"]
        if weight.dtype != torch.float8_e4m3fn or not scale.is_floating_point():
            raise UserError(f"{layer} is in {weight.dtype} with scales in {scale.dtype}, which cannot be read here")
        if block := next(filter(None, blocks), None):
            scale = scale.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        scale = scale.reshape(len(scale) if scale.dim() else 1, -1)[: len(weight), : weight.shape[1]]
        stored[f"{layer}.weight"] = weight.float() * scale.float()


def _awq(stored: Weights, method: dict[str, Any]) -> None:
    def unpacked(words: Tensor) -> Tensor:
        return (words[..., None] >> 4 * torch.tensor(_AWQ_NIBBLES, dtype=torch.int32) & 15).flatten(1)

    for layer in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        codes, zeros = (unpacked(stored.pop(f"{layer}.{part}")) for part in ("qweight", "qzeros"))
        scales = stored.pop(f"{layer}.scales").float()
        groups = (codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None]
        stored[f"{layer}.weight"] = groups.flatten(0, 1).T.contiguous()


def _reader(method: dict[str, Any]) -> Callable[[Weights, dict[str, Any]], None]:
    name = method.get("quant_method")
    if name == "fp8" or (name == "compressed-tensors" and method.get("format") == "float-quantized"):
        return _scaled_fp8
    if name == "awq" and method.get("bits") == 4 and str(method.get("version") or "gemm").lower().endswith("gemm"):
        return _awq
    raise UserError(f"its {name} weights cannot be read here, only FP8 and AWQ ones")


def dequantized(model: str, revision: str | None, method: dict[str, Any]) -> Weights:
    """`method` is the config's `quantization_config`."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    read = _reader(method)
    folder = (
        model if Path(model).is_dir() else snapshot_download(model, revision=revision, allow_patterns="*.safetensors")
    )
    stored = {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}
    read(stored, method)
    return {name: tensor for name, tensor in stored.items() if not name.endswith(_NOT_WEIGHTS)}

"""A GGUF file's weights in float32, for transformers. The `gguf` package dequantizes them, and no code of ours."""

import torch
from torch import Tensor

from ...gguf_file.tensors import Source
from ...gguf_file.weights import WeightFile


def _join_the_experts(weights: dict[str, Tensor], model_type: str) -> None:
    for name in [name for name in weights if ".experts.gate_proj" in name]:
        gate, up = weights.pop(name), weights.pop(name.replace("gate_proj", "up_proj"))
        both = torch.stack([gate, up], 2).flatten(1, 2) if model_type == "gpt_oss" else torch.cat([gate, up], 1)
        weights[name.replace("gate_proj", "gate_up_proj")] = both
    if model_type == "gpt_oss":
        weights |= {name: stack.mT.contiguous() for name, stack in weights.items() if stack.dim() == 3}


def gguf_weights(folder: str, model_type: str) -> dict[str, Tensor]:
    import gguf

    file = WeightFile(folder)

    def read(source: Source) -> Tensor:
        values = gguf.dequantize(file.stored_rows(source).numpy(), gguf.GGMLQuantizationType[source.stored.type])
        return torch.from_numpy(values).view(source.stored.shape)

    weights = {name: source.undone(read) for name, source in file.sources.items()}
    _join_the_experts(weights, model_type)
    return weights

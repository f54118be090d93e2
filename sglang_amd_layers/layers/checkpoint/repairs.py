"""Sound checkpoints that a model of SGLang 1.0.1 loads wrongly, and that the audit would otherwise refuse."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .dequantize import Weights


def with_zero_key_biases(weights: Weights, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Whisper's keys have no bias. SGLang fuses them with projections that do, and leaves that part as it finds it."""
    is_whisper = config.hf_config.model_type == "whisper"
    for name, tensor in weights:
        yield name, tensor
        if is_whisper and name.endswith(".self_attn.k_proj.weight"):
            yield name.removesuffix("weight") + "bias", torch.zeros(len(tensor))

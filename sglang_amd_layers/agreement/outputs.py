"""What each side computed, and where the two part."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

# Of the spread of the logits. It is one rounding to bfloat16, and a hundred times float32's own noise.
BOUND = 2**-9

Layers = dict[int, np.ndarray]
"""layer -> the residual stream after it, (tokens, hidden)"""


@dataclass
class Outputs:
    logits: np.ndarray
    """(positions, plain tokens): of the token after each. A row may be shifted, as log-probabilities are."""
    layers: Layers = field(default_factory=dict)


@dataclass
class Served:
    """One request to SGLang."""

    kind: str
    tokens: list[int]
    """Its prompt and its answer."""
    prompt_length: int
    first_scored: int
    outputs: Outputs


@contextmanager
def layer_outputs(model: Any) -> Iterator[Layers]:
    """Of the first pass through the model."""
    found: Layers = {}

    def keep(layer: int, module: Any, inputs: Any, output: Any) -> None:
        first, *rest = output if isinstance(output, tuple) else [output]
        if isinstance(first, Tensor):
            # Many of SGLang's layers leave their last sum to the next one's norm.
            stream = first + sum(part for part in rest[:1] if isinstance(part, Tensor) and part.shape == first.shape)
            found.setdefault(layer, stream.detach().flatten(0, -2).float().cpu().numpy())

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if match := re.search(r"\.(?:layers|h|blocks)\.(\d+)$", path):
                hooks.enter_context(module.register_forward_hook(partial(keep, int(match[1]))))
        yield found


def errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The largest in each row, as a share of that row's spread."""
    return np.nan_to_num(np.abs(found - expected).max(-1) / expected.std(-1), nan=np.inf, posinf=np.inf)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


def _layer(found: Layers, expected: Layers, position: int) -> int | None:
    for layer, stream in sorted(found.items()):
        if layer not in expected or position >= len(stream) or stream.shape[1] != expected[layer].shape[1]:
            return None
        if errors(stream[position], expected[layer][position]) > BOUND:
            return layer
    return None


def judge(requests: list[Served], references: list[Outputs]) -> tuple[float, str | None]:
    """The largest error, and where the first one past the bound is."""
    worst, where = 0.0, None
    for request, reference in zip(requests, references, strict=True):
        found = errors(_centred(request.outputs.logits), _centred(reference.logits[request.first_scored : -1]))
        worst = max(worst, float(found.max()))
        if where is None and found.max() > BOUND:
            position = request.first_scored + int(np.argmax(found > BOUND))
            step = request.kind if position < request.prompt_length else f"decode after {request.kind}"
            layer = _layer(request.outputs.layers, reference.layers, position)
            where = f"from position {position} of {step}" + ("" if layer is None else f", first in layer {layer}")
    return worst, where

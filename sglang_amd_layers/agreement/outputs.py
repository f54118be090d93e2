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

Inputs = dict[str, np.ndarray]
"""A part of a layer, such as its attention or its MLP -> what it was given, (tokens, hidden). In the order of calls.

Outputs would not do: SGLang's layers leave their last sum to the next one.
"""


@dataclass
class Outputs:
    logits: np.ndarray
    """(positions, plain tokens): of the token after each. A row may be shifted, as log-probabilities are."""
    inputs: Inputs = field(default_factory=dict)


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
def recording_inputs(model: Any) -> Iterator[Inputs]:
    """Of the first pass through the model."""
    found: Inputs = {}

    def keep(part: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (one for one in (kwargs.get("hidden_states"), *args) if isinstance(one, Tensor) and one.dim() > 1)
        if (states := next((one for one in given if one.is_floating_point()), None)) is not None:
            found.setdefault(part, states.detach().flatten(0, -2).float().cpu().numpy().copy())

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if match := re.search(r"\.(?:layers|h|blocks)\.(\d+)\.(\w*(?:attn|mixer|mlp|moe|feed_forward))$", path):
                hook = partial(keep, f"layer {match[1]}'s {match[2]}")
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield found


def errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The largest in each row, as a share of that row's spread."""
    return np.nan_to_num(np.abs(found - expected).max(-1) / expected.std(-1), nan=np.inf, posinf=np.inf)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


def _place(found: Inputs, expected: Inputs, position: int) -> str:
    """Among the parts that both sides have."""
    place = ""
    for part, states in found.items():
        if part in expected and position < len(states) and states.shape[1] == expected[part].shape[1]:
            if errors(states[position], expected[part][position]) > BOUND:
                return f", before {part}"
            place = f", in or after {part}"
    return place


def judge(requests: list[Served], references: list[Outputs]) -> tuple[float, str | None]:
    """The largest error, and where the first one past the bound is."""
    worst, where = 0.0, None
    for request, reference in zip(requests, references, strict=True):
        found = errors(_centred(request.outputs.logits), _centred(reference.logits[request.first_scored : -1]))
        worst = max(worst, float(found.max()))
        if where is None and found.max() > BOUND:
            position = request.first_scored + int(np.argmax(found > BOUND))
            step = request.kind if position < request.prompt_length else f"decode after {request.kind}"
            where = f"from position {position} of {step}{_place(request.outputs.inputs, reference.inputs, position)}"
    return worst, where

"""The ops' examples at sizes of the caller's choosing, for benchmarks."""

from collections.abc import Sequence
from typing import Any

from sglang_amd_layers.models.model import ModelShapes
from sglang_amd_layers.ops import norm
from sglang_amd_layers.ops.attention import examples
from sglang_amd_layers.ops.gemm import linear
from sglang_amd_layers.routing.examples import Arguments, Tensors


def norm_arguments(make: Tensors, shape: tuple[int, ...], residual: bool = False) -> Arguments:
    x = make.random(*shape)
    return {"x": x, "weight": make.random(shape[-1]), "residual": make.random(*shape) if residual else None}


def q_norm_arguments(make: Tensors, shapes: ModelShapes, tokens: int) -> Arguments:
    return norm.example(make, tokens, shapes.head, heads=shapes.q_heads, beside=2 * shapes.kv_heads * shapes.head)


def linear_arguments(make: Tensors, m: int, n: int, k: int, padding: int = 0) -> Arguments:
    return linear.example(make, m, n, k, padding=padding)


def _attention_facts(shapes: ModelShapes) -> dict[str, Any]:
    facts = {name: getattr(shapes, name) for name in ("q_heads", "kv_heads", "head", "window", "logit_cap")}
    return facts | {"sinks": shapes.dtype if shapes.sinks else None}


def decode_arguments(make: Tensors, shapes: ModelShapes, lengths: Sequence[int]) -> Arguments:
    return examples.decode_at(make, lengths, **_attention_facts(shapes))


def extend_arguments(make: Tensors, shapes: ModelShapes, new: Sequence[int], prefixes: Sequence[int]) -> Arguments:
    return examples.extend_at(make, new, prefixes, **_attention_facts(shapes))

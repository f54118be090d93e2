"""Example calls of `experts` in each format of weight, and their oracle."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Gating
from ...kernels.quantization.format import FP8_BLOCKS, MXFP4, WeightFormat
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments, Examples, Tensors, tensors_in
from ..activation import activation_oracle
from ..gemm.call import gemm_inputs, sampled_rows
from ..quantization.examples import random_weight, weight_oracle


def example(
    make: Tensors, rows: int, experts: int, top_k: int, hidden: int, width: int, format: str = "",
    down_format: str = "", bias: bool = False, ranks: int = 1, activation: str = "silu", **options: Any,
) -> Arguments:  # fmt: skip
    """Each product is about 1. With several `ranks`, only one's part of the chosen experts is here."""
    gating = Gating(activation, **options)
    arguments = {"x": gemm_inputs(make, rows, 0, hidden, bias=False)["x"], "gating": gating}
    projections = ("gate_up", gating.rows_per_output * width, hidden, format), ("down", hidden, width, down_format)
    for name, n, k, own_format in projections:
        stored = WeightFormat.named(own_format or format) if format else WeightFormat.plain(make.dtype)
        arguments[name] = random_weight(make, stored, (experts, n, k), size=k**-0.5)
        arguments[f"{name}_bias"] = make.random(experts, n, dtype=torch.float32) if bias else None
    ids = make.random(rows, experts * ranks, dtype=torch.float32).argsort()[:, :top_k].int()
    if make.has_values:
        # Every token keeps one expert, so that no row of the result is all zeros.
        ids[:, -1] %= experts
        ids[ids >= experts] = -1
    weights = make.random(rows, top_k, dtype=torch.float32).sigmoid()
    return arguments | {"topk_ids": ids.contiguous(), "topk_weights": weights}


def _crowded(make: Tensors, rows: int = 0, **facts: Any) -> Arguments:
    """Enough tokens for the tallest blocks, however many experts there are. The interpreter gets a few."""
    return example(make, rows or (13 if make.is_shrunk else 70 * facts["experts"] // facts["top_k"]), **facts)


def _projection_oracle(arguments: Arguments, name: str, expert: int, x: Tensor) -> Tensor:
    (format, *tensors), bias = arguments[name], arguments[f"{name}_bias"]
    weight = weight_oracle(Weight(format, *(None if tensor is None else tensor[expert] for tensor in tensors)))
    return x @ weight.T + (0 if bias is None else bias[expert].double())


def _gating_oracle(both: Tensor, gating: Gating) -> Tensor:
    kind, alpha, limit, interleaved = gating
    if kind == "relu2":
        return both * (both + both.abs()) / 2
    gate, up = both.unflatten(1, (-1, 2)).unbind(2) if interleaved else both.chunk(2, 1)
    if kind != "clamped":
        return activation_oracle(gate, kind) * up
    gate = gate.where(gate < limit, limit)
    return gate / (1 + (-alpha * gate).exp()) * (1 + up.where(up.abs() < limit, limit * up.sign()))


def _oracle(arguments: Arguments) -> Tensor:
    x, weights, ids = (sampled_rows(arguments[name]) for name in ("x", "topk_weights", "topk_ids"))
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero().unbind(1)
        both = _projection_oracle(arguments, "gate_up", expert, x[tokens].double())
        result = _projection_oracle(arguments, "down", expert, _gating_oracle(both, arguments["gating"]))
        total.index_add_(0, tokens, result * weights[tokens, slots, None])
    return total


def _rotations(arguments: Arguments) -> list[Arguments]:
    ids, experts = arguments["topk_ids"], len(arguments["down"].codes)
    others = (torch.randperm(experts, dtype=ids.dtype, device=ids.device)[ids].where(ids >= 0, -1) for _ in range(15))
    return [arguments, *(arguments | {"topk_ids": other} for other in others)]


def _bytes_moved(arguments: Arguments) -> int:
    ids = arguments["topk_ids"]
    stored = (tensor for name, tensor in tensors_in(arguments).items() if name.startswith(("gate_up", "down")))
    each = sum(tensor[0].nbytes for tensor in stored)
    return len(ids[ids >= 0].unique()) * each + 2 * arguments["x"].nbytes


_EVEN = {"experts": 4, "top_k": 2, "hidden": 256, "width": 128}
_RAGGED = {"experts": 3, "top_k": 3, "hidden": 160, "width": 96, "ranks": 2}
_GPT_OSS = {"activation": "clamped", "alpha": 1.25, "limit": 1.5, "interleaved": True, "bias": True}
_FORMATS = (
    _EVEN | {"hidden": 136, "width": 40, "activation": "gelu", "bias": True},
    _EVEN | {"format": FP8_BLOCKS.name},
    _EVEN | {"format": "int4 1x128 float16 zero_point", "down_format": "int4 1x32 float16 zero_point"},
    _RAGGED | {"format": "int8 1x0 float32", "down_format": "int8 1x32 float32", "top_k": 1},
    _RAGGED | {"format": "int4 1x32 float32", "activation": "relu2"},
    _RAGGED | {"format": MXFP4.name} | _GPT_OSS,
    _EVEN | {"format": "q4_k 1x256 float16", "down_format": "q6_k 1x128 float16"},
)
EXAMPLES = Examples(
    example, decode_rows=(1, 13, 100), timed=True, oracle=_oracle, sample=sampled_rows, rotations=_rotations,
    stress_case=_crowded, bytes_moved=_bytes_moved,
    options=tuple(facts | {"rows": rows} for facts in _FORMATS for rows in (13, 1)),
)  # fmt: skip

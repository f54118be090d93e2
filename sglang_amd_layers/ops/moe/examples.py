"""Example calls of `experts` in each format of weight, and their exact results."""

import math
from typing import Any

import torch
from torch import Tensor

from ...routing.examples import Arguments, Examples, Tensors
from ..activation import exact_activation
from ..gemm.call import gemm_inputs, sampled_rows
from ..quantization.int_linear import exact_codes, exact_integers

_MXFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# format -> its bits, and about the size of a random code
_CODES = {"fp8": (8, 100), "int8": (8, 100), "int4": (4, 6), "mxfp4": (4, 3)}


def _quantized(
    make: Tensors, shape: tuple[int, int, int], weights: str, groups: int, scale_rows: int, scale_dtype: str
) -> tuple[Tensor, Tensor]:
    (experts, n, k), (bits, size) = shape, _CODES[weights]
    codes = make.random_bytes(experts, n, k * bits // 8)
    scale = make.random(experts, groups, n // scale_rows, dtype=torch.float32)
    if make.has_values and weights == "mxfp4":
        scale = (scale.clamp(-1, 1) + 127 - math.log2(size * k**0.5)).round()
    elif make.has_values:
        scale = (scale / 2 + scale.sign() / 2) / (size * k**0.5)
    if make.has_values and weights == "fp8":
        # The two codes that stand for NaN.
        codes.clamp_(max=254).view(torch.int8).clamp_(max=126)
    return codes.view(torch.float8_e4m3fn if weights == "fp8" else torch.int32), scale.to(getattr(torch, scale_dtype))


def example(
    make: Tensors, rows: int, experts: int, top_k: int, hidden: int, width: int, weights: str = "plain",
    groups: int = 1, down_groups: int = 1, scale_rows: int = 1, scale_dtype: str = "float32", zeros: bool = False,
    bias: bool = False, ranks: int = 1, **gating: object,
) -> Arguments:  # fmt: skip
    """Each product is about 1. With several `ranks`, only one's share of the chosen experts is here."""
    arguments = {"x": gemm_inputs(make, rows, 0, hidden, bias=False)["x"], "activation": "silu", **gating}
    first_rows = width if arguments["activation"] == "relu2" else 2 * width
    for name, n, k, count in (("gate_up", first_rows, hidden, groups), ("down", hidden, width, down_groups)):
        if weights == "plain":
            arguments[name] = make.random(experts, n, k).mul_(k**-0.5)
        else:
            pair = _quantized(make, (experts, n, k), weights, count, scale_rows, scale_dtype)
            arguments[name], arguments[f"{name}_scale"] = pair
        if zeros:
            arguments[f"{name}_zero"] = make.random_bytes(experts, count, n, below=2 ** _CODES[weights][0])
        if bias:
            arguments[f"{name}_bias"] = make.random(experts, n, dtype=torch.float32)
    ids = make.random(rows, experts * ranks, dtype=torch.float32).argsort()[:, :top_k].int()
    if make.has_values:
        # Every token keeps one expert, so that no row of the result is all zeros.
        ids[:, -1] %= experts
        ids[ids >= experts] = -1
    return arguments | {"ids": ids.contiguous(), "shares": make.random(rows, top_k, dtype=torch.float32).sigmoid()}


def _crowded(make: Tensors, rows: int = 0, **facts: Any) -> Arguments:
    """Enough tokens for the tallest tiles, however many experts there are. The interpreter gets a few."""
    return example(make, rows or (13 if make.is_shrunk else 70 * facts["experts"] // facts["top_k"]), **facts)


def _exact_mxfp4(weight: Tensor, k: int) -> Tensor:
    """Read as integers, the two codes of a byte are eight apart. Each one's magnitude is in the other's nibble."""
    low, high = exact_codes(weight, k).unflatten(1, (-1, 2, 8)).unbind(2)
    magnitudes, signs = torch.stack([high % 8, low // 2], 2).flatten(1), torch.stack([low % 2, high // 8], 2).flatten(1)
    return weight.new_tensor(_MXFP4_MAGNITUDES, dtype=torch.float64)[magnitudes] * (1 - 2 * signs)


def _exact_projection(arguments: Arguments, name: str, expert: int, x: Tensor) -> Tensor:
    stored = (arguments.get(f"{name}_{part}") for part in ("scale", "zero", "bias"))
    scale, zero, bias = (None if tensor is None else tensor[expert] for tensor in stored)
    weight, k = arguments[name][expert], x.shape[1]
    if scale is None:
        weight = weight.double()
    elif weight.is_floating_point():
        factors = scale.T.double().repeat_interleave(len(weight) // scale.shape[1], 0)
        weight = weight.double() * factors.repeat_interleave(k // len(scale), 1)
    elif scale.dtype == torch.uint8:
        factors = 2.0 ** (scale.T.double() - 127)
        weight = _exact_mxfp4(weight, k) * factors.repeat_interleave(k // len(scale), 1)
    else:
        weight = exact_integers(weight, scale, zero, k)
    return x @ weight.T + (0 if bias is None else bias.double())


def _exact_gating(both: Tensor, arguments: Arguments) -> Tensor:
    if arguments["activation"] == "relu2":
        return both * (both + both.abs()) / 2
    gate, up = both.unflatten(1, (-1, 2)).unbind(2) if arguments.get("interleaved") else both.chunk(2, 1)
    if (kind := arguments["activation"]) != "clamped":
        return exact_activation(gate, kind) * up
    alpha, limit = arguments["alpha"], arguments["limit"]
    gate = gate.where(gate < limit, limit)
    return gate / (1 + (-alpha * gate).exp()) * (1 + up.where(up.abs() < limit, limit * up.sign()))


def _exact(arguments: Arguments) -> Tensor:
    x, shares, ids = (sampled_rows(arguments[name]) for name in ("x", "shares", "ids"))
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero().unbind(1)
        between = _exact_gating(_exact_projection(arguments, "gate_up", expert, x[tokens].double()), arguments)
        total.index_add_(0, tokens, _exact_projection(arguments, "down", expert, between) * shares[tokens, slots, None])
    return total


def _turns(arguments: Arguments) -> list[Arguments]:
    ids, experts = arguments["ids"], len(arguments["down"])
    others = (torch.randperm(experts, dtype=ids.dtype, device=ids.device)[ids].where(ids >= 0, -1) for _ in range(15))
    return [arguments, *(arguments | {"ids": other} for other in others)]


def _bytes_moved(arguments: Arguments) -> int:
    ids = arguments["ids"]
    each = sum(value[0].nbytes for name, value in arguments.items() if name.startswith(("gate_up", "down")))
    return len(ids[ids >= 0].unique()) * each + 2 * arguments["x"].nbytes


_EVEN = {"experts": 4, "top_k": 2, "hidden": 256, "width": 128}
_RAGGED = {"experts": 3, "top_k": 3, "hidden": 160, "width": 96, "groups": 5, "down_groups": 3, "ranks": 2}
_GPT_OSS = {"activation": "clamped", "alpha": 1.25, "limit": 1.5, "interleaved": True, "bias": True}
_FORMATS = (
    _EVEN | {"hidden": 136, "width": 40, "activation": "gelu", "bias": True},
    _EVEN | {"weights": "fp8", "groups": 2, "scale_rows": 128},
    _EVEN | {"weights": "int4", "groups": 2, "down_groups": 4, "zeros": True, "scale_dtype": "float16"},
    _RAGGED | {"weights": "int8", "groups": 1, "top_k": 1},
    _RAGGED | {"weights": "int4", "activation": "relu2"},
    _RAGGED | {"weights": "mxfp4", "scale_dtype": "uint8"} | _GPT_OSS,
)
EXAMPLES = Examples(
    example, decode_rows=(1, 13, 100), timed=True, exact=_exact, sample=sampled_rows, turns=_turns, trial=_crowded,
    bytes_moved=_bytes_moved, options=tuple(facts | {"rows": rows} for facts in _FORMATS for rows in (13, 1)),
)  # fmt: skip

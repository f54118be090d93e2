"""Ways to run a case: its op's routes, and the kernels that SGLang calls itself, which need set-up first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..hardware.machine import Machine
from ..kernels.attention.softmax import Scoring
from ..kernels.quantization.format import FP8_BLOCKS
from ..layers.baselines import experts, fp8, kernels, qk_rope
from ..ops.attention import aiter_attention
from ..ops.attention.attention import ExtendCall
from ..ops.attention.delta_rule import DeltaRuleCall
from ..ops.gates import no_aiter, no_triton
from ..ops.quantization.linear import QuantizedLinearCall
from ..routing.examples import Arguments
from .cases import EVERY_OPTION, Case
from .compare import chained_unit

Run = Callable[[], Any]
_DECODE = ("q", "k_cache", "v_cache", "kv_indptr", "kv_indices")
_EXTEND = ("q", "k", "v", "k_cache", "v_cache", "qo_indptr", "kv_indptr", "kv_indices")


def _scoring(arguments: Arguments) -> Scoring:
    options = {name: arguments[name] for name in ("logit_cap", "k_scale", "v_scale", "causal") if name in arguments}
    return Scoring(arguments.get("scale") or arguments["q"].shape[-1] ** -0.5, **options)


def whole_sequences(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An extend call as libraries want it: (k_cache, v_cache, indptr, indices), with the new tokens in the cache."""
    keys, values = (
        torch.cat([arguments[f"{name}_cache"] * arguments.get(f"{name}_scale", 1), arguments[name]]) for name in "kv"
    )
    prefixes = arguments["kv_indices"].split(arguments["kv_indptr"].diff().tolist())
    fresh = torch.arange(len(arguments["k_cache"]), len(keys), device=keys.device).split(
        arguments["qo_indptr"].diff().tolist()
    )
    indices = torch.cat([part for request in zip(prefixes, fresh, strict=True) for part in request])
    return keys, values, (arguments["kv_indptr"] + arguments["qo_indptr"]).int(), indices.int()


def _aiter_decode(arguments: Arguments) -> Run:
    q, keys, values, indptr, indices = (arguments[name] for name in _DECODE)
    scoring, out, lengths = _scoring(arguments), torch.empty_like(q), indptr.diff().tolist()
    # SGLang's backend has no empty requests, and its timing should not pay for them.
    return aiter_attention.prepare_decode(q, keys, values, indptr, indices, scoring, out, max(lengths), 0 in lengths)


def _aiter_extend(arguments: Arguments) -> Run:
    import aiter

    q, new, scoring = arguments["q"], arguments["qo_indptr"].int(), _scoring(arguments)
    keys, values, indptr, indices = whole_sequences(arguments)
    # As SGLang does: some releases read past the end of the index list.
    padded = torch.cat([indices, indices[:1].expand(256)])
    return partial(
        aiter.mha_batch_prefill_func, q, keys, values, new, indptr, padded,
        int(new.diff().max()), int(indptr.diff().max()),
        softmax_scale=scoring.scale, causal=True, logits_soft_cap=scoring.logit_cap,
    )  # fmt: skip


def _stock(prepare_kernel: Callable[..., Run], names: tuple[str, ...], arguments: Arguments) -> Run:
    return prepare_kernel(*map(arguments.__getitem__, names), scoring=_scoring(arguments))


_BACKEND_KERNELS: dict[tuple[str, str], Callable[[Arguments], Run]] = {
    ("decode_attention", "aiter"): _aiter_decode,
    ("decode_attention", "stock"): partial(_stock, kernels.prepare_decode, _DECODE),
    ("decode_attention", "stock_lean"): partial(_stock, partial(kernels.prepare_decode, lean=True), _DECODE),
    ("extend_attention", "aiter"): _aiter_extend,
    ("extend_attention", "stock"): partial(_stock, kernels.prepare_extend, _EXTEND),
    ("delta_rule", "stock"): lambda arguments: kernels.prepare_delta_rule(**arguments),
    ("experts", "stock"): lambda arguments: kernels.prepare_experts(**arguments),
}


# They are checked and never timed: a layer is given to AITER or to us as it is built.
CALLS_TO_AITER: dict[str, Callable[..., list[Run]]] = {
    "fp8_linear": fp8.calls,
    "qk_rope": lambda **arguments: [qk_rope.prepare(**arguments)],
    "experts": lambda **arguments: [experts.prepare_experts(**arguments)],
    "choose_experts": lambda **arguments: [experts.prepare_router(**arguments)],
}


def backend_kernels(op: str) -> list[str]:
    return [name for served, name in _BACKEND_KERNELS if served == op]


def prepare(case: Case, route: str, arguments: Arguments) -> Run:
    """Does the planning that a server does once per step, and returns what it does in each layer."""
    return every_form(case, route, arguments)[0]


def every_form(case: Case, route: str, arguments: Arguments) -> list[Run]:
    """The plain call, and then any other way in which a server gets the same result from this route."""
    if route == "aiter" and (calls := CALLS_TO_AITER.get(case.op.name)):
        return calls(**arguments)
    if backend_kernel := _BACKEND_KERNELS.get((case.op.name, route)):
        return [backend_kernel(arguments)]
    return [partial(case.op.function, **arguments, route=route)]


def least_unit(case: Case, route: str, arguments: Arguments) -> float:
    """For a route that rounds more than once: the size of the one rounding that would err as much. Otherwise 0."""
    if (case.op.name, route) != ("experts", "aiter"):
        return 0
    if arguments["down"].format.scale:
        # It rounds the input of both GEMMs to FP8, and no example can make the second one exact.
        return torch.finfo(torch.float8_e4m3fn).eps / 2
    # Beside the usual two roundings, each expert's result is added to the output in 16 bits.
    return chained_unit(2 + arguments["topk_ids"].shape[1], arguments["x"].dtype)


def eligible(case: Case, machine: Machine) -> list[str]:
    """The routes whose gates let this case through, with those of AITER's kernels that SGLang calls itself."""
    op, call = case.op, case.call()
    routes = [name for name, route in op.routes.items() if not route.refusal(call, machine)]
    if isinstance(call, ExtendCall) and call.k_cache.dtype == call.q.dtype:
        options = case.arguments("meta")
        pools = call.k_cache, call.v_cache
        why = aiter_attention.contract_refusal(call.q, *pools, options.get("window", 0), "sinks" in options, machine)
        if not why and options.get("causal", True) and "tree_mask" not in options:
            routes.insert(0, "aiter")
    if isinstance(call, DeltaRuleCall):
        # Its torch route is the definition.
        return routes if no_triton(machine, call.qkv) else ["stock"]
    in_blocks = isinstance(call, QuantizedLinearCall) and call.weight.format == FP8_BLOCKS
    calls_aiter = (in_blocks and case.phase != EVERY_OPTION) or (case.site and case.site.calls_aiter)
    if calls_aiter and machine.is_rocm and not no_aiter(machine):
        routes.insert(0, "aiter")
    return routes

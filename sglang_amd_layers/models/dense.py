"""The sites of a Llama- or Qwen3-like model, from its sizes: for generic checks, and where there is no SGLang.

Every other list of sites is read from SGLang's modules, and a test holds this one to that.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from ..hardware.machine import Machine
from ..kernels.quantization.format import FP8_BLOCKS, FP8_CHANNELS
from ..ops.attention.attention import IN_BACKEND
from ..ops.attention.rope import stock_qk_rope_reason
from ..ops.gates import no_stand_ins
from ..ops.gemm.linear import row_padding
from ..ops.quantization.linear import stock_fp8_reason
from ..utils.layout import dtype_name
from .model import Model, ModelShapes
from .sites import DECODE_PHASE, PREFILL_PHASE, Site, under_hook


def kv_dtype_of(shapes: ModelShapes, machine: Machine) -> torch.dtype:
    fp8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
    return machine.pool_dtype(fp8.get(shapes.kv_dtype) or getattr(torch, shapes.dtype))


def _gemm_sites(shapes: ModelShapes, machine: Machine, biased: Collection[str]) -> Iterator[Site]:
    def plain(name: str, op: str, n: int, k: int) -> Site:
        padding = row_padding(k, getattr(torch, shapes.dtype), machine)
        return Site(name, op, {"dtype": shapes.dtype, "n": n, "k": k, "bias": name in biased, "padding": padding})

    fp8 = FP8_BLOCKS if shapes.fp8_blocks else FP8_CHANNELS
    for name, (n, k) in shapes.projections.items():
        if shapes.quantization == "fp8":
            facts = {"dtype": shapes.dtype, "n": n, "k": k, "bias": name in biased, "format": fp8.name}
            yield from under_hook("fp8", [Site(name, "fp8_linear", facts, stock=stock_fp8_reason(machine))])
        elif not shapes.quantization:
            yield from under_hook("linear", [plain(name, "linear", n, k)])
    yield from under_hook("lm_head", [plain("lm_head", "lm_head", shapes.vocab, shapes.hidden)])


def _attention_sites(shapes: ModelShapes, machine: Machine) -> Iterator[Site]:
    heads = {"dtype": shapes.dtype, "q_heads": shapes.q_heads, "kv_heads": shapes.kv_heads, "head": shapes.head}
    pool = heads | {"kv_dtype": dtype_name(kv_dtype_of(shapes, machine))}
    rope, why_stock = heads | {"rotated": shapes.head, "neox": True}, stock_qk_rope_reason(machine)
    if shapes.qk_norm:
        rope |= {"normed": True, "table_dtype": "float32" if machine.hardware.is_gpu else shapes.dtype}
        fused = [Site("q/k norm + RoPE", "qk_rope", rope, stock=why_stock)]
        if shapes.kv_dtype == "auto" and not why_stock:
            fused.append(replace(fused[0], facts=rope | {"writes": True}, phases=(DECODE_PHASE,)))
        yield from under_hook("qk_rope", fused)
    else:
        rope["table_dtype"] = shapes.dtype
        yield from under_hook("stand_ins", [Site("RoPE", "qk_rope", rope, stock=no_stand_ins(machine))])
    yield from under_hook("qk_rope", [Site("KV write", "store_kv", pool, stock=why_stock)])
    scored = pool | {"logit_cap": shapes.logit_cap, "sinks": shapes.dtype if shapes.sinks else None}
    calls = {
        "decode_attention": (DECODE_PHASE, scored),
        "extend_attention": (PREFILL_PHASE, scored | {"window": shapes.window}),
    }
    for op, (phase, facts) in calls.items():
        yield from under_hook("attention", [Site("attention", op, facts, conditions=IN_BACKEND[op], phases=(phase,))])


def sampler_sites(vocab: int, machine: Machine, stock: str | None = None) -> Iterator[Site]:
    """None on NVIDIA, where SGLang has FlashInfer's sampler and kernels of its own for the penalties."""
    facts, conditions = {"dtype": "float32", "vocab": vocab}, {"in_server": True}
    if machine.target.family != "NVIDIA":
        for name, op in (("penalties", "penalize"), ("sampler", "draw_tokens")):
            yield Site(name, op, facts, stock=stock, conditions=conditions, optional=True)


def dense_sites(shapes: ModelShapes, machine: Machine, biased: Collection[str] = (), vocab: int = 0) -> Iterator[Site]:
    """`vocab` is the whole vocabulary, if `shapes` has it padded or split among ranks."""
    norm = {"dtype": shapes.dtype, "width": shapes.hidden, "weight_dtype": shapes.dtype}
    norms = [Site("norm", "rms_norm", norm), Site("norm + residual", "rms_norm", norm | {"residual": True})]
    yield from under_hook("norm", norms)
    yield from _gemm_sites(shapes, machine, biased)
    gated = {"dtype": shapes.dtype, "width": shapes.intermediate, "kind": shapes.activation}
    yield from under_hook("stand_ins", [Site("activation", "act_and_mul", gated, stock=no_stand_ins(machine))])
    yield from _attention_sites(shapes, machine)
    yield from under_hook("sampler", sampler_sites(vocab or shapes.vocab, machine))


def dense_model(shapes: ModelShapes, machine: Machine) -> Model:
    return Model(shapes, list(dense_sites(shapes, machine)))

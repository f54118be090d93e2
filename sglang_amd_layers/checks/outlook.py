"""Each layer's routes for a model on a machine, from its config alone."""

from dataclasses import dataclass, field

from ..machine import Machine
from ..ops import aiter_attention
from ..ops.attention import AttentionCall
from ..ops.chunking import max_rows
from ..ops.fp8_linear import Fp8LinearCall, stock_fp8_reason
from ..ops.gates import no_aiter
from ..ops.linear import LinearCall
from ..ops.rope import stock_qk_rope_reason
from ..routing import findings, library_of
from ..settings import settings
from ..targets import COMPILED_TARGETS
from .cases import Case, model_cases
from .defaults import attention_backend
from .model import ModelShapes

_HOOK_OF_OP = {
    "rms_norm": "norm", "linear": "linear", "fp8_linear": "fp8", "decode_attention": "attention",
    "extend_attention": "attention", "qk_rope": "qk_rope", "store_kv": "qk_rope", "act_and_mul": "stand_ins",
}  # fmt: skip


@dataclass
class Choice:
    route: str
    why: str
    evidence: str
    rejected: dict[str, str] = field(default_factory=dict)


@dataclass
class Layer:
    name: str
    decode: Choice
    prefill: Choice
    limit_tokens: int | None = None
    """The tokens in one batch from which a GEMM is split, or in a KV pool too large for AITER's attention."""


def evidence(op: str, route: str, machine: Machine) -> str:
    library = library_of(route)
    if machine.device_name and machine.hardware == machine.target and library in findings().passed.get(op, ()):
        return "measured on this GPU" if machine.hardware.is_gpu else "run on this CPU"
    if library in ("aiter", "stock") or (library == "flashinfer" and machine.target.is_amd):
        return "read from source"
    if library == "triton" and machine.target.name in COMPILED_TARGETS:
        return "compiled for this target, run on NVIDIA"
    return "run on NVIDIA" if machine.target.is_gpu else "run on a CPU"


def _stock_reason(case: Case, op: str, machine: Machine, shapes: ModelShapes) -> str | None:
    hook = "lm_head" if case.layer == "lm_head" else _HOOK_OF_OP[op]
    if hook not in settings().hooks:
        return "turned off by a setting"
    if hook == "stand_ins" and not (machine.target.is_amd and no_aiter(machine)):
        return "SGLang's own, unless sgl_kernel is missing"
    if hook == "fp8":
        return "MLA models read their FP8 weights back" if shapes.mla else stock_fp8_reason(machine)
    if hook == "norm" and shapes.gemma_norms:
        return "Gemma's norms are classes of their own"
    return stock_qk_rope_reason(machine) if hook == "qk_rope" else None


def _choose(case: Case, machine: Machine, shapes: ModelShapes) -> tuple[Choice, int | None]:
    op, call = case.call()
    decision = op.choose(call, machine)
    route, why, limit = decision.route, decision.why, None
    # Variants of a refused route only repeat its reason.
    rejected = {name: reason for name, reason in decision.rejected.items() if name == library_of(name) != "stock"}
    if isinstance(call, LinearCall | Fp8LinearCall) and machine.target.is_amd:
        limit = max_rows(call.x, call.weight.rows) + 1
    if isinstance(call, AttentionCall):
        backend, why = attention_backend(machine, shapes)
        if backend == "aiter":
            route, limit = "aiter", aiter_attention.max_pool_tokens(call.k_cache, machine) + 1
        elif backend != "triton":
            route = "stock"
        elif machine.target.is_amd:
            route, rejected["aiter"] = "stock" if "triton" in rejected else "triton", why
    if stock := _stock_reason(case, op.name, machine, shapes):
        route, why = "stock", stock
    return Choice(route, why, evidence(op.name, route, machine), rejected), limit


def outlook(shapes: ModelShapes, machine: Machine) -> list[Layer]:
    phases: dict[str, list[tuple[Choice, int | None]]] = {}
    for case in model_cases(shapes, machine):
        phases.setdefault(case.layer, []).append(_choose(case, machine, shapes))
    layers = [Layer(name, decode[0], prefill[0], prefill[1]) for name, (decode, prefill) in phases.items()]
    left = {
        "MoE experts": shapes.moe,
        "MLA attention": shapes.mla,
        f"{shapes.quantization} projections": shapes.quantization not in (None, "fp8"),
    }
    for name in (name for name, present in left.items() if present):
        stock = Choice("stock", f"this plugin leaves {name} to SGLang", "read from source")
        layers.append(Layer(name, stock, stock))
    return layers

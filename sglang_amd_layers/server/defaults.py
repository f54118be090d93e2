"""What to start SGLang with on a machine. A user's own choice wins, unless it cannot run there."""

from typing import Any, NamedTuple

import torch

from ..errors import UserError
from ..hardware.libraries import how_to_get
from ..hardware.machine import Machine
from ..models.model import Model
from ..models.sites import PHASES
from ..ops.attention import aiter_attention
from ..settings import USE_AITER, settings, switch
from ..utils.layout import Layout, dense_key

_NVIDIA_BACKENDS = ("flashinfer", "fa3", "fa4", "flashmla", "trtllm_mha", "trtllm_mla", "cutlass_mla", "cutedsl_mla")
# Without chunks, stock keeps 24 GiB free for a batch of 16,384 tokens. A longer prompt than this still runs, alone.
ENCODER_BATCH_TOKENS = 4096
# A prompt is padded to the next of these. Past the last, a Radeon takes longer over a pass than its launches do.
PREFILL_GRAPH_TOKENS = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
# Those whose prefill graphs have been held to transformers. A "breakable" one leaves attention to eager code.
PREFILL_GRAPHS = {
    "full": ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    "breakable": (
        "Gemma3ForCausalLM", "GptOssForCausalLM", "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM",
        "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration",
    ),
}  # fmt: skip


class Attention(NamedTuple):
    backend: str | None
    """None leaves the choice to SGLang."""
    why: str


def _aiter_cannot_run(machine: Machine) -> str | None:
    if machine.target.is_rdna:
        return f"SGLang's AITER paths use kernels that do not exist for {machine.target.name}"
    if why := machine.lacks("aiter"):
        return f"{why}. {how_to_get('aiter', machine.target)}".removesuffix(".")
    return None


def asked_backends(args: Any) -> dict[str, str]:
    """By phase, from SGLang's arguments."""
    asked = {phase: getattr(args, f"{phase}_attention_backend") or args.attention_backend for phase in PHASES}
    return {phase: backend for phase, backend in asked.items() if backend}


def use_aiter(machine: Machine) -> bool:
    asked = switch(USE_AITER)
    if asked and (why := _aiter_cannot_run(machine)):
        raise UserError(f"{USE_AITER} is on, but {why}. Unset it to serve without AITER.")
    return machine.target.suits_aiter and not machine.lacks("aiter") if asked is None else asked


def prefill_graphs(machine: Machine, architecture: str, attention: str | None) -> str | None:
    """The kind of prefill graph that a model gets by default, by SGLang's name for it."""
    if not (machine.is_rocm and attention == "triton" and "attention" in settings().hooks):
        return None
    return next((kind for kind, architectures in PREFILL_GRAPHS.items() if architecture in architectures), None)


def _has_mla(model: Model | None) -> bool:
    return model is not None and model.shapes.mla


def _one_token(facts: dict[str, Any], heads: str, dtype: str) -> Layout:
    return Layout(*dense_key((1, facts[heads], facts["head"]), getattr(torch, facts[dtype]), torch.device("meta")))


def pool_of(facts: dict[str, Any]) -> Layout:
    """Of one token at an attention site."""
    return _one_token(facts, "kv_heads", "kv_dtype")


def _site_refusal(facts: dict[str, Any], machine: Machine) -> str | None:
    q, pool = _one_token(facts, "q_heads", "dtype"), pool_of(facts)
    return aiter_attention.contract_refusal(q, pool, pool, facts["window"], bool(facts["sinks"]), machine)


def _attention_facts(model: Model | None) -> list[dict[str, Any]]:
    sites = model.sites if model and not _has_mla(model) and "attention" in settings().hooks else []
    return [site.facts for site in sites if site.op == "extend_attention" and site.conditions.get("in_backend")]


def _aiter_refusal(machine: Machine, model: Model | None) -> str | None:
    """All that the sites can tell. The scheduler asks again once it knows the pool's size."""
    if why := _aiter_cannot_run(machine):
        return why
    if model and model.is_encoder:
        return aiter_attention.IS_CAUSAL
    if not machine.target.suits_aiter:
        return None
    refusals = (_site_refusal(facts, machine) for facts in _attention_facts(model))
    # MLA has other kernels than those that are checked.
    return next(filter(None, refusals), None if _has_mla(model) else aiter_attention.backend_failure())


def attention_backend(machine: Machine, model: Model | None, asked: str | None = None) -> Attention:
    ours = "attention" in settings().hooks
    if asked:
        why = (
            f"it needs an NVIDIA GPU, not {machine.target.name}"
            if machine.target.is_amd and asked in _NVIDIA_BACKENDS
            else None
        )
        if asked == "aiter" and machine.target.is_amd:
            why = _aiter_refusal(machine, model)
        if why:
            raise UserError(f"The {asked} attention backend cannot run here: {why}. Leave the backend flag out.")
        return Attention(asked, "as asked")
    if not machine.hardware.is_gpu:
        return Attention("triton", "our backend") if ours else Attention("torch_native", "SGLang's backend for CPUs")
    if not machine.target.is_amd:
        return Attention(None, "SGLang's own choice; pass --attention-backend triton for ours")
    if not machine.target.suits_aiter:
        return Attention("triton", f"AITER's attention is used on gfx942 and gfx950 only, not {machine.target.name}")
    if why := _aiter_refusal(machine, model):
        return Attention("triton", why)
    if _has_mla(model):
        unchecked = "no check covers AITER's MLA attention"
        return Attention("triton", unchecked) if ours else Attention(None, "MLA stays on SGLang's own choice")
    for facts in _attention_facts(model):
        if why := aiter_attention.backend_needs_check(pool_of(facts)):
            return Attention("triton", why)
    if ours and aiter_attention.lost_to_ours():
        return Attention("triton", "faster than AITER's when tuned here")
    return Attention("aiter", "the model is inside AITER's contract; the KV pool's size is checked at start-up")

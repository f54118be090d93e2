"""Holds the launcher's choices against the model that a scheduler built.

The launcher has not seen a draft model, nor one whose dry launch was inconclusive.
"""

import os

from sglang.srt.runtime_context import get_memory, get_schedule

from ..checks import before_serving
from ..hardware.machine import Machine, default_device
from ..layers.attention import linear_attention
from ..layers.attention.backend import is_encoder
from ..layers.base import BuiltModel
from ..layers.quantization import fp8
from ..models.model import FALLBACK_SHAPES, Model
from ..models.sites import PHASES, Site, merged, under_hook
from ..ops.attention.aiter_attention import IS_CAUSAL
from ..ops.attention.delta_rule import DELTA_RULE
from ..ops.quantization.linear import MLA_READS_WEIGHTS
from ..routing.op import adopt, findings
from ..server.defaults import ENCODER_BATCH_TOKENS
from ..settings import HOOKS, STOCK, settings


def check_our_kernels(machine: Machine, sites: list[Site]) -> None:
    """Disables those that fail on the calls of a model that the launcher could not describe."""
    if os.environ.get(before_serving.UNDESCRIBED):
        found, gpu = findings(), default_device().index or 0
        for op, libraries in before_serving.findings_without_a_model(machine, gpu, sites).disabled.items():
            found.disabled[op] = found.disabled.get(op, {}) | libraries
        adopt(found)


def check_the_delta_net(built: BuiltModel) -> None:
    """Nothing can serve in its place, so it is checked here if the launcher has not. A failure refuses the model."""
    op, found, machine = DELTA_RULE.name, findings(), built.machine
    if not machine.target.is_gpu or found.disabled.get(op) or "stock" in found.passed.get(op, ()):
        return
    sites = merged(under_hook("linear_attention", linear_attention.sites(built)))
    if any(not site.stock for site in sites):
        model, gpu = Model(FALLBACK_SHAPES, sites), default_device().index or 0
        disabled = before_serving.findings_for_serving(machine, model, gpu).disabled
        found.disabled |= {site.op: disabled.get(site.op, {}) for site in sites if not site.stock}
        adopt(found)


def refusal(built: BuiltModel) -> str | None:
    if is_encoder(built) and (not get_memory().disable_radix_cache or (get_schedule().chunked_prefill_size or 0) > 0):
        return (
            "This model's tokens attend to later ones or are pooled, so a cached prefix or a prompt in chunks "
            "would give wrong results. Pass --disable-radix-cache --chunked-prefill-size -1 "
            f"--max-prefill-tokens {ENCODER_BATCH_TOKENS}."
        )
    if "fp8" in settings().hooks and any(site.stock == MLA_READS_WEIGHTS for site in fp8.sites(built)):
        hooks = ",".join(sorted({*HOOKS} - settings().hooks | {"fp8"}))
        return f"This model's FP8 layers must be SGLang's own: {MLA_READS_WEIGHTS}. Set {STOCK}={hooks}."
    return None


def backend_refusal(built: BuiltModel) -> str | None:
    """For when the attention hook is off, and so has not put our backend in place of AITER's."""
    backends = (getattr(built.runner, f"{phase}_attention_backend_str") for phase in PHASES)
    return f"{IS_CAUSAL}. Pass --attention-backend triton." if "aiter" in backends and is_encoder(built) else None

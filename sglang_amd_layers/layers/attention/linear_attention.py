"""The sites of linear attention. SGLang's kernels run most of it, and those of the gated delta net can be checked."""

import re
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_exec

from ...hardware.machine import Machine
from ...models.sites import Site
from ...ops.attention.delta_rule import DELTA_RULE
from ...routing.op import NOT_CHECKED, findings
from ..base import BuiltModel, Override
from ..baselines.kernels import settle_delta_rule_config
from . import delta_net

_NAME = "linear attention"
# These keep a recurrent state too, without SGLang's layer for it.
_MIXERS = re.compile(r"MambaMixer\d|Lfm2\w*ShortConv")


def _cpu_refusal(built: BuiltModel) -> str | None:
    return (
        None if built.machine.runs_sglangs_kernels else "SGLang has no linear attention for a CPU. Serve it on a GPU."
    )


def _failed_check(machine: Machine) -> str | None:
    why = machine.device_name and findings().disabled.get(DELTA_RULE.name, {}).get("stock")
    if not why:
        return None
    if why.startswith(NOT_CHECKED):
        return f"SGLang's kernels for the gated delta net are {why}, and there are no others. Start again."
    return (
        f"SGLang's kernels for the gated delta net failed a check on this machine ({why}), and there are no others. "
        "Try another release of Triton, and run `sglang-amd doctor` again."
    )


def _unchecked(net: Any, layer: Any) -> str | None:
    if not type(net).__name__.endswith("GatedDeltaNet") or layer.bias is not None:
        return f"this plugin leaves {_NAME} to SGLang"
    mamba = get_exec().mamba
    asked = {mamba.linear_attn_backend, mamba.linear_attn_decode_backend, mamba.linear_attn_prefill_backend}
    return next((f"SGLang's {backend} backend serves it" for backend in sorted(asked - {None, "triton"})), None)


def sites(built: BuiltModel) -> Iterator[Site]:
    if any(_MIXERS.fullmatch(type(named.module).__name__) for named in built.modules()):
        left = "this plugin leaves Mamba and short convolutions to SGLang"
        yield Site(_NAME, "linear_attention", stock=left, refusal=_cpu_refusal(built))
    for named in built.modules(RadixLinearAttention):
        layer = named.module
        if why := _unchecked(named.parent, layer):
            yield Site(_NAME, "linear_attention", stock=why, refusal=_cpu_refusal(built))
            continue
        heads = {
            "k_heads": layer.num_k_heads, "v_heads": layer.num_v_heads, "head": layer.head_k_dim,
            "value_head": layer.head_v_dim,
        }  # fmt: skip
        facts = {"dtype": built.dtype, **heads, "taps": layer.conv_weights.shape[-1]}
        refusal = _cpu_refusal(built) or _failed_check(built.machine)
        yield Site(_NAME, DELTA_RULE.name, facts, conditions={"in_backend": True}, refusal=refusal)
        if delta_net.is_taken(named.parent, built.machine):
            yield delta_net.step_site(named.parent, heads, built)


def _adapt(model: Any, machine: Machine) -> None:
    if any(isinstance(layer, RadixLinearAttention) for layer in model.modules()):
        settle_delta_rule_config()
    for net in model.modules():
        if delta_net.is_taken(net, machine) and not _unchecked(net, net.attn):
            delta_net.take(net)


OVERRIDE = Override("linear_attention", sites, adapt=_adapt)

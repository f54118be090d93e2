"""SGLang's linear layers and LM heads with 4- or 8-bit integer weights: their hooks and their sites."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor

from ...hardware.machine import Machine
from ...models.sites import Site
from ...ops.quantization.linear import INT_LINEAR
from ..base import LAYERS, REPLACE, BuiltModel, Hook, Override
from ..linear import adds_bias, head_of
from . import int_configs, int_formats
from .gated_mlp import fuse_activations, fused_activation
from .int_weights import IntScheme, int_scheme
from .method import shard_site
from .stored_config import stored_problem


def _site(name: str, scheme: IntScheme, misread: str | None, dtype: str, optional: bool, **more: Any) -> Site:
    packing = scheme.packing
    if why := misread or packing.problem:
        refusal = f"{scheme.format_name} cannot run here: {why}"
        return Site(name, INT_LINEAR.name, stock="no kernel reads this weight", refusal=refusal)
    facts = {"dtype": dtype, "n": packing.n, "k": packing.padded_k, **more}
    return shard_site(name, packing.format, facts, optional=optional)


def sites(built: BuiltModel) -> Iterator[Site]:
    misread = stored_problem(built)
    for named in built.modules(LinearBase):
        if scheme := int_scheme(named.module):
            kind = named.name == "gate_up_proj" and fused_activation(named.parent)
            gating = {"activation": kind} if kind else {}
            for bias in sorted(adds_bias(named.module)):
                yield _site(named.label, scheme, misread, built.dtype, named.in_tower, bias=bias, **gating)
    for head, processor in {head_of(named): named.module for named in built.modules(LogitsProcessor)}.items():
        if scheme := int_scheme(head):
            # SGLang widens the input only for a head that has no tensor of this name.
            dtype = "float32" if processor.use_fp32_lm_head and not hasattr(head, "weight") else built.dtype
            yield _site("lm_head", scheme, misread, dtype, optional=not built.config.is_generation, bias=False)


_SCHEMES: dict[str, list[type]] = {
    "awq.schemes": [int_formats.AWQLinearScheme],
    "gptq.schemes": [int_formats.GPTQTritonLinearScheme],
    "compressed_tensors.schemes": [int_formats.CompressedTensorsWNA16, int_formats.CompressedTensorsW8A8Int8],
    "quark.schemes": [int_formats.QuarkW4A16Int4],
    "w8a8_int8": [int_formats.W8A8Int8LinearMethod],
}


def hooks(machine: Machine) -> Iterator[Hook]:
    # There SGLang has Marlin and CUTLASS.
    if machine.target.family == "NVIDIA":
        return
    for module, schemes in _SCHEMES.items():
        yield from (Hook(f"{LAYERS}.quantization.{module}.{scheme.__name__}", REPLACE, scheme) for scheme in schemes)
    yield from int_configs.hooks(machine)


OVERRIDE = Override("int", sites, hooks, fuse_activations)

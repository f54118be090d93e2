"""Where a model calls the stand-ins of `sgl_kernel.py`, which SGLang imports too early for it to hold these."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import RotaryEmbedding

from ..models.sites import Site
from ..ops.activation import ACT_AND_MUL, KINDS
from ..ops.attention.rope import QK_ROPE
from ..ops.gates import no_stand_ins
from .attention.block import rotates_in_torch
from .attention.qk_rope import fuses_its_norms, head_facts
from .base import BuiltModel, Override, child_of
from .quantization.gated_mlp import fused_activation, kind_of


def _gated_width(mlp: Any) -> int | None:
    if gate_up := child_of(mlp, MergedColumnParallelLinear):
        return gate_up.output_size_per_partition // 2
    return getattr(child_of(mlp, RowParallelLinear), "input_size_per_partition", None)


def _activation_sites(built: BuiltModel) -> Iterator[Site]:
    for named in built.modules(SiluAndMul | GeluAndMul):
        if (width := _gated_width(named.parent)) and not fused_activation(named.parent):
            facts = {"dtype": built.dtype, "width": width, "kind": kind_of(named.module)}
            yield Site("activation", ACT_AND_MUL.name, facts, stock=no_stand_ins(built.machine), optional=True)


def _expert_activation_sites(built: BuiltModel) -> Iterator[Site]:
    """SGLang's own kernels for experts call it between their GEMMs."""
    for named in built.modules(FusedMoE) if built.machine.needs_stand_ins else ():
        config = named.module.moe_runner_config
        is_plain = config.is_gated and config.activation in KINDS and config.gemm1_alpha is None
        if is_plain and getattr(named.module.quant_method, "has_stock", True):
            facts = {"dtype": built.dtype, "width": config.intermediate_size_per_partition, "kind": config.activation}
            yield Site("activation", ACT_AND_MUL.name, facts, optional=True)


def _rope_stock_reason(layer: Any, rope: Any) -> str | None:
    if rotates_in_torch(layer):
        return "the model rotates q and k itself, in torch"
    if any(
        getattr(type(rope), name, None) is not getattr(RotaryEmbedding, name) for name in ("forward", "forward_cuda")
    ):
        return f"{type(rope).__name__} has a kernel of its own"
    return None


def _rope_sites(built: BuiltModel) -> Iterator[Site]:
    for named in built.modules(RadixAttention):
        layer = named.parent
        rope = getattr(layer, "rotary_emb", None) or getattr(named.module, "rotary_emb", None)
        if rope is None or fuses_its_norms(layer, built.machine):
            continue
        if why := no_stand_ins(built.machine) or _rope_stock_reason(layer, rope):
            yield Site("RoPE", QK_ROPE.name, stock=why)
            continue
        # Under MLA only a part of each head reaches it, and SGLang casts the table of angles to the model's dtype.
        facts = head_facts(named.module, built) | {"head": rope.head_size, "rotated": rope.rotary_dim}
        facts |= {"neox": rope.is_neox_style, "table_dtype": built.dtype}
        yield Site("RoPE", QK_ROPE.name, facts, optional=True)


OVERRIDE = Override(
    "stand_ins",
    lambda built: [*_activation_sites(built), *_expert_activation_sites(built), *_rope_sites(built)],
)

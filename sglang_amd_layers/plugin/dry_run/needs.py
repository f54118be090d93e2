"""Counts the memory that a built model needs: its weights, and each token's and request's share of the caches."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.runtime_context import get_exec

from ...layers.attention.mla import absorbing
from ...layers.base import BuiltModel, scheme_of
from ...layers.drafting import widths
from ...layers.gguf.linear import GgufLinear
from ...layers.linear import is_unquantized
from ...layers.quantization.int_weights import int_scheme
from ...layers.schemes import is_left_unloaded
from ...models.model import Model
from ...models.sites import Site
from ...ops.quantization.linear import COPY_BYTES
from ...preflight import memory
from ...routing.examples import HUGE_BYTES


def _bytes(modules: Iterable[Any]) -> int:
    """A tied or shared tensor counts once."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return sum({tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _repacking_adds(layers: Iterable[Any]) -> int:
    """Zero points widen to a byte each, and those of a symmetric checkpoint are dropped."""
    schemes = [(layer, scheme) for layer in layers if (scheme := int_scheme(layer))]
    return sum(scheme.packing.nbytes - sum(part.nbytes for part in scheme.stored(layer)) for layer, scheme in schemes)


def _copy_bytes(layer: Any, itemsize: int) -> int:
    """The 16-bit copy that a quantized layer may make for one call."""
    if scheme := int_scheme(layer):
        return min(scheme.packing.n * scheme.packing.k * itemsize, COPY_BYTES)
    if isinstance(method := scheme_of(layer), GgufLinear):
        return min(max(shard.n * shard.k for shard in method.shards(layer)) * itemsize, COPY_BYTES)
    is_quantized = isinstance(layer, LinearBase) and not is_unquantized(layer)
    return torch.Size(_shape(layer)).numel() * itemsize if is_quantized else 0


def _shape(layer: Any) -> tuple[int, int]:
    """(N, K) on this rank, however the weight is packed. Experts count as one wide layer."""
    if isinstance(layer, FusedMoE):
        projections = 3 if layer.moe_runner_config.is_gated else 2
        return projections * layer.num_local_experts * layer.intermediate_size_per_partition, layer.hidden_size
    n = getattr(layer, "output_size_per_partition", layer.output_size)
    return n, getattr(layer, "input_size_per_partition", layer.input_size)


def _outputs(layer: Any) -> int:
    """Of one token. Each of its experts leaves a result, and what lies between its two GEMMs."""
    if isinstance(layer, FusedMoE):
        return (layer.top_k or 1) * (layer.hidden_size + layer.intermediate_size_per_partition)
    return _shape(layer)[0]


def _quantized_at_load(layer: Any) -> bool:
    config = getattr(layer.quant_method, "quant_config", None)
    return getattr(config, "is_checkpoint_fp8_serialized", None) is False


def _kv_row_bytes(site: Site) -> int:
    return site.facts["kv_heads"] * site.facts["head"] * getattr(torch, site.facts["kv_dtype"]).itemsize


def _attention_sites(model: Model) -> list[Site]:
    return [site for site in model.sites if site.op == "decode_attention"]


def _kv_bytes(site: Site) -> int:
    """A latent cache keeps no values of its own."""
    values = 0 if site.facts.get("latent") else site.facts.get("value_head", site.facts["head"])
    return site.count * _kv_row_bytes(site) * (site.facts["head"] + values) // site.facts["head"]


def _state_bytes(built: BuiltModel) -> int:
    layout = getattr(built.config.hf_text_config, "mamba2_cache_params", None)
    return layout.mamba_cache_per_req if layout else 0


def has_huge_pool(model: Model, tokens: int) -> bool:
    # With a margin, since the server's pool may come out a little larger.
    return tokens * max(map(_kv_row_bytes, _attention_sites(model)), default=0) > 0.9 * HUGE_BYTES


def _draft_bytes(built: BuiltModel, draft: BuiltModel | None) -> int:
    """What it shares with its target is not counted again."""
    if draft is None:
        return 0
    return _bytes([built.model, draft.model]) - _bytes([built.model]) + _repacking_adds(draft.model.modules())


def _logprob_rows(given: Any) -> int | None:
    if given.attn_dp_size > 1 or not envs.SGLANG_ENABLE_LOGPROB_CHUNK.get():
        return None
    return envs.SGLANG_LOGPROB_CHUNK_SIZE.get() if envs.SGLANG_LOGPROB_CHUNK_SIZE.is_set() else memory.LOGPROB_ROWS


def _decode_graph_batch(built: BuiltModel) -> int | None:
    graphs = get_exec().graph.cuda_graph_config.decode
    return graphs.max_bs if built.config.is_generation and graphs.backend != "disabled" else None


def needs_of(built: BuiltModel, draft: BuiltModel | None, model: Model, given: Any) -> memory.Needs:
    """`given` holds SGLang's arguments as typed."""
    layers = [named.module for named in built.modules(LinearBase | FusedMoE) if not named.in_tower]
    dense = [layer for layer in layers if isinstance(layer, LinearBase)]
    elements = {layer: torch.Size(_shape(layer)).numel() for layer in layers}
    itemsize, loading = built.config.dtype.itemsize, _bytes([built.model]) + _repacking_adds(built.model.modules())
    loading += itemsize * sum(torch.Size(_shape(mla.kv_b_proj)).numel() for mla in absorbing(built.model))
    loading += (draft_bytes := _draft_bytes(built, draft))
    saved = sum(elements[layer] * (itemsize - 1) for layer in layers if _quantized_at_load(layer))
    # Counted as the checkpoint has them, in half a byte.
    unfilled = sum(elements[layer] * (2 * itemsize - 1) // 2 for layer in layers if is_left_unloaded(layer, built))
    copies = [_copy_bytes(named.module, itemsize) for named in built.modules() if not named.in_tower]
    config, graphs = built.config, get_exec().graph.cuda_graph_config.prefill
    token_bytes = memory.token_bytes(config.hidden_size, max(map(_outputs, layers), default=0), itemsize)
    graph_sizes = graphs.bs if built.machine.is_rocm and graphs.backend != "disabled" else ()
    return memory.Needs(
        weight_bytes=loading - unfilled - saved,
        loading_bytes=loading - unfilled,
        linear_bytes=_bytes(layers) + _repacking_adds(dense) - unfilled - saved,
        linear_elements=sum(elements.values()),
        passing_bytes=max(copies, default=0) + (memory.ENCODER_BYTES if config.is_multimodal else 0),
        token_bytes=token_bytes,
        kv_bytes=sum(map(_kv_bytes, _attention_sites(model))),
        fp8_kv=built.kv_dtype.itemsize == 1,
        vocab=config.vocab_size,
        context=config.context_len,
        q_heads=config.num_attention_heads or 0,
        kv_heads=config.get_total_num_kv_heads() or 1,
        tp_size=given.tp_size,
        state_bytes=_state_bytes(built),
        graph_bytes=memory.graph_bytes(graph_sizes, token_bytes, config.hidden_size * itemsize, max(copies, default=0)),
        may_drop_graphs=not (given.cuda_graph_backend_prefill or given.cuda_graph_config),
        draft_bytes=draft_bytes,
        draft_widths=widths(),
        logprob_rows=_logprob_rows(given),
        default_graph_batch=_decode_graph_batch(built),
    )

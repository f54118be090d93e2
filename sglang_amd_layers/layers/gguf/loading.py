"""Has SGLang take a GGUF file for a checkpoint: its hooks, and the sites of the layers that stay packed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ...gguf_file.folder import contents_in
from ...models.sites import Site
from ...ops.quantization.embedding import PACKED_EMBEDDING
from ..base import AROUND, BuiltModel, Hook, scheme_of
from ..checkpoint import choice, names
from ..linear import adds_bias, head_of
from ..quantization.gated_mlp import fused_activation
from ..quantization.method import shard_site
from .config import GgufConfig
from .linear import GgufLinear

# Of each model that is being loaded, by whether it is the draft.
_configs: dict[bool, GgufConfig] = {}


def _quantization_config(stock: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    if contents_in(model_config.model_path) is None:
        return choice.with_headers(stock, model_config, load_config)
    _configs[model_config.is_draft_model] = GgufConfig(model_config, load_config.download_dir)
    return _configs[model_config.is_draft_model]


def _is_for(model: Any, config: GgufConfig, name: str) -> bool:
    """Spares dequantizing what this model would pass over: the other of a target and its draft, or another stage."""
    number = names.layer_number(name)
    in_mtp = names.section_of(name) == names.MTP or (number or 0) >= config.file.layer_count
    if in_mtp or config.is_mtp_draft:
        # A draft shares its target's tables.
        return in_mtp and config.is_mtp_draft and not name.endswith(("embed_tokens.weight", "head.weight"))
    if get_parallel().pp_size == 1 or number is None:
        return True
    return any(part.start_layer <= number < part.end_layer for part in model.modules() if hasattr(part, "end_layer"))


def _weights(stock: Callable[..., Any], loader: Any, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
    if contents_in(model_config.model_path) is None:
        yield from stock(loader, model_config, model)
        return
    config = _configs[model_config.is_draft_model]
    read = partial(config.file.floats, dtype=model_config.dtype, device=next(model.parameters()).device)
    for name, source in config.file.sources.items():
        if name not in config.taken and _is_for(model, config, name):
            yield name, source.undone(read)


def _sites_of(name: str, layer: Any, dtype: str, **more: Any) -> Iterator[Site]:
    if isinstance(method := scheme_of(layer), GgufLinear):
        for shard in method.shards(layer):
            yield shard_site(name, shard.format, {"dtype": dtype, "n": shard.n, "k": shard.k, **more})


def sites(built: BuiltModel) -> Iterator[Site]:
    for named in built.modules(VocabParallelEmbedding):
        if isinstance(method := scheme_of(named.module), GgufLinear) and not isinstance(named.module, ParallelLMHead):
            (table,) = method.shards(named.module)
            facts = {"dtype": built.dtype, "n": table.n, "k": table.k, "format": table.format.name}
            yield Site(named.name, PACKED_EMBEDDING.name, facts)
    for named in built.modules(LinearBase):
        kind = named.name == "gate_up_proj" and fused_activation(named.parent)
        for bias in sorted(adds_bias(named.module)):
            yield from _sites_of(
                named.label, named.module, built.dtype, bias=bias, **{"activation": kind} if kind else {}
            )
    for head in {head_of(named) for named in built.modules(LogitsProcessor)}:
        yield from _sites_of("lm_head", head, built.dtype, bias=False)


HOOKS = [
    Hook("sglang.srt.model_loader.loader._get_quantization_config", AROUND, _quantization_config),
    Hook("sglang.srt.model_loader.loader.DefaultModelLoader._get_all_weights", AROUND, _weights),
]

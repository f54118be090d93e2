"""Loads the tensors of a sound checkpoint that SGLang 1.0.1's models pass over."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from torch import Tensor

from .dequantize import Weights
from .new_layouts import as_sglang_reads
from .slots import shards_of

Destination = tuple[Any, ...]
"""A parameter, and its shard if it has several."""


def _of_quantized_heads(model: Any) -> Iterator[tuple[str, Destination]]:
    """Many models look for `lm_head.weight` and nothing else."""
    for head in (module for module in model.modules() if isinstance(module, ParallelLMHead) and module.scheme):
        for layer in getattr(head, "stored_layers", ()):
            yield from ((f"{layer}.{part}", (param,)) for part, param in head.named_parameters())


def _of_llamas_block_scales(model: Any) -> Iterator[tuple[str, Destination]]:
    """Llama, and Mistral with it, takes any `weight_scale_inv` for a `weight_scale`, and then finds no place for it."""
    llamas = (
        part for part in model.modules() if any(kind.__name__ == "LlamaForCausalLM" for kind in type(part).__mro__)
    )
    for layer in (layer for llama in llamas for layer in llama.modules() if hasattr(layer, "weight_scale_inv")):
        if len(names := getattr(layer, "stored_layers", ())) == len(shards := shards_of(layer)):
            for name, shard in zip(names, shards, strict=True):
                yield f"{name}.weight_scale_inv", (layer.weight_scale_inv, *[shard] * (shard is not None))


def loading_what_models_miss(weights: Weights, model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the rest."""
    destinations = dict([*_of_quantized_heads(model), *_of_llamas_block_scales(model)])
    for name, tensor in as_sglang_reads(weights, model):
        if name in destinations:
            param, *shard = destinations[name]
            param.weight_loader(param, tensor, *shard)
        else:
            yield name, tensor

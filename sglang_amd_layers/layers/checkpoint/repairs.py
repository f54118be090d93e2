"""Loads the tensors of a sound checkpoint that SGLang 1.0.1's models pass over or misread."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from torch import Tensor

from .dequantize import Weights
from .slots import shards_of

Named = Iterator[tuple[str, Tensor]]
Destination = tuple[Any, ...]
"""A parameter, and its shard if it has several."""


def _turn_the_experts(name: str, tensor: Tensor, model: Any) -> Named:
    """They were first published as [experts, inputs, outputs]."""
    hidden, width = model.config.hidden_size, model.config.moe_intermediate_size
    turned = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    yield name, tensor.mT if tensor.shape[1:] == turned.get(name.rpartition(".")[2]) else tensor


def _load_stacked_experts(name: str, tensor: Tensor, model: Any) -> Named:
    """Llama 4 without its tower has Llama's loader, which knows no experts."""
    path, _, leaf = name.rpartition(".")
    if leaf not in ("gate_up_proj", "down_proj"):
        yield name, tensor
        return
    layer = model.get_submodule(path)
    param, shards = (layer.w2_weight, ["w2"]) if leaf == "down_proj" else (layer.w13_weight, ["w1", "w3"])
    for expert, stored in enumerate(tensor.mT):
        for shard, weight in zip(shards, stored.chunk(len(shards)), strict=True):
            param.weight_loader(param, weight, f"{name}.weight", shard, expert)


def _rename_the_dense_mlp(name: str, tensor: Tensor, model: Any) -> Named:
    yield re.sub(r"block_sparse_moe(?=\.(gate|up|down)_proj)", "mlp", name), tensor


# By SGLang's class.
_REPAIRS: dict[str, Callable[[str, Tensor, Any], Named]] = {
    "KimiLinearForCausalLM": _rename_the_dense_mlp,
    "Llama4ForCausalLM": _load_stacked_experts,
    "Qwen3VLMoeForConditionalGeneration": _turn_the_experts,
}


def _as_sglang_reads(weights: Weights, model: Any) -> Named:
    """Today's transformers saves some tensors under another name, or in another layout."""
    repair = _REPAIRS.get(type(model).__name__)
    for name, tensor in weights:
        yield from repair(name, tensor, model) if repair else [(name, tensor)]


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


def loading_what_models_miss(weights: Weights, model: Any) -> Named:
    """Yields the rest."""
    destinations = dict([*_of_quantized_heads(model), *_of_llamas_block_scales(model)])
    for name, tensor in _as_sglang_reads(weights, model):
        if name in destinations:
            param, *shard = destinations[name]
            param.weight_loader(param, tensor, *shard)
        else:
            yield name, tensor

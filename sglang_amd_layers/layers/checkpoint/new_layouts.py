"""The tensors that today's transformers saves under another name or in another layout than SGLang's class reads."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

Named = Iterator[tuple[str, Tensor]]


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


def as_sglang_reads(weights: Iterable[tuple[str, Tensor]], model: Any) -> Named:
    repair = _REPAIRS.get(type(model).__name__)
    for name, tensor in weights:
        yield from repair(name, tensor, model) if repair else [(name, tensor)]

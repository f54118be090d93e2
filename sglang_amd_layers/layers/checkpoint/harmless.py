"""The stored tensors that may stay unread, and the parameters that may stay unfilled. Any other stops the start."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
import transformers
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_model, get_parallel, get_spec
from torch import Tensor

from .names import MTP, TOWER, layer_number, section_of
from .slots import Slot

# Older releases of transformers saved these, which any model computes from its config.
_COMPUTED = re.compile(
    r"(inv_freq|\.(cos|sin)_cached|position_ids|\.(attn|attention)\.(masked_)?bias|causal_mask|num_batches_tracked)$"
)
# Activations stay in 16 bits, or are scaled as they come.
_ACTIVATIONS = re.compile(
    r"\.(input_scale|input_zero_point|activation_scale|[qkv]_zero_point|q_scale|prob_output_scale)$"
)
_KV_SCALE = re.compile(r"\.(k_scale|v_scale|kv_scale|[qkv]_proj\.output_scale)$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings?|tok_embeddings)\.weight$")
# What turns hidden states into tokens or classes, and is no part of an embedding.
_OUTPUTS = re.compile(r"(^|\.)(lm_head|cls|pooler)\.")
_SHARED_WITH_A_DRAFT = re.compile(r"(^|\.)(lm_head|embed_tokens|shared_head\.head)\.|^t2d$")
_SAMPLED_ROWS = 256


def is_for_activations(name: str) -> bool:
    return bool(_ACTIVATIONS.search(name))


def _is_a_table(name: str) -> bool:
    return bool(_HEAD.search(name) or _EMBEDDING.search(name))


def kept_of(name: str, tensor: Tensor) -> Tensor | None:
    """As much of a tensor as it takes to judge it, once the weights are loaded."""
    if "scale" in name or name.endswith("zero_point"):
        return tensor
    if tensor.dim() < 2 and tensor.is_floating_point():
        return tensor.clone()  # A streaming loader reuses its buffer.
    if "embed" in name or "head" in name or "wte" in name or "proj_out" in name:
        return tensor[:: max(1, len(tensor) // _SAMPLED_ROWS)].clone()
    return None


def are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    """Of what `kept_of` gave. One may be rounded to bfloat16, and the other to float16."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.float(), second.float(), rtol=2**-7, atol=1e-6)


class Harmless:
    def __init__(self, model: Any, config: Any, kept: dict[str, Tensor], read: set[str]) -> None:
        """`config` is SGLang's ModelConfig, and `kept` is what `kept_of` gave."""
        self.model, self.config, self.kept, self.read = model, config, kept, read
        # Gemma 4's drafter has an embedding of its own, and learns only later that it reads its target's keys.
        self.reads_the_targets_keys = hasattr(model, "bind_frozen_kv_context")
        is_whole = self.reads_the_targets_keys or get_spec().speculative_algorithm == "STANDALONE"
        self.shares_the_targets = config.is_draft_model and not is_whole
        self.mtp_layers = (
            {layer_number(name) for name in read if self._is_mtp(name)} if config.is_draft_model else set()
        )

    @cached_property
    def read_layers(self) -> set[str]:
        return {name.rpartition(".")[0] for name in self.read}

    def _is_mtp(self, name: str) -> bool:
        text, number = self.config.hf_text_config, layer_number(name)
        has_more_layers = getattr(text, "num_nextn_predict_layers", 0) and number is not None
        return section_of(name) == MTP or bool(has_more_layers and number >= text.num_hidden_layers)

    def _is_for_the_other_model(self, name: str) -> bool:
        """A target and its MTP draft are loaded from one checkpoint, and the draft takes one of its layers."""
        if not self.config.is_draft_model:
            return self._is_mtp(name)
        if self.shares_the_targets and _SHARED_WITH_A_DRAFT.search(name):
            return True
        return bool(self.mtp_layers) and not (self._is_mtp(name) and layer_number(name) in self.mtp_layers)

    def _is_for_another_stage(self, name: str) -> bool:
        if get_parallel().pp_size == 1:
            return False
        number, stacks = layer_number(name), (part for part in self.model.modules() if hasattr(part, "end_layer"))
        is_here = number is not None and any(stack.start_layer <= number < stack.end_layer for stack in stacks)
        return not is_here or section_of(name) == TOWER

    def _is_tied(self, name: str) -> bool:
        """transformers serves a stored head that differs from the embedding, whatever the config says."""
        if not _is_a_table(name):
            return False
        return any(are_alike(self.kept.get(name), self.kept.get(other)) for other in self.read if _is_a_table(other))

    def _changes_nothing(self, name: str) -> bool:
        if (tensor := self.kept.get(name)) is None:
            return False
        if _KV_SCALE.search(name):
            # Up to 1, the values fit FP8 unscaled.
            return not self._has_narrow_cache() or bool((tensor.float() <= 1).all())
        # AutoGPTQ gives every layer a bias, and early compressed-tensors a zero point.
        return name.endswith((".bias", ".weight_zero_point")) and not tensor.float().any()

    def _is_of_a_zero_expert(self, name: str) -> bool:
        """LongCat's return their input, yet transformers saves weights for them."""
        text, expert = self.config.hf_text_config, re.search(r"\.experts\.(\d+)\.", name)
        return bool(expert and getattr(text, "zero_expert_num", 0) and int(expert[1]) >= text.n_routed_experts)

    def _has_narrow_cache(self) -> bool:
        if (asked := get_model().kv_cache_dtype) != "auto":
            return asked not in ("bf16", "bfloat16")
        return bool(getattr(getattr(self.model, "quant_config", None), "kv_cache_quant_algo", None))

    def may_stay_unread(self, name: str) -> bool:
        # A tower may be left out, or be cut short at the layer whose output is used.
        is_left_out = section_of(name) == TOWER and name.rpartition(".")[0] not in self.read_layers
        return bool(
            self._is_for_the_other_model(name)
            or _COMPUTED.search(name)
            or is_for_activations(name)
            or is_left_out
            or (not self.config.is_generation and _OUTPUTS.search(name))
            or self._is_for_another_stage(name)
            or self._is_of_a_zero_expert(name)
            or self._is_tied(name)
            or self._changes_nothing(name)
        )

    def may_stay_unfilled(self, slot: Slot, shard: Any) -> bool:
        path, layer = slot.path, slot.layer
        is_head, stage = isinstance(layer, ParallelLMHead), get_parallel().pp_group
        if slot.name == "position_ids":  # SGLang's BERT has room for those of older files, and never reads them.
            return True
        if slot.name == "router_states_scale":  # Zaya's scales the state of the router before, and the first has none.
            return layer_number(path) == 1
        if self.shares_the_targets and isinstance(layer, VocabParallelEmbedding):
            return not is_head or getattr(self.model, "load_lm_head_from_target", True)
        if section_of(path) == TOWER:
            return not self.config.is_multimodal or not stage.is_first_rank
        if layer_number(path) is None and stage.world_size > 1 and not self.config.is_draft_model:
            is_input = isinstance(layer, VocabParallelEmbedding) and not is_head
            return not (stage.is_first_rank if is_input else stage.is_last_rank)
        # Gemma 4's last layers read the keys and values of earlier ones.
        if self.reads_the_targets_keys or getattr(slot.parent, "is_kv_shared_layer", False):
            return shard in ("k", "v") or ".k_norm." in path
        return is_head and not self.config.is_generation


def _endings(names: Iterable[str]) -> Counter[tuple[str, ...]]:
    """transformers renames the rest as it loads."""
    return Counter(tuple(name.split(".")[-2:]) for name in names)


def _wanted_by_transformers(config: Any) -> list[str] | None:
    """Its vectors and tables, which keep their names in a quantized checkpoint. None if it lacks the model."""
    kind = getattr(transformers, config.hf_config.architectures[0], None)
    if kind is None or config.is_draft_model:
        return None
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_pretrained(config.model_path, revision=config.revision))
    except Exception:  # The config was written for the checkpoint's own code.
        return None
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return [name for name, param in model.named_parameters() if param.dim() < 2 or id(param) in tables]


def _may_be_idle(slot: Slot, is_partly_filled: bool) -> bool:
    """A table of positions, a bias that adds nothing, or a gain of one."""
    if isinstance(slot.layer, torch.nn.Embedding):
        return True
    if slot.is_buffer or slot.tensor.dim() != 1:
        return False
    if slot.name == "bias":
        return is_partly_filled or not slot.tensor.any()
    return slot.name == "weight" and bool((slot.tensor == 1).all())


def are_left_over(unfilled: list[Slot], filled: list[Slot], stored: Iterable[str], config: Any) -> bool:
    """Whether these are all SGLang's own. Ask only if every stored tensor was read. `config` is a ModelConfig.

    SGLang's Falcon-H1 builds norms that it never calls, and its Whisper gives the keys a bias of zeros. No checkpoint
    has either, and only another implementation of the model can say so.
    """
    if not all(_may_be_idle(slot, slot in filled) for slot in unfilled):
        return False
    if (wanted := _wanted_by_transformers(config)) is not None:
        return _endings(wanted) <= _endings(stored)
    seen = _endings(slot.path for slot in filled)
    return all(slot.name == "bias" and not seen & _endings([slot.path]) for slot in unfilled)

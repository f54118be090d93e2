"""Tells a parameter that the checkpoint lacks from one that only SGLang has.

SGLang's Falcon-H1 builds norms that it never calls, and its Whisper gives the keys a bias of zeros. No checkpoint has
either, and only another implementation of the model can say so.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from .slots import Slot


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
    """Whether these are all SGLang's own. Ask only if every stored tensor was read. `config` is a ModelConfig."""
    if not all(_may_be_idle(slot, slot in filled) for slot in unfilled):
        return False
    if (wanted := _wanted_by_transformers(config)) is not None:
        return _endings(wanted) <= _endings(stored)
    seen = _endings(slot.path for slot in filled)
    return all(slot.name == "bias" and not seen & _endings([slot.path]) for slot in unfilled)

"""Keeps a model's own chat template, whatever the model is called.

SGLang takes a model with a word such as "janus", "whisper" or "unlimited" in its path for the vision or speech model of
that name, and prompts it in that one's format.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from ..layers.base import AROUND, Hook

# These take images, and none of the formats that SGLang guesses is for them.
_FAMILIES = ("qwen3", "gemma", "mistral3")


def _load(stock: Callable[..., None], templates: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
    config = manager.model_config
    may_need_a_guess = config.is_multimodal and not config.hf_config.model_type.startswith(_FAMILIES)
    if may_need_a_guess or not getattr(manager.processor or manager.tokenizer, "chat_template", None):
        stock(templates, manager, *args, **kwargs)
        return
    with patch.object(templates, "guess_chat_template_from_model_path"):
        stock(templates, manager, *args, **kwargs)


HOOK = Hook("sglang.srt.parser.template_manager.TemplateManager.load_chat_template", AROUND, _load)

"""Whether the sweep has already compared a config like this one."""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from ..errors import one_line
from .miniature import CONTEXTS, HEADS, HIDDEN, Config, as_parsed, first_of, miniature, text_of
from .result import DUE, NOT_COMPARED, Agreement

SWEPT = Path(__file__).with_name("swept.json")
# The keys that change nothing in a served model's arithmetic.
INERT = re.compile(
    r"_.*|.*(token_(ids?|index)|dropout|pdrop|layerdrop|version|jitter_noise|loss_coef|dtype).*|output_(attentions|"
    r"hidden_states|router_logits)|return_dict|use_cache|initializer_range|init_std|id2label|label2id|problem_type|"
    r"pretraining_tp|is_encoder_decoder|chunk_size_feed_forward|max_window_layers|summary_.*|unsloth_.*"
)


class Swept(msgspec.Struct):
    versions: dict[str, str]
    found: dict[str, Agreement]
    """By `likeness`."""


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("sglang", "transformers")}


def _outline(value: Any) -> Any:
    """All that a class can branch on. The sweep varies the numbers, to see that each is read."""
    if isinstance(value, dict):
        return {key: _outline(one) for key, one in value.items() if not INERT.fullmatch(key)}
    if isinstance(value, list):
        return sorted({json.dumps(_outline(one)) for one in value})
    if type(value) in (int, float):
        return int(value) if value in (0, 1) else "number"
    return value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def likeness(config: Config) -> str:
    """The same for configs that differ only in their sizes and constants."""
    whole = as_parsed(miniature(config))
    text = text_of(whole)
    heads, window = first_of(text, HEADS), text.get("sliding_window")
    relations = [
        text.get("num_key_value_heads") == heads,
        (text.get("head_dim") or 0) * (heads or 0) == first_of(text, HIDDEN),
        bool(window) and window == first_of(text, CONTEXTS),
    ]
    return digest([config["architectures"], whole.get("tie_word_embeddings"), _outline(text), relations])


def comparable_architectures() -> set[str]:
    from transformers.models.auto import modeling_auto as auto

    return {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()}


def known_of(config: Config) -> Agreement:
    """Without running anything."""
    architecture = next(iter(config.get("architectures") or ()), "its architecture")
    if architecture not in comparable_architectures():
        return Agreement(NOT_COMPARED, f"transformers has no language model called {architecture}")
    try:
        alike = likeness(config)
    except Exception as error:  # transformers' classes raise what they please.
        return Agreement(NOT_COMPARED, f"no miniature can be made of it ({one_line(error)})")
    swept = msgspec.json.decode(SWEPT.read_bytes(), type=Swept)
    found = swept.found if swept.versions == versions() else {}
    return found.get(alike, Agreement(NOT_COMPARED, DUE))

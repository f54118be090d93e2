"""The limits on what is read from a file. Each is far above any published model's, and is checked before any work."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError

MAX_DEPTH = 64
# For a size that no pattern below names. Building a published model without its weights takes about 1 GiB.
MAX_DESCRIBING_GIB = 8
# A pattern for a key of a config -> its largest value. The first that matches counts.
_SIZES = {
    r"(num|n)_((\w+_)?layers?|blocks)|(en|de)coder_layers|(\w+_)?depths?|layers": 1024,
    r"(\w+_)?(num|n)_(\w+_)?experts?(_per_tok(en)?)?|\w+_expert_num|(\w+_)?top_?k_experts": 4096,
    r"(\w+_)?(num|n)_(\w+_)?heads?": 4096,
    r"(\w+_)?head_(dim|size)": 2**14,
    r"(\w+_)?(hidden_size|intermediate_size|lora_rank)|n_embd|n_inner|d_model|ffn_dim|num_labels": 2**20,
    r"(padded_)?vocab_size": 2**24,
    r"(original_)?max_position_embeddings|n_positions|sliding_window": 2**31,
}
_SIZE = re.compile("|".join(f"(?P<at{index}>{pattern})" for index, pattern in enumerate(_SIZES)))
_LONGEST_KEY = 64


class PastLimit(UserError):
    """The input was understood, and is too large."""


def read_up_to(path: Path, limit: int, fix: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from error
    if len(content) > limit:
        raise PastLimit(f"{path} is over {limit >> 20} MiB, which is the limit. {fix}")
    return content


def _containers(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth in turn."""
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        yield level
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]


def load_json(content: str | bytes, name: object) -> Any:
    """Raises PastLimit, or another ValueError for what is not JSON. From bytes it works out the encoding."""
    too_deep = PastLimit(f"{name} nests JSON more than {MAX_DEPTH} deep, which is the limit. Use a sound copy of it.")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    if sum(1 for _ in _containers(value)) > MAX_DEPTH:
        raise too_deep
    return value


def parse_config(content: str | bytes, name: object, fix: str) -> dict[str, Any]:
    """A model's config, or changes to one."""
    try:
        config = load_json(content, name)
    except PastLimit:
        raise
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}. {fix}") from error
    if not isinstance(config, dict):
        raise UserError(f"{name} must hold one JSON object, as a model's config.json does.")
    _check_sizes(config, name)
    return config


def _check_sizes(config: Any, name: object) -> None:
    """At any depth, since towers and text models have configs of their own."""
    objects = (item for level in _containers(config) for item in level if isinstance(item, dict))
    for key, value in (pair for item in objects for pair in item.items()):
        if len(key) <= _LONGEST_KEY and (match := _SIZE.fullmatch(key)):
            limit = next(limit for index, limit in enumerate(_SIZES.values()) if match[f"at{index}"])
            for size in value if isinstance(value, list) else [value]:
                if isinstance(size, int | float) and size > limit:
                    raise PastLimit(
                        f"{name} gives `{key}` as {size:,}, and the limit is {limit:,}. Correct that value."
                    )

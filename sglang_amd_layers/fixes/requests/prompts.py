"""What a prompt must be for a model to run it: its ids, its embeddings, and the places of its images and sound."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

_MEDIA = ("image", "video", "audio")


def check_ids(name: str, ids: Collection[int], vocabulary: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        outside = next(token for token in ids if not 0 <= token < vocabulary)
        raise ValueError(f"{name} holds the token id {outside}. This model's ids are 0 to {vocabulary - 1}.")


def _check_prompt_ids(ids: Collection[int], config: Any) -> None:
    # A model whose head predicts image tokens has fewer outputs than inputs.
    check_ids("The prompt", ids, max(config.token_id_vocab_size, getattr(config.hf_text_config, "vocab_size", 0)))


def _placeholders(config: Any) -> set[int]:
    """They stand for images and sound, are never looked up, and may lie outside the vocabulary."""
    named = (value for name, value in vars(config.hf_config).items() if name.endswith(("_token_id", "_token_index")))
    return {value for value in named if isinstance(value, int)}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _media(given: Any) -> list[Any]:
    return list(_leaves([getattr(given, f"{kind}_data") for kind in _MEDIA]))


def _is_processed(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("format")).lower() in ("processor_output", "precomputed_embedding")


def check_media(given: Any, config: Any) -> None:
    """Before the processor, which turns ids back into text and drops those that it does not know."""
    processed = list(filter(_is_processed, _media(given)))
    for item in processed:
        if not any(hasattr(next(_leaves(value), None), "shape") for value in item.values()):
            raise ValueError(f"A {item['format']} must hold tensors, which JSON cannot. Send the file itself.")
    if given.input_ids is not None and not processed:
        _check_prompt_ids(set(given.input_ids) - _placeholders(config), config)


def _refuse_stray_placeholders(given: Any, manager: Any) -> None:
    """One that was typed into the prompt would be counted as a part of an image that has no such part."""
    if (marks := getattr(manager.mm_processor, "mm_tokens", None)) is None or manager.tokenizer is None:
        return
    text = marks.get_combined_regex().sub("", given.text or manager.tokenizer.decode(given.input_ids or []))
    for token in (getattr(marks, f"{kind}_token_id") for kind in _MEDIA):
        if isinstance(token, int) and token >= 0 and (word := manager.tokenizer.decode([token])) and word in text:
            raise ValueError(f"The prompt holds {word} where no image or sound goes. Take it out.")


def _check_embeddings(embeddings: list[list[float]], config: Any) -> None:
    if not embeddings or any(len(row) != config.hidden_size for row in embeddings):
        raise ValueError(f"input_embeds must hold a row of {config.hidden_size} numbers for each token.")
    if not torch.tensor(embeddings).to(config.dtype).isfinite().all():
        raise ValueError(f"input_embeds holds a value that is not finite in {config.dtype}.")


def check_prompt(request: Any, given: Any, manager: Any) -> int:
    """Returns its length. `request` is `given`, tokenized."""
    config, ids, session = manager.model_config, request.input_ids, getattr(request, "session_params", None)
    continues = session is not None and session.id is not None
    if (embeddings := getattr(request, "input_embeds", None)) is not None:
        if continues:
            raise ValueError("A session keeps token ids, so it cannot take input_embeds. Send text or input_ids.")
        _check_embeddings(embeddings, config)
        return len(embeddings)
    if ids is None or not (ids or continues or request.mm_inputs):
        raise ValueError("The prompt has no tokens. Send text or input_ids.")
    if _media(given) and not config.is_multimodal:
        raise ValueError("This server takes text alone, and would drop the image, video or sound. Leave it out.")
    if request.mm_inputs is None:
        _check_prompt_ids(ids, config)
        return len(ids)
    spans = [ids[first : last + 1] for item in request.mm_inputs.mm_items for first, last in item.offsets or ()]
    _check_prompt_ids(set(ids).difference(_placeholders(config), *spans), config)
    if len(spans) > len(media := _media(given)) and not any(map(_is_processed, media)):
        _refuse_stray_placeholders(given, manager)
    return len(ids)

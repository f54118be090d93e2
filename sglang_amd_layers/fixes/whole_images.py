"""Keeps a prefill chunk or a cached prefix from ending inside an image whose tokens see each other, as Gemma's do."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_schedule

from ..layers.base import AFTER, AROUND, Hook

_ADDER = "sglang.srt.managers.scheduler_components.prefill_admission.PrefillAdder"

_models: list[str] = []
"""Those in this process that have such images."""


def note(model: Any) -> None:
    if hasattr(model, "prepare_attn_masks"):
        _models.append(type(model).__name__)


def _images(req: Any) -> list[range]:
    items = req.multimodal_inputs.mm_items if _models and req.multimodal_inputs else ()
    return [range(first, last + 1) for item in items if item.is_image() for first, last in item.offsets]


def _last_sound_end(req: Any, end: int, page: int) -> int:
    """The last place up to `end` that is inside no image, and starts a page if it is earlier."""
    for image in sorted(_images(req), key=lambda image: -image.start):
        if image.start < end < image.stop:
            end = image.start // page * page
    return end


def _first_sound_end(req: Any, page: int) -> int:
    end = req.prefix_len + page
    for image in sorted(_images(req), key=lambda image: image.start):
        if image.start < end < image.stop:
            end = -(-image.stop // page) * page
    return end


def _admit(stock: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    if adder.rem_chunk_tokens is None or not _images(req):
        return stock(adder, req, *args, **kwargs)
    if not adder.can_run_list:
        # An image that is longer than a chunk gets one of its own length.
        adder.rem_chunk_tokens = max(adder.rem_chunk_tokens, _first_sound_end(req, adder.page_size) - req.prefix_len)
    result = stock(adder, req, *args, **kwargs)
    if adder.can_run_list and adder.can_run_list[-1] is req:
        end = _last_sound_end(req, req.extend_end, adder.page_size)
        if end > req.prefix_len:
            req.extend_end = end
        else:
            # The KV pool has no room yet for the image with which a request goes on.
            adder.can_run_list.pop()
            adder.chunked_req_waits = True
    return result


def _leaves_nothing(is_cut: bool, req: Any, cut: int) -> bool:
    """A new request then waits for a batch with more room."""
    return is_cut or (bool(_images(req)) and _last_sound_end(req, cut, get_schedule().page_size) <= req.prefix_len)


def _match(stock: Callable[..., Any], req: Any, *args: Any, **kwargs: Any) -> Any:
    """A match ends inside an image at the start of a page, or where the request asks for logprobs."""
    result = stock(req, *args, **kwargs)
    for image in sorted(_images(req), key=lambda image: -image.start):
        if image.start < req.prefix_len + req.host_hit_length < image.stop:
            result = stock(req, *args, **kwargs | {"max_prefix_len": image.start})
    return result


HOOKS = [
    Hook("sglang.srt.mem_cache.common.match_kv_cache", AROUND, _match),
    Hook(f"{_ADDER}.add_one_req", AROUND, _admit),
    Hook(f"{_ADDER}.add_chunked_req", AROUND, _admit),
    Hook(f"{_ADDER}._cuts_bidir_prompt", AFTER, _leaves_nothing),
]

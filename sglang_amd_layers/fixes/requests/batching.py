"""Requests that are sound alone, but end the server when they share a batch."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...layers.base import AFTER, AROUND, Hook


def _keep_embeddings_apart(defers: bool, self: Any, req: Any) -> bool:
    """One request's input_embeds stand for the whole batch's tokens, so the other kind waits for the next batch."""
    first = next(iter(self.can_run_list), req)
    return defers or (first.input_embeds is None) != (req.input_embeds is None)


def _mask_text_requests_too(
    stock: Callable[..., None], self: Any, forward_batch: Any, *args: Any, **kwargs: Any
) -> None:
    """Gemma 3 reads the images of every request in a batch that has one, and a text request has None."""
    given = forward_batch.mm_inputs
    forward_batch.mm_inputs = [SimpleNamespace(mm_items=[]) if inputs is None else inputs for inputs in given]
    try:
        stock(self, forward_batch, *args, **kwargs)
    finally:
        forward_batch.mm_inputs = given


HOOKS = [
    Hook(
        "sglang.srt.managers.scheduler_components.prefill_admission.PrefillAdder.should_defer",
        AFTER,
        _keep_embeddings_apart,
    ),
    Hook(
        "sglang.srt.models.gemma3_mm.Gemma3ForConditionalGeneration.prepare_attn_masks", AROUND, _mask_text_requests_too
    ),
]

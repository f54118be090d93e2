"""The attention calls of a step that verifies drafts, or has the draft model catch up with what was accepted."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.runtime_context import get_spec

from ...kernels.attention.extend import MOST_TREE_TOKENS
from ...models.sites import DECODE_PHASE, Site
from ...ops.attention.attention import EXTEND, IN_BACKEND, tree_refusal
from ..base import BuiltModel
from ..drafting import looks_up, widths

_EAGLES = ("EAGLE", "EAGLE3", "STANDALONE", "FROZEN_KV_MTP")


def is_their_step(mode: Any) -> bool:
    return mode.is_target_verify() or mode.is_draft_extend_v2()


def are_chains() -> bool:
    """SGLang's n-grams never are: even at a breadth of one, what pads a draft hangs from its root."""
    spec = get_spec()
    return looks_up() or (spec.speculative_algorithm in _EAGLES and spec.speculative_eagle_topk == 1)


def are_trees() -> bool:
    return get_spec().speculative_algorithm in (*_EAGLES, "NGRAM") and not are_chains()


def are_masked_otherwise() -> bool:
    """Whether a verify step may have a mask that our kernel does not read."""
    if are_trees():
        return max(widths()) > MOST_TREE_TOKENS
    return get_spec().speculative_algorithm not in (None, "DFLASH") and not are_chains()


def unread_mask(backend: Any) -> Any:
    """With one of these, SGLang builds a chain in a single launch."""
    return maybe_create_verify_mask(
        is_draft_runner=backend.is_draft_runner, skip_prefill=backend.skip_prefill,
        max_bs=backend.req_to_token_pool.size, max_kv_len=0, num_draft_tokens=max(widths()), device=backend.device,
        is_read=False, dtype=torch.uint8,
    )  # fmt: skip


def sites(name: str, facts: dict[str, Any], stock: str | None, built: BuiltModel) -> Iterator[Site]:
    """Those of the attention layer whose prompts have these facts."""
    is_tree = are_trees() and not built.config.is_draft_model
    for width in widths():
        yield Site(
            f"{name}, drafts of {width}", EXTEND.name, facts | {"drafts": width, "tree": is_tree},
            stock=stock or (tree_refusal(width, facts["window"], True) if is_tree else None),
            conditions=IN_BACKEND[EXTEND.name], phases=(DECODE_PHASE,), optional=True,
        )  # fmt: skip

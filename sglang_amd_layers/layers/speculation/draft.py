"""Builds an MTP or EAGLE3 draft with no tables of its own, and has it run in 4 bits.

SGLang would give the draft an embedding and a head, 4.7 GiB for a 27B model, and free them only after it has sized the
KV cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_utils import load_token_map

from ...hardware.machine import Machine
from ..base import AFTER, AROUND, Hook, Override, is_packed
from ..drafting import EAGLE3, building_a_draft, has_cheap_draft
from ..linear import plain_weight
from ..quantization.gated_mlp import fuse_activations
from .four_bits import GROUP, round_in_place
from .head import DraftHead

_PROJECTIONS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "fc")
_LAYOUT = "sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state"
_WORKERS = "sglang.srt.speculative.eagle_worker_v2"


@contextmanager
def without_tables(config: Any) -> Iterator[None]:
    """A cheap draft that is built within this has no rows in the tables that it will borrow, and loads none."""
    stock, has_own_head = UnquantizedEmbeddingMethod.create_weights, config.hf_config.architectures == [EAGLE3]

    def create_weights(method: Any, layer: Any, width: int, rows: list[int], *args: Any, **kwargs: Any) -> None:
        if not (has_own_head and isinstance(layer, ParallelLMHead)):
            rows, kwargs["weight_loader"] = [0], lambda *args, **kwargs: None
        stock(method, layer, width, rows, *args, **kwargs)

    is_cheap, token = config.is_draft_model and has_cheap_draft(), building_a_draft.set(config.is_draft_model)
    try:
        with patch.object(UnquantizedEmbeddingMethod, "create_weights", create_weights if is_cheap else stock):
            yield
    finally:
        building_a_draft.reset(token)


def _can_be_rounded(weight: torch.Tensor | None) -> bool:
    return weight is not None and weight.dim() == 2 and weight.shape[1] % GROUP == 0


def make_cheap(draft: Any, target: Any, vocab_size: int, machine: Machine) -> None:
    """For a draft that was built `without_tables`, once both models are loaded."""
    embedding, _ = target.get_embed_and_head()
    table = next(module for module in target.modules() if getattr(module, "weight", None) is embedding)
    if is_packed(table):
        draft.model.embed_tokens = table
    else:
        del draft.model.embed_tokens.weight
        draft.model.embed_tokens.weight = embedding
    for path, layer in draft.named_modules():
        is_projection = isinstance(layer, LinearBase) and path.rpartition(".")[2] in _PROJECTIONS
        if is_projection and _can_be_rounded(plain_weight(layer)):
            round_in_place(layer)
    fuse_activations(draft, machine)
    if type(draft).__name__ == EAGLE3:
        if _can_be_rounded(draft.lm_head.weight):
            round_in_place(draft.lm_head)
    elif table.embedding_dim % GROUP == 0:
        path = get_spec().speculative_token_map
        draft.lm_head = DraftHead(target.lm_head, vocab_size, load_token_map(path) if path else None)
    else:
        draft.lm_head = target.lm_head


def _share_tables(stock: Callable[[Any], None], worker: Any) -> None:
    if not has_cheap_draft():
        return stock(worker)
    draft, target = worker.draft_runner.model, worker.target_worker.model_runner
    make_cheap(draft, target.model, target.model_config.vocab_size, Machine.detect())
    # An EAGLE3 draft names the target's token for each row of its own head.
    own_map = getattr(draft, "hot_token_id", None)
    worker.hot_token_id = None if own_map is None else own_map.to(worker.device)
    worker.target_embed_and_head_shared = True


def _count_its_cache(layout: Any, **_: Any) -> None:
    """SGLang leaves it out of the KV budget where the target's config calls the MTP layers by another name."""
    if layout.eagle_draft_num_layers is None:
        layout.eagle_draft_num_layers = layout.draft_kv_num_layers


_HOOKS = [
    Hook(f"{_WORKERS}.EagleDraftWorker._maybe_share_embed_before_pool_sizing", AROUND, _share_tables),
    Hook(f"{_LAYOUT}.resolve_spec_aux_hidden_state_config", AFTER, _count_its_cache),
]
# Its layers become integer ones, and have their sites.
OVERRIDE = Override("draft", lambda built: (), lambda machine: _HOOKS)

"""Makes speculative decoding sample from the target model on ROCm.

SGLang verifies a draft there with argmax, whatever the temperature, unless it is an EAGLE chain under rejection
sampling. Every algorithm accepts through `eagle_utils` or `dflash_utils`, so these two are given a sampler.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import NoneType
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from ..hardware.machine import Machine
from ..layers import sampler
from ..layers.base import AROUND, Hook

# A sort takes several times its input in scratch, and a verify step has a row for every drafted token of every request.
_SORTED_AT_ONCE = 2**23
_is_drawn = ContextVar("is_drawn", default=False)


def _sample_rows(probs: Tensor, coins: Tensor) -> Tensor:
    """[rows, vocabulary], [rows] -> a token for each row. To SGLang's kernel, a row is a tree with nothing drafted."""
    from sglang.kernels.ops.speculative.target_only_sampling import tree_speculative_sampling_target_only_triton

    roots = torch.arange(len(probs), device=probs.device)[:, None]
    nothing = torch.full_like(roots, -1)
    tokens, path, accepted = torch.empty(3, len(probs), dtype=torch.int32, device=probs.device)
    # With no draft, it neither reads nor writes `draft_probs`.
    tree_speculative_sampling_target_only_triton(
        predicts=tokens, accept_index=path[:, None], accept_token_num=accepted, candidates=nothing, retrive_index=roots,
        retrive_next_token=nothing, retrive_next_sibling=nothing, uniform_samples=coins[:, None],
        uniform_samples_for_final_sampling=coins, target_probs=probs[:, None], draft_probs=probs[:, None],
    )  # fmt: skip
    return tokens


def sample_tree(**call: Any) -> None:
    """Samples a token at each node of the drafted trees, and accepts the drafts that agree with those tokens.

    SGLang's own walk adds up the probabilities of a node's children. An n-gram draft is padded with children that are
    all token 0, which would then be drawn several times too often.
    """
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton
    from sglang.kernels.ops.speculative.target_only_sampling import tree_speculative_sampling_target_only_triton

    if min(call["threshold_single"], call["threshold_acc"]) < 1:
        # The user has asked to accept more drafts than exact sampling would.
        return tree_speculative_sampling_target_only_triton(**call)
    candidates = call["candidates"]
    tokens = _sample_rows(call["target_probs"].flatten(0, 1), call["uniform_samples"].flatten())
    verify_tree_greedy_triton(
        predicts=call["predicts"], accept_index=call["accept_index"], accept_token_num=call["accept_token_num"],
        candidates=candidates, retrieve_index=call["retrive_index"], retrieve_next_token=call["retrive_next_token"],
        retrieve_next_sibling=call["retrive_next_sibling"], target_predict=tokens.view_as(candidates).long(),
    )  # fmt: skip


def _bind_sampler() -> None:
    """The name is None on most AMD GPUs, and SGLang's registry would replace every None in every module."""
    from sglang.srt.speculative import dflash_utils, eagle_utils

    for module in (eagle_utils, dflash_utils):
        module.tree_speculative_sampling_target_only = sample_tree
    dflash_utils._DFLASH_SAMPLING_VERIFY_AVAILABLE = True


def _greedy_only_if_asked(stock: Callable[..., bool], **facts: bool) -> bool:
    return _is_drawn.get() or stock(**facts | {"is_hip": False})


def _draw_then_walk(stock: Callable[..., Any], **call: Any) -> Any:
    """Draws the target's token at each drafted position as plain decoding would, and accepts as if that were greedy."""
    info, draft, spec = call["sampling_info"], call["verify_input"], get_spec()
    is_loose = min(spec.speculative_accept_threshold_single, spec.speculative_accept_threshold_acc) < 1
    is_special = spec.speculative_use_rejection_sampling or is_loose or call["watermark"] or call["vocab_shard"]
    if info.facts.all_greedy or is_special or not sampler.is_ours():
        return stock(**call)
    from sglang.srt.speculative.eagle_utils import sampling_softmax

    width = draft.draft_token_num
    probs = sampling_softmax(call["next_token_logits"], temperatures=info.temperatures, rows_per_request=width)
    if (tokens := sampler.draw(probs, info, draft.positions, width)) is None:
        return stock(**call)
    # Above every probability, so that it is the row's argmax.
    probs.scatter_(1, tokens[:, None].long(), 2.0)
    token = _is_drawn.set(True)
    try:
        return stock(**call | {"next_token_logits": probs})
    finally:
        _is_drawn.reset(token)


def _top_k_in_parts(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    named = inspect.signature(stock).bind(*args, **kwargs).arguments
    probs, top_k = named["probs"], named["top_k"]
    if probs.numel() <= _SORTED_AT_ONCE:
        return stock(probs=probs, top_k=top_k)
    top_ks = torch.as_tensor(top_k, device=probs.device).flatten().expand(len(probs))
    kept, rows = torch.empty_like(probs, dtype=torch.float32), max(1, _SORTED_AT_ONCE // probs.shape[1])
    for part, part_ks, out in zip(probs.split(rows), top_ks.split(rows), kept.split(rows), strict=True):
        out.copy_(stock(probs=part, top_k=part_ks))
    return kept


def _convolve_a_tree(stock: Callable[..., Tensor], x: Tensor, conv_state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The state is bfloat16 in a float16 model too, and the kernel's form for trees compiles for one dtype only."""
    if kwargs.get("retrieve_next_token") is None:
        return stock(x, conv_state, *args, **kwargs)
    return stock(x.to(conv_state.dtype), conv_state, *args, **kwargs).to(x.dtype)


def _verifies_as_eagle_does() -> bool:
    return get_spec().speculative_algorithm in ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM")


def _heed_seeds(stock: Callable[..., bool], has_seed: Any, top_ks: Any) -> bool:
    """SGLang ignores them for want of seeds in its draft's graphs, which only rejection sampling would read."""
    if not _verifies_as_eagle_does() or get_spec().speculative_use_rejection_sampling:
        return stock(has_seed, top_ks)
    return bool((has_seed & (top_ks > 1)).any())


def _admit_min_p(stock: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang refuses min-p under any of its own algorithms, though EAGLE's verify step applies it."""
    if not _verifies_as_eagle_does():
        return stock(scheduler, *args, **kwargs)
    with patch("sglang.srt.managers.scheduler.SpeculativeAlgorithm", NoneType):
        return stock(scheduler, *args, **kwargs)


def hooks(machine: Machine) -> list[Hook]:
    if not (machine.is_rocm or machine.interpreted):
        return []
    _bind_sampler()
    return [
        Hook("sglang.srt.speculative.eagle_utils._verify_uses_greedy", AROUND, _greedy_only_if_asked),
        Hook("sglang.srt.speculative.eagle_utils._tree_accept", AROUND, _draw_then_walk),
        Hook("sglang.srt.managers.scheduler.Scheduler.handle_generate_request", AROUND, _admit_min_p),
        Hook("sglang.srt.sampling.sampling_params_pool._any_row_with_seed", AROUND, _heed_seeds),
        Hook("sglang.kernels.ops.sampling.renorm_triton.top_k_renorm_probs_triton", AROUND, _top_k_in_parts),
        Hook("sglang.kernels.ops.mamba.causal_conv1d_triton.causal_conv1d_update", AROUND, _convolve_a_tree),
    ]

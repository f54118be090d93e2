"""SGLang's sampler and its penalties, routed. SGLang still applies the temperature and forms log-probabilities."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling import penalties
from torch import Tensor

from ..hardware.machine import Machine
from ..models.dense import sampler_sites
from ..models.sites import Site
from ..ops.sampling.draw import DRAW, draw_tokens
from ..ops.sampling.penalties import penalize
from ..settings import settings
from .base import AROUND, LAYERS, BuiltModel, Hook, Override


def _stock_reason() -> str | None:
    if get_exec().deterministic.enable_deterministic_inference:
        return "deterministic mode stays on SGLang's sampler"
    backend = get_exec().kernel.sampling_backend
    return None if backend == "pytorch" else f"SGLang's {backend} sampler serves it"


def is_ours() -> bool:
    return "sampler" in settings().hooks and not _stock_reason()


def draw(probs: Tensor, info: Any, positions: Tensor, rows_each: int = 1) -> Tensor | None:
    """`info` is a `SamplingBatchInfo`, with a request for every `rows_each` rows. None leaves the call to SGLang."""

    def by_row(values: Tensor) -> Tensor:
        return values if rows_each == 1 else values[:, None].expand(-1, rows_each).flatten()

    if info.sampling_seeds is None:
        # From torch's generator, which --random-seed sets alike on every rank.
        seeds = torch.randint(2**62, (len(probs),), device=probs.device)
    else:
        seeds = by_row(info.sampling_seeds)
    limits = by_row(info.top_ks), by_row(info.top_ps), by_row(info.min_ps)
    return draw_tokens(probs, *limits, seeds, positions, in_server=True)


def _sample_from_probs(
    stock: Callable[..., Any], sampler: Any, probs: Tensor, info: Any, positions: Tensor, simple_sampling_case: bool
) -> tuple[Tensor, Any]:
    wants_mask = info.sampling_mask_batch_indices is not None
    if why := "a request asks for its sampling mask" if wants_mask else _stock_reason():
        DRAW.count_stock(why)
        return stock(sampler, probs, info, positions, simple_sampling_case)
    tokens = draw(probs, info, positions)
    return stock(sampler, probs, info, positions, simple_sampling_case) if tokens is None else (tokens, None)


def _apply_penalties(stock: Callable[..., None], step: Any, logits: Tensor) -> None:
    """`step` is a `PenaltyRows`. A penalty that a request does not use has its neutral value in the tables."""
    tables = step.pool.live_tables()
    if tables is None or _stock_reason() or step.kinds & penalties._MIN_NEW_TOKENS:
        return stock(step, logits)
    strengths = tables.frequency, tables.presence, tables.repetition
    if not penalize(logits, step.rows, step.penalty_indices, tables.counts, *strengths, in_server=True):
        stock(step, logits)


def _count_tokens(stock: Callable[..., None], step: Any, token_ids: Tensor, accept_mask: Tensor | None = None) -> None:
    """For one token of each request. SGLang's form is for a draft's too, and its dozen launches hold up the host."""
    tables = step.pool.live_tables()
    if tables is None or accept_mask is not None or token_ids.numel() != step.batch_size:
        return stock(step, token_ids, accept_mask)
    vocab, histories, tokens = step.pool.vocab_size, step.penalty_indices, token_ids.flatten()
    own = tokens if len(histories) == len(tokens) else tokens[step.rows]
    ones = torch.ones_like(histories, dtype=torch.int32)
    # Only a row of NaN can give a token past the vocabulary.
    tables.counts.view(-1).index_add_(0, own.clamp(0, vocab - 1).add(histories, alpha=vocab), ones)
    tables.lens.index_add_(0, histories, ones)


def sites(built: BuiltModel) -> Iterator[Site]:
    if built.config.is_generation:
        yield from sampler_sites(built.config.vocab_size, built.machine, _stock_reason())


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.target.family != "NVIDIA":
        yield Hook(f"{LAYERS}.sampler.Sampler._sample_from_probs", AROUND, _sample_from_probs)
        yield Hook("sglang.srt.sampling.penalties.PenaltyRows.apply", AROUND, _apply_penalties)
        yield Hook("sglang.srt.sampling.penalties.PenaltyRows.commit", AROUND, _count_tokens)


OVERRIDE = Override("sampler", sites, hooks)

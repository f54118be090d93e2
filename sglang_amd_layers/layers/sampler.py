"""SGLang's sampler and its penalties, routed. SGLang still applies the temperature and forms log-probabilities."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling import penalties
from torch import Tensor

from ..hardware.machine import Machine
from ..models.dense import sampler_sites
from ..models.sites import Site
from ..ops.sampling.draw import DRAW, draw_tokens
from ..ops.sampling.penalties import PENALIZE, penalize
from ..settings import settings
from .attention.drafts import are_chains
from .base import AROUND, LAYERS, BuiltModel, Hook, Override
from .drafting import widths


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


def _penalized(step: Any, logits: Tensor, drafts: Tensor | None = None) -> bool:
    """`step` is a `PenaltyRows`. A penalty that a request does not use has its neutral value in the tables."""
    tables = step.pool.live_tables()
    if tables is None or _stock_reason() or step.kinds & penalties._MIN_NEW_TOKENS:
        return False
    strengths = tables.frequency, tables.presence, tables.repetition
    return penalize(logits, step.rows, step.penalty_indices, tables.counts, *strengths, drafts, in_server=True)


def _apply_penalties(stock: Callable[..., None], step: Any, logits: Tensor) -> None:
    if not _penalized(step, logits):
        stock(step, logits)


def _apply_to_drafts(stock: Callable[..., None], step: Any, logits: Tensor, rows: Any) -> None:
    """SGLang's form is for any tree, and takes 150 launches."""
    if not ((rows.is_block or are_chains()) and _penalized(step, logits, rows.draft_tokens.long().contiguous())):
        stock(step, logits, rows)


def _count_tokens(stock: Callable[..., None], step: Any, token_ids: Tensor, accept_mask: Tensor | None = None) -> None:
    """SGLang's form has a dozen launches or more, which hold up the host."""
    if (tables := step.pool.live_tables()) is None:
        return stock(step, token_ids, accept_mask)
    vocab, histories = step.pool.vocab_size, step.penalty_indices
    tokens = token_ids.view(step.batch_size, -1)
    counted = torch.ones_like(tokens, dtype=torch.int32) if accept_mask is None else accept_mask.view_as(tokens).int()
    if len(histories) < len(tokens):
        tokens, counted = tokens[step.rows], counted[step.rows]
    # Only a row of NaN, or a draft that does not count, can give a token outside the vocabulary.
    cells = tokens.clamp(0, vocab - 1).add(histories[:, None], alpha=vocab)
    tables.counts.view(-1).index_add_(0, cells.flatten(), counted.flatten())
    tables.lens.index_add_(0, histories, counted[:, 0] if accept_mask is None else counted.sum(1, dtype=torch.int32))


def sites(built: BuiltModel) -> Iterator[Site]:
    for site in (
        sampler_sites(built.config.vocab_size, built.machine, _stock_reason()) if built.config.is_generation else ()
    ):
        yield site
        if site.op == PENALIZE.name and widths():
            yield replace(site, facts=site.facts | {"drafts": max(widths())})


def hooks(machine: Machine) -> Iterator[Hook]:
    if machine.target.family != "NVIDIA":
        yield Hook(f"{LAYERS}.sampler.Sampler._sample_from_probs", AROUND, _sample_from_probs)
        yield Hook("sglang.srt.sampling.penalties.PenaltyRows.apply", AROUND, _apply_penalties)
        yield Hook("sglang.srt.sampling.penalties.PenaltyRows.apply_verify", AROUND, _apply_to_drafts)
        yield Hook("sglang.srt.sampling.penalties.PenaltyRows.commit", AROUND, _count_tokens)


OVERRIDE = Override("sampler", sites, hooks)

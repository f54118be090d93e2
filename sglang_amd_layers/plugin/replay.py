"""Compares each graph's replay with the same step run eagerly, at each start.

ROCm 7.2.0 to 7.2.3 are reported to replay graphs wrongly in one process of five, and eager steps never.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ..hardware.machine import Machine
from ..layers.base import AFTER, Hook
from ..ops import all_ops
from ..server.defaults import PREFILL_GRAPH_TOKENS
from ..settings import SKIP_CHECK, settings
from .prefill_graphs import has_plain_flags

logger = logging.getLogger(__name__)

# A request's RMS difference over the RMS of its outputs. Unrelated outputs give 1.4, and a compiled graph's other
# order of rounding a few hundredths at most.
_TOLERANCE = 0.1
_TRIALS = 8

_runners: WeakSet[Any] = WeakSet()
_failed: list[str] = []


def _differences(actual: Tensor, expected: Tensor) -> Tensor:
    """[requests, outputs] -> [requests]. Dummy weights may overflow, which is no fault if both overflow alike."""
    errors = (actual - expected).nan_to_num(torch.inf, torch.inf, torch.inf)
    errors = errors.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0).double().norm(dim=1)
    return errors / expected.nan_to_num(0, 0, 0).double().norm(dim=1).clamp(min=1e-30)


def replays_rightly(run: Callable[[int, bool], Tensor], on_any_rank: Callable[[bool], bool] = bool) -> bool:
    """`run(seed, replay)` gives [requests, outputs].

    Rounding can tip a near tie between experts, and then changes a few requests, other ones for other tokens. So a
    graph is wrong if, over several trials, one request always differs or more than a quarter of them do.
    """
    trials = []
    for seed in range(_TRIALS):
        # The replay goes first, or the eager step's keys would hide a replay that writes none.
        replayed, eager = run(seed, True), run(seed, False)
        differences = _differences(replayed, eager)
        wrong = differences > _TOLERANCE
        if on_any_rank(bool(wrong.any())):
            # Kernels that add with atomics differ from one eager step to the next, too.
            wrong &= differences > 3 * _differences(run(seed, False), eager).median()
        trials.append(wrong)
        so_far = torch.stack(trials)
        if not on_any_rank(bool(so_far.all(0).any() or so_far.float().mean() > 0.25)):
            return True
    return False


def gathered(value: Any, group: Any) -> list[Any]:
    return group.all_gather_object(value) if group.world_size > 1 else [value]


def _on_any_rank(fact: bool) -> bool:
    """Ranks that share a step must run as many of them."""
    return any(gathered(fact, get_parallel().tp_group))


def _wrong_graph(graphs: Any) -> str | None:
    from .trial_steps import made_up_requests

    with made_up_requests(graphs) as requests:
        for count in sorted({min(size, len(requests.rows)) for size in graphs.capture_bs}):
            if not replays_rightly(partial(requests.run, count), _on_any_rank):
                return (
                    f"The decode graph for a batch of {count} replays other results than the same step run eagerly. "
                    "ROCm 7.2.0 to 7.2.3 are reported to do so at some starts: start again, or use another release."
                )
    return None


@contextmanager
def _uncounted() -> Iterator[None]:
    """The counts of routes are evidence of what served."""
    before = {(op.name, route): count.calls for op in all_ops().values() for route, count in op.counts.items()}
    try:
        yield
    finally:
        for op in all_ops().values():
            for route, count in op.counts.items():
                count.calls = before.get((op.name, route), 0)


def _turn_off(graphs: Any) -> None:
    """Every caller asks this first, and already runs eagerly a batch that is too large for any graph."""
    graphs.can_run_graph = lambda *args, **kwargs: False


def _remember(backend: Any, cuda_graph_runner: Any) -> None:
    _runners.add(cuda_graph_runner)
    if _failed:
        _turn_off(cuda_graph_runner)


def _check(result: None, scheduler: Any) -> None:
    """Follows `Scheduler.init_model_worker`: every graph is captured by then, and the pools are still empty."""
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    runner, parallel, began = scheduler.tp_worker.model_runner, get_parallel(), time.monotonic()
    # A draft's graphs only propose tokens. Adaptive speculation has a runner for each length of draft.
    targets = [one for one in _runners if isinstance(one, DecodeCudaGraphRunner) and one.model_runner is runner]
    if not targets:
        return
    try:
        with torch.no_grad(), _uncounted():
            faults = map(_wrong_graph, sorted(targets, key=lambda graphs: graphs.captured_req_width))
            fault, is_checked = next(filter(None, faults), None), True
    except Exception as error:
        logger.warning("AMD layers: the decode graphs could not be checked.", exc_info=True)
        why = f"The decode graphs could not be checked ({error!r}). {SKIP_CHECK}=1 keeps them all the same."
        fault, is_checked = None if settings().skip_check else why, False
    for group in (parallel.tp_group, parallel.pp_group):
        fault = next(filter(None, gathered(fault, group)), None)
    if fault:
        _failed.append(fault)
        for graphs in _runners:
            _turn_off(graphs)
    if parallel.tp_rank == 0 and fault:
        logger.warning("AMD layers: serving eagerly, without graphs, which is slower. %s", fault)
    elif parallel.tp_rank == 0 and is_checked:
        seconds = time.monotonic() - began
        logger.info("AMD layers: the decode graphs replay as they run eagerly (checked in %.1f s).", seconds)


def _wrong_prefill_graph(scheduler: Any, graphs: Any) -> str | None:
    from .trial_prompts import most_tokens, run_prompts

    short = graphs.capture_num_tokens[0]
    sizes = [size for size in graphs.capture_num_tokens if size + 2 * short <= most_tokens(scheduler)]
    # A user's own list may be far longer than ours.
    for size in sizes[:: max(1, len(sizes) // len(PREFILL_GRAPH_TOKENS))]:
        if not replays_rightly(partial(run_prompts, scheduler, size, short)):
            return f"The prefill graph for {size} tokens replays other results than the same step run eagerly."
    return None


def _check_prefill(result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Follows `Scheduler.__init__`, since a prompt's step needs the prefix cache."""
    graphs, began = scheduler.tp_worker.model_runner.prefill_cuda_graph_runner, time.monotonic()
    if graphs is None or graphs not in _runners or _failed or not has_plain_flags(scheduler.server_args):
        return
    try:
        with torch.no_grad(), _uncounted():
            fault = _wrong_prefill_graph(scheduler, graphs) if scheduler.is_generation else None
    except Exception as error:
        logger.warning("AMD layers: the prefill graphs could not be checked.", exc_info=True)
        fault = f"The prefill graphs could not be checked ({error!r})."
    if fault:
        _turn_off(graphs)
        logger.warning("AMD layers: serving prompts eagerly, which is slower for short ones. %s", fault)
    elif scheduler.is_generation:
        seconds = time.monotonic() - began
        logger.info("AMD layers: the prefill graphs replay as they run eagerly (checked in %.1f s).", seconds)


def hooks(machine: Machine) -> list[Hook]:
    if not machine.is_rocm:
        return []
    backends = "sglang.srt.model_executor.runner_backend.utils"
    return [
        Hook(f"{backends}.resolve_decode_backend", AFTER, _remember),
        Hook(f"{backends}.resolve_prefill_backend", AFTER, _remember),
        Hook("sglang.srt.managers.scheduler.Scheduler.init_model_worker", AFTER, _check),
        Hook("sglang.srt.managers.scheduler.Scheduler.__init__", AFTER, _check_prefill),
    ]

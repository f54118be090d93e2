"""Stands around each step of a speculative worker: the draft's vocabulary and length, and the step's graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from ..hardware.machine import Machine
from ..layers.attention.drafts import are_chains
from ..layers.base import AFTER, Hook
from ..layers.drafting import has_our_lengths
from ..layers.speculation.controller import Controller
from ..layers.speculation.head import DraftHead
from ..layers.speculation.lookup import LookupWorker, reach_of
from ..settings import settings
from .prefill_graphs import has_plain_flags
from .step_graphs import StepGraphs


def _step(
    worker: Any, stock: Callable[..., Any], head: Any, graphs: StepGraphs | None, batch: Any, **options: Any
) -> Any:
    if isinstance(head, DraftHead):
        head.follow(batch)
    if isinstance(worker.adaptive_controller, Controller):
        worker.adaptive_controller.choose(batch)
    if graphs is None or not batch.forward_mode.is_decode():
        return stock(batch, **options)
    return graphs.run(batch, reach_of(batch) if isinstance(worker, LookupWorker) else 0, options.get("on_publish"))


def _can_be_recorded(scheduler: Any) -> bool:
    spec, runner = get_spec(), scheduler.tp_worker.model_runner
    is_ours = Machine.detect().is_rocm and {"attention", "step_graphs"} <= settings().hooks
    backends = runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    is_plain = has_plain_flags(scheduler.server_args) and backends == ("triton", "triton")
    # SGLang's own adaptive speculation changes its graphs inside the step.
    is_special = spec.speculative_use_rejection_sampling or (spec.speculative_adaptive and not has_our_lengths(spec))
    return is_ours and is_plain and are_chains() and not is_special


def _take_the_worker(result: None, scheduler: Any) -> None:
    """Follows `Scheduler.init_all_attention_backends`, which comes just before the graphs are captured."""
    worker: Any = scheduler.draft_worker
    if not isinstance(worker, EAGLEWorkerV2 | LookupWorker) or scheduler.spec_algorithm.is_frozen_kv_mtp():
        return
    if has_our_lengths(get_spec()):
        worker.adaptive_controller = Controller(worker)
    head = worker.draft_worker and getattr(worker.draft_worker.draft_runner.model, "lm_head", None)
    stock = worker.forward_batch_generation
    graphs = StepGraphs(worker, stock) if _can_be_recorded(scheduler) else None
    scheduler.draft_worker.forward_batch_generation = partial(_step, worker, stock, head, graphs)


HOOK = Hook("sglang.srt.managers.scheduler.Scheduler.init_all_attention_backends", AFTER, _take_the_worker)

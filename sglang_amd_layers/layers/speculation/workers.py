"""Gives SGLang's speculative workers a graph for the draft's catching up, and puts in ours for n-grams."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from sglang.srt.model_executor.forward_mode import CaptureHiddenMode

from ...hardware.machine import Machine
from ..attention.backend import TritonAttnBackend
from ..base import AFTER, AROUND, Hook
from ..drafting import looks_up
from .lookup import LookupWorker

_SPECULATIVE = "sglang.srt.speculative"


def _worker_class(stock: Callable[..., type], *args: Any) -> type:
    return LookupWorker if looks_up() else stock(*args)


def _needs_lengths_on_the_host(stock: Callable[[Any], bool], backends: Any) -> bool:
    return any(backend.needs_cpu_seq_lens for backend in backends) if looks_up() else stock(backends)


def _captured_draft(draft: Any, *args: Any, **kwargs: Any) -> Any:
    """EAGLE's verify step asks for the hidden states, and so its graph must have kept them."""
    if looks_up():
        draft.capture_hidden_mode = CaptureHiddenMode.FULL
    return draft


def _capture_draft_extend_too(stock: Callable[[Any], None], worker: Any) -> None:
    """On ROCm SGLang does so only for AITER's backend and the sparse ones. On Intel GPUs it does for any."""
    from sglang.srt.speculative import eagle_worker_v2

    with patch.object(eagle_worker_v2, "_is_xpu", isinstance(worker.draft_extend_attn_backend, TritonAttnBackend)):
        stock(worker)


def hooks(machine: Machine) -> Iterator[Hook]:
    yield Hook(f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.create_worker", AROUND, _worker_class)
    yield Hook("sglang.srt.managers.overlap_utils.decide_needs_cpu_seq_lens", AROUND, _needs_lengths_on_the_host)
    graphs = "sglang.srt.model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
    yield Hook(f"{graphs}.get_spec_info", AFTER, _captured_draft)
    if machine.is_rocm:
        capture = f"{_SPECULATIVE}.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs"
        yield Hook(capture, AROUND, _capture_draft_extend_too)

"""Finds the sliding windows for which SGLang's decode lists one key too few.

It sizes decode's window as it does prefill's prefix, so the query's own key pushes the oldest one out. To add a key
where that is mended would be as wrong, so its own code is asked, on the CPU, about one long request.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from ...errors import UserError, one_line


class ShortWindows(NamedTuple):
    """By their names in the backend's `window_lengths`. A step in a graph is planned by other code."""

    eager: frozenset[str]
    graph: frozenset[str]


class _Listed(Exception):
    """Ends the planning once every window is listed, before it launches anything."""


def _keys_listed(backend: Any, stock: type, plan_step: Callable[[Any, Tensor, Tensor], None]) -> dict[str, int]:
    windows, listed = backend.window_lengths, {}

    def pack_read_stream(plan: Any, *, seq_lens: Tensor, kind: str | None = None, **_: Any) -> bool:
        if kind in windows:
            listed[kind] = int(seq_lens[0])
        if len(listed) == len(windows):
            raise _Listed
        return True

    probe = copy.copy(backend)
    probe.__class__ = stock
    with torch.device("cpu"):
        vars(probe).update(
            device="cpu", dcp_size=1, dllm_attention=None, mla_dcp_window_verify=None, cuda_graph_kv_indices=None,
            runner_ids=SimpleNamespace(pack_read_stream=pack_read_stream, is_translating=True),
            kv_indptr=torch.zeros(2, dtype=torch.int32), cuda_graph_window_kv_indices=dict.fromkeys(windows),
            window_kv_indptr={name: torch.zeros(2, dtype=torch.int32) for name in windows},
        )  # fmt: skip
        with suppress(_Listed):
            plan_step(probe, torch.tensor([max(windows.values()) + 8]), torch.tensor([0]))
    return {name: listed[name] for name in windows}


def _plan_eagerly(probe: Any, lengths: Tensor, requests: Tensor) -> None:
    batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE, batch_size=1, seq_lens=lengths, seq_lens_sum=int(lengths.sum()),
        req_pool_indices=requests, spec_info=None, iteration_ids=None,
    )  # fmt: skip
    probe.init_forward_metadata(batch)


def _plan_for_a_graph(probe: Any, lengths: Tensor, requests: Tensor) -> None:
    probe._update_decode_kv_buffers(plan=None, bs=1, seq_lens=lengths, req_pool_indices=requests)


def short_windows(backend: Any, stock: type, model: Any) -> ShortWindows:
    """`stock` is SGLang's class of the backend."""
    if not backend.window_lengths:
        return ShortWindows(frozenset(), frozenset())
    layers = (layer for layer in model.modules() if isinstance(layer, RadixAttention))
    # A layer's window counts the keys before the query.
    earlier_keys = {layer.sliding_window_size for layer in layers}
    try:
        steps = [_keys_listed(backend, stock, plan_step) for plan_step in (_plan_eagerly, _plan_for_a_graph)]
    except Exception as error:
        raise UserError(
            f"Cannot tell how many keys SGLang's decode takes from a sliding window ({one_line(error)}). "
            "Install a supported release of SGLang."
        ) from error
    return ShortWindows(*(frozenset(name for name, keys in step.items() if keys in earlier_keys) for step in steps))

"""SGLang's Triton attention backend with our kernels. It keeps the name "triton", on which SGLang branches often."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.attention import triton_backend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from ..kernels.softmax import Scoring
from ..layout import FP8_DTYPES, layout_key
from ..ops.attention import DECODE, EXTEND, hand_over
from .planned import Planned, inputs, plan_call

# Options that our kernels compute, and those that only steer how stock's are scheduled.
_HANDLED = frozenset({
    "logit_cap", "sinks", "sliding_window_size", "window_kv_offsets", "page_size", "use_pdl", "enable_lean", "lean_Mp",
    "lean_Lp", "lean_Op", "lean_locks", "uneven_batch", "extend_seq_lens_cpu", "bf16_dot",
})  # fmt: skip


def _unsupported(q_dtype: torch.dtype, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        if (
            name not in _HANDLED
            and value is not None
            and value is not False
            and not (isinstance(value, int) and value < 0)
        ):
            return f"uses {name}"
    if keys.shape != values.shape or keys.dim() != 3:
        return "K and V differ in shape, or the pool has another layout"
    if keys.dtype != q_dtype and keys.dtype not in FP8_DTYPES:
        return f"the KV cache is {keys.dtype}"
    return None


def _unsupported_output(q: Tensor, out: Tensor) -> str | None:
    return None if out.dtype == q.dtype and out.is_contiguous() else "the output is strided or of another dtype"


class TritonAttnBackend(triton_backend.TritonAttnBackend):
    window_lengths: Mapping[str, int]
    decode_attention_fwd: Any
    extend_attention_fwd: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        modes = {
            "MLA": self.use_mla,
            "context parallelism": self.dcp_size > 1,
            "deterministic mode": self.enable_deterministic,
        }
        self.stock_reason = next((f"{mode} stays on SGLang's kernels" for mode, on in modes.items() if on), None)
        self._stock_decode, self._stock_extend = self.decode_attention_fwd, self.extend_attention_fwd
        self.decode_attention_fwd = torch.compiler.disable(self._decode)
        self.extend_attention_fwd = torch.compiler.disable(self._extend)

    def _decode(self, *args: Any, **options: Any) -> None:
        q, keys, values, out, indptr, indices, _, _, _, _, scale, k_scale, v_scale = args
        if why := self.stock_reason or _unsupported(q.dtype, keys, values, options) or _unsupported_output(q, out):
            DECODE.count_stock(why)
            return self._stock_decode(*args, **options)
        run = DECODE.select(layout_key(q), layout_key(keys), layout_key(values), None, None, None, True, None)
        if run is hand_over:
            return self._stock_decode(*args, **options)
        if len(q):
            # A sliding-window layer's indices hold its window only.
            scoring = Scoring(scale, 0, options["logit_cap"] or 0.0, options["sinks"], k_scale, v_scale)
            run(q, keys, values, indptr, indices, scoring, out)

    def _extend(self, *args: Any, **options: Any) -> None:
        q, k, v, out, keys, values, qo_indptr, kv_indptr, indices, mask, causal, _, _, k_scale, v_scale, scale = args
        others = {"a custom mask": mask, "bidirectional attention": not causal, "FP8 new tokens": k.dtype != q.dtype}
        why = self.stock_reason or _unsupported(q.dtype, keys, values, options | others) or _unsupported_output(q, out)
        if why or len(k) != len(q):
            EXTEND.count_stock(why or "k has other rows than q")
            return self._stock_extend(*args, **options)
        run = EXTEND.select(
            layout_key(q), layout_key(keys), layout_key(values), layout_key(k), layout_key(v), True, None
        )
        if run is hand_over:
            return self._stock_extend(*args, **options)
        if len(q):
            # SGLang's window counts the keys before the query, and is -1 when there is none.
            window = options["sliding_window_size"] + 1
            scoring = Scoring(scale, window, options["logit_cap"] or 0.0, options["sinks"], k_scale, v_scale)
            run(q, k, v, keys, values, qo_indptr, kv_indptr, indices, scoring, out)

    @contextmanager
    def _windows_holding_the_query(self) -> Iterator[None]:
        """Stock sizes decode's window as it does prefill's prefix, so the query's own key pushes the oldest one out."""
        before = self.window_lengths
        self.window_lengths = {name: length + 1 for name, length in before.items()}
        try:
            yield
        finally:
            self.window_lengths = before

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_decode_or_idle():
            return super().init_forward_metadata(forward_batch)
        with self._windows_holding_the_query():
            super().init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, *args: Any, **kwargs: Any) -> None:
        with self._windows_holding_the_query():
            super().init_cuda_graph_state(*args, **kwargs)

    def _update_decode_kv_buffers(self, *args: Any, **kwargs: Any) -> Any:
        with self._windows_holding_the_query():
            return super()._update_decode_kv_buffers(*args, **kwargs)


def layers_and_pools(runner: Any) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each attention layer that reads the KV pool, with its K and V buffers."""
    router = runner.token_to_kv_pool.layer_router
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention) and layer.attn_type.name == "DECODER":
            yield layer, *router.read(layer.layer_id).kv()


def plan(runner: Any) -> Iterator[Planned]:
    backend = runner.attn_backend
    backend = getattr(backend, "full_attn_backend", backend)
    if not isinstance(backend, TritonAttnBackend):
        return
    if backend.stock_reason:
        yield from (Planned(op, "stock", backend.stock_reason) for op in (DECODE, EXTEND))
        return
    if not runner.spec_algorithm.is_none():
        yield Planned(EXTEND, "stock", "verifying a draft uses a custom mask")
    distinct = {
        (layer.tp_q_head_num, keys.shape, values.shape): (keys, values)
        for layer, keys, values in layers_and_pools(runner)
    }
    for (q_heads, *_), (keys, values) in distinct.items():
        if why := _unsupported(runner.dtype, keys, values, {}):
            yield from (Planned(op, "stock", why) for op in (DECODE, EXTEND))
            continue
        q, new = next(inputs(runner, q_heads, keys.shape[2])), next(inputs(runner, *keys.shape[1:]))
        yield plan_call(DECODE, q, layout_key(keys), layout_key(values), None, None, None, True)
        yield plan_call(EXTEND, q, layout_key(keys), layout_key(values), new, new, True)

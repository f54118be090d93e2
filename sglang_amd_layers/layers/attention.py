"""SGLang's Triton attention backend with our kernels. It keeps the name "triton", on which SGLang branches often."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.attention import triton_backend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from torch import Tensor

from ..kernels.softmax import Scoring
from ..layout import FP8_DTYPES, dtype_name, layout_key
from ..ops.attention import DECODE, EXTEND, IN_BACKEND, hand_over, kernel_window
from ..routing import Op
from ..sites import DECODE_PHASE, PREFILL_PHASE, Site
from . import aiter_backend, vision
from .override import AFTER, LAYERS, REPLACE, Built, Hook, Override
from .qk_rope import head_facts

# Options that our kernels compute, and those that only steer how stock's are scheduled.
_HANDLED = frozenset({
    "logit_cap", "sinks", "sliding_window_size", "window_kv_offsets", "page_size", "use_pdl", "enable_lean", "lean_Mp",
    "lean_Lp", "lean_Op", "lean_locks", "uneven_batch", "extend_seq_lens_cpu", "bf16_dot", "has_mla",
})  # fmt: skip
# The place of `is_causal` among the arguments of stock's extend kernel.
_CAUSAL = 10


def _unsupported(q_dtype: torch.dtype, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        if (
            name not in _HANDLED
            and value is not None
            and value is not False
            and not (isinstance(value, int) and value < 0)
        ):
            return f"uses {name}"
    if keys.dim() != 3 or keys.shape[:2] != values.shape[:2]:
        return "the pool has another layout"
    if keys.dtype != q_dtype and keys.dtype not in FP8_DTYPES:
        return f"the KV cache is {keys.dtype}"
    return None


def _unsupported_output(q: Tensor, out: Tensor) -> str | None:
    return None if out.dtype == q.dtype and out.is_contiguous() else "the output is strided or of another dtype"


def _mode_reason(dcp_size: int, deterministic: bool) -> str | None:
    modes = {"context parallelism": dcp_size > 1, "deterministic mode": deterministic}
    return next((f"{mode} stays on SGLang's kernels" for mode, on in modes.items() if on), None)


class TritonAttnBackend(triton_backend.TritonAttnBackend):
    window_lengths: Mapping[str, int]
    decode_attention_fwd: Any
    extend_attention_fwd: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stock_reason = _mode_reason(self.dcp_size, self.enable_deterministic)
        self._stock_decode, self._stock_extend = self.decode_attention_fwd, self.extend_attention_fwd
        self.decode_attention_fwd = torch.compiler.disable(self._decode)
        self.extend_attention_fwd = torch.compiler.disable(self._extend)

    def _decode(self, *args: Any, **options: Any) -> None:
        q, keys, values, out, indptr, indices, _, _, _, _, scale, k_scale, v_scale = args
        if why := self.stock_reason or _unsupported(q.dtype, keys, values, options) or _unsupported_output(q, out):
            DECODE.count_stock(why)
            return self._stock_decode(*args, **options)
        run = DECODE.select_by_name(
            q=layout_key(q), k_cache=layout_key(keys), v_cache=layout_key(values), in_backend=True
        )
        if run is hand_over:
            return self._stock_decode(*args, **options)
        if len(q):
            # A sliding-window layer's indices hold its window only.
            scoring = Scoring(scale, 0, options["logit_cap"] or 0.0, options["sinks"], k_scale, v_scale)
            run(q, keys, values, indptr, indices, scoring, out)

    def _extend(self, *args: Any, **options: Any) -> None:
        q, k, v, out, keys, values, qo_indptr, kv_indptr, indices, mask, causal, _, _, k_scale, v_scale, scale = args
        if self.use_mla and k.shape[1:] != keys.shape[1:] and not len(indices):
            # Prompts with no prefix come with MLA's heads expanded, and read nothing of the latent cache.
            keys, values = k, v
        others = {
            "a custom mask": mask,
            "a window both ways": not causal and options["sliding_window_size"] >= 0,
            "FP8 new tokens": k.dtype != q.dtype,
            "keys of another shape than the cache's": k.shape[1:] != keys.shape[1:],
        }
        why = self.stock_reason or _unsupported(q.dtype, keys, values, options | others) or _unsupported_output(q, out)
        if why or len(k) != len(q):
            EXTEND.count_stock(why or "k has other rows than q")
            if mask is not None:
                # The mask hides later tokens itself. Told to as well, stock's kernel stops at the end of each block of
                # queries, and a token of a Gemma image then misses the rest of that image.
                args = (*args[:_CAUSAL], False, *args[_CAUSAL + 1 :])
            return self._stock_extend(*args, **options)
        run = EXTEND.select_by_name(
            q=layout_key(q), k_cache=layout_key(keys), v_cache=layout_key(values), k=layout_key(k), v=layout_key(v),
            in_backend=True,
        )  # fmt: skip
        if run is hand_over:
            return self._stock_extend(*args, **options)
        if len(q):
            # SGLang's window counts the keys before the query, and is -1 when there is none.
            window = kernel_window(options["sliding_window_size"] + 1)
            scoring = Scoring(scale, window, options["logit_cap"] or 0.0, options["sinks"], k_scale, v_scale, causal)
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


def _pool_of(layer: Any, built: Built) -> tuple[Tensor, Tensor]:
    if built.runner and layer.attn_type.name == "DECODER":
        return built.runner.token_to_kv_pool.layer_router.read(layer.layer_id).kv()
    sizes = layer.qk_head_dim, layer.v_head_dim
    keys, values = (torch.empty(1, layer.tp_k_head_num, size, dtype=built.kv_dtype, device="meta") for size in sizes)
    return keys, values


def _layer_reason(layer: Any, built: Built, phase: str) -> str | None:
    """Why this layer's calls never reach our kernels."""
    # Before the server has a backend, the sites are those of ours, which is also what AITER's falls back to.
    if built.runner and (backend := getattr(built.runner, f"{phase}_attention_backend_str")) != "triton":
        return f"SGLang's {backend} backend serves it"
    deterministic = get_exec().deterministic.enable_deterministic_inference
    if why := _mode_reason(get_parallel().attn_dcp_size, deterministic):
        return why
    options = {
        "cross-attention": layer.is_cross_attention,
        "a window both ways": layer.attn_type.name == "ENCODER_ONLY" and layer.sliding_window_size >= 0,
        "xai_temperature_len": layer.xai_temperature_len,
    }
    return _unsupported(built.config.dtype, *_pool_of(layer, built), options)


def is_encoder(built: Built) -> bool:
    kinds = {placed.module.attn_type.name for placed in built.modules(RadixAttention) if not placed.in_tower}
    return not built.config.is_generation and bool(kinds - {"DECODER"})


def sites(built: Built) -> Iterator[Site]:
    layers = list(built.modules(RadixAttention))
    for placed in layers:
        layer, sinks = placed.module, getattr(placed.parent, "sinks", None)
        name = "MLA attention" if built.is_mla else "attention"
        if not built.is_mla and layer.qk_head_dim != layers[0].module.qk_head_dim:
            name += f", heads of {layer.qk_head_dim}"
        facts = head_facts(layer, built) | {"kv_dtype": dtype_name(built.kv_dtype), "logit_cap": layer.logit_cap or 0.0}
        facts["sinks"] = dtype_name(sinks.dtype) if isinstance(sinks, Tensor) else None
        if layer.v_head_dim != layer.qk_head_dim:
            facts["value_head"] = layer.v_head_dim
        # Decode is never told of a window: it is handed the window's keys only.
        calls: dict[Op[Any], Any] = {DECODE: facts, EXTEND: facts | {"window": layer.sliding_window_size + 1}}
        if layer.attn_type.name == "ENCODER_ONLY":
            calls = {EXTEND: calls[EXTEND] | {"causal": False}}
        elif built.is_mla and placed.name == "attn_mha":
            calls = {EXTEND: calls[EXTEND] | {"kv_dtype": built.dtype}}
        elif built.is_mla and layer.v_head_dim < layer.qk_head_dim:
            calls = {op: own | {"latent": True} for op, own in calls.items()}
        for op, own in calls.items():
            phase = DECODE_PHASE if op is DECODE else PREFILL_PHASE
            yield Site(
                name, op.name, own, stock=_layer_reason(layer, built, phase), conditions=IN_BACKEND[op.name],
                phases=(phase,), optional=layer.attn_type.name == "DECODER_BIDIRECTIONAL",
            )  # fmt: skip
    yield from vision.sites(built)
    masked = {
        "verifying a draft": get_spec().speculative_algorithm,
        "an image prompt": hasattr(built.model, "prepare_attn_masks"),
        "bidirectional attention": any(placed.module.attn_type.name == "DECODER_BIDIRECTIONAL" for placed in layers),
    }
    for use in (use for use, possible in masked.items() if possible):
        yield Site("masked attention", EXTEND.name, stock=f"{use} needs a custom mask", phases=(PREFILL_PHASE,))


_BACKEND_SETUP = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
_HOOKS = [
    Hook(f"{LAYERS}.attention.triton_backend.TritonAttnBackend", REPLACE, TritonAttnBackend),
    Hook(f"{_BACKEND_SETUP}.resolve_attention_backend_strs", AFTER, aiter_backend.gate),
    vision.HOOK,
]
OVERRIDE = Override("attention", sites, lambda machine: _HOOKS, vision.heed_padding)

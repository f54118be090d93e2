"""SGLang's Triton attention backend with our kernels. It keeps the name "triton", on which SGLang branches often."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.attention import triton_backend
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_full_prefill_graph
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from ...kernels.attention.softmax import Scoring, Tree
from ...models.sites import DECODE_PHASE, PREFILL_PHASE, Site
from ...ops.attention.attention import DECODE, EXTEND, IN_BACKEND, kernel_window, tree_refusal
from ...routing.op import Op, hand_over
from ...utils.layout import FP8_DTYPES, dtype_name, layout_key
from ..base import AFTER, AROUND, LAYERS, REPLACE, BuiltModel, Hook, Override
from ..binder import Binder
from . import aiter_backend, drafts, vision
from .decode_windows import short_windows
from .qk_rope import head_facts

# The arguments of stock's two kernels that our kernels read, by SGLang's names.
_DECODE_READS = ("q", "k_buffer", "v_buffer", "o", "kv_indptr", "kv_indices", "sm_scale", "k_scale", "v_scale")
_EXTEND_READS = (
    "q_extend", "k_extend", "v_extend", "o_extend", "k_buffer", "v_buffer", "qo_indptr", "kv_indptr", "kv_indices",
    "custom_mask", "is_causal", "sm_scale", "k_scale", "v_scale", "sliding_window_size", "mask_indptr",
)  # fmt: skip
_SCORING = ("logit_cap", "sinks")
# With those that only steer how stock's kernels are scheduled. A call that sets any other goes to stock.
_HANDLED = frozenset({
    *_DECODE_READS, *_EXTEND_READS, *_SCORING, "attn_logits", "attn_lse", "num_kv_splits", "max_kv_splits",
    "max_len_extend", "window_kv_offsets", "page_size", "use_pdl", "enable_lean", "lean_Mp", "lean_Lp",
    "lean_Op", "lean_locks", "uneven_batch", "extend_seq_lens_cpu", "bf16_dot", "has_mla",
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
    max_kv_len: int
    _verify_mask: Any

    def __init__(self, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_runner, *args, **kwargs)
        self.stock_reason = _mode_reason(self.dcp_size, self.enable_deterministic)
        self._stock_decode, self._stock_extend = self.decode_attention_fwd, self.extend_attention_fwd
        self._decode_binder = Binder(self._stock_decode, *_DECODE_READS, *_SCORING)
        self._extend_binder = Binder(self._stock_extend, *_EXTEND_READS, *_SCORING)
        self.decode_attention_fwd = torch.compiler.disable(self._decode)
        self.extend_attention_fwd = torch.compiler.disable(self._extend)
        self._short_windows = short_windows(self, TritonAttnBackend.__bases__[0], model_runner.model)
        self._mode: Any = None
        # A chain's mask is the causal one, so it is neither built in full nor read.
        self._has_chains = not self.stock_reason and drafts.are_chains()
        if self._has_chains:
            self._verify_mask = drafts.unread_mask(self)
        if not self.stock_reason:
            # Of SGLang's seams for a verify step, this one comes first and leaves the keys where they lie.
            self.use_verify_shared_kv, self.use_verify_gfx115 = True, False
            self.verify_shared_kv_fwd = torch.compiler.disable(self._verify)

    def _decode(self, *args: Any, **kwargs: Any) -> None:
        given, read = self._decode_binder.bind(args, kwargs)
        q, keys, values, out, indptr, indices, scale, k_scale, v_scale, cap, sinks = read
        if why := self.stock_reason or _unsupported(q.dtype, keys, values, given) or _unsupported_output(q, out):
            DECODE.count_stock(why)
            return self._stock_decode(**given)
        run = DECODE.select_by_name(
            q=layout_key(q), k_cache=layout_key(keys), v_cache=layout_key(values), in_backend=True
        )
        if run is hand_over:
            return self._stock_decode(**given)
        if len(q):
            # A sliding-window layer's indices hold its window only.
            run(q, keys, values, indptr, indices, Scoring(scale, 0, cap or 0.0, sinks, k_scale, v_scale), out)

    def _extend(self, *args: Any, **kwargs: Any) -> None:
        given, read = self._extend_binder.bind(args, kwargs)
        q, k, v, out, keys, values, qo_indptr, kv_indptr, indices, mask, causal, *scoring = read
        scale, k_scale, v_scale, earlier_keys, mask_indptr, cap, sinks = scoring
        # SGLang's window counts the keys before the query, and is -1 when there is none.
        window, draft_tokens, tree = kernel_window(earlier_keys + 1), self._draft_tokens(), None
        if mask is not None and drafts.are_trees() and not tree_refusal(draft_tokens, window, causal):
            tree = Tree(mask.view(torch.uint8), mask_indptr)
        if is_in_full_prefill_graph():
            # No kernel writes the rows that pad a graph, and stock's must not size its grid by the captured lengths.
            out.zero_()
            given["extend_seq_lens_cpu"] = None
        if self.use_mla and k.shape[1:] != keys.shape[1:] and not len(indices):
            # Prompts with no prefix come with MLA's heads expanded, and read nothing of the latent cache.
            keys, values = k, v
        others = {
            "a custom mask": None if tree else mask,
            "a window both ways": not causal and earlier_keys >= 0,
            "FP8 new tokens": k.dtype != q.dtype,
            "keys of another shape than the cache's": k.shape[1:] != keys.shape[1:],
        }
        why = self.stock_reason or _unsupported(q.dtype, keys, values, given | others) or _unsupported_output(q, out)
        if why or len(k) != len(q):
            EXTEND.count_stock(why or "k has other rows than q")
            return self._hand_extend_over(given)
        run = EXTEND.select_by_name(
            q=layout_key(q), k_cache=layout_key(keys), v_cache=layout_key(values), k=layout_key(k), v=layout_key(v),
            draft_tokens=draft_tokens, in_backend=True,
        )  # fmt: skip
        if run is hand_over:
            return self._hand_extend_over(given)
        if len(q):
            scores = Scoring(scale or q.shape[-1] ** -0.5, window, cap or 0.0, sinks, k_scale, v_scale, causal, tree)
            run(q, k, v, keys, values, qo_indptr, kv_indptr, indices, scores, out)

    def _hand_extend_over(self, given: dict[str, Any]) -> None:
        if given["custom_mask"] is not None:
            # The mask hides later tokens itself. Told to as well, stock's kernel stops at the end of each block of
            # queries, and a token of a Gemma image then misses the rest of that image.
            given["is_causal"] = False
        self._stock_extend(**given)

    def _verify(self, *args: Any, max_bs: int, **kwargs: Any) -> bool:
        self._extend(*args, **kwargs)
        return True

    def _draft_tokens(self) -> int:
        """Each request's new tokens in a step that verifies drafts or has the draft catch up. Otherwise 0."""
        return self.forward_metadata.max_extend_len if self._mode and drafts.is_their_step(self._mode) else 0

    def _custom_mask_for_layer(self, layer: Any) -> tuple[Any, Any]:
        return (None, None) if self._has_chains and self._draft_tokens() else super()._custom_mask_for_layer(layer)

    def _update_target_verify_buffers(
        self, plan: Any, bs: int, seq_lens: Tensor, spec_info: Any, req_pool_indices: Tensor
    ) -> None:
        if not self._has_chains or self.verify_reads_window_kv_only:
            return super()._update_target_verify_buffers(plan, bs, seq_lens, spec_info, req_pool_indices)
        width = self._target_verify_num_tokens_per_req(spec_info)
        torch.arange(0, (bs + 1) * width, width, out=self.qo_indptr[: bs + 1])
        self._fill_kv_indptr_and_indices(plan, bs, seq_lens, req_pool_indices, self.cuda_graph_kv_indices)
        self._window_rails(plan, bs, seq_lens[:bs], req_pool_indices, with_offsets=True, graph=True)

    @contextmanager
    def _one_key_more(self, windows: Collection[str]) -> Iterator[None]:
        before = self.window_lengths
        self.window_lengths = {name: length + (name in windows) for name, length in before.items()}
        try:
            yield
        finally:
            self.window_lengths = before

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._mode = forward_batch.forward_mode
        super().init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._mode = forward_batch.forward_mode
        if not forward_batch.forward_mode.is_decode_or_idle():
            return super().init_forward_metadata(forward_batch)
        with self._one_key_more(self._short_windows.eager):
            super().init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int, *args: Any, **kwargs: Any) -> None:
        context, mask = self.max_kv_len, self._verify_mask
        if self._has_chains:
            # SGLang makes room for a context's slots for each drafted token, though a request's tokens share theirs.
            self.max_kv_len = -(-context * max_bs // max_num_tokens)
        with self._one_key_more(self._short_windows.graph):
            super().init_cuda_graph_state(max_bs, max_num_tokens, *args, **kwargs)
        if self._has_chains:
            self.max_kv_len, self._verify_mask = context, mask

    def _update_decode_kv_buffers(self, *args: Any, **kwargs: Any) -> Any:
        with self._one_key_more(self._short_windows.graph):
            return super()._update_decode_kv_buffers(*args, **kwargs)


def _pool_of(layer: Any, built: BuiltModel) -> tuple[Tensor, Tensor]:
    if built.runner and layer.attn_type.name == "DECODER":
        return built.runner.token_to_kv_pool.layer_router.read(layer.layer_id).kv()
    sizes = layer.qk_head_dim, layer.v_head_dim
    keys, values = (torch.empty(1, layer.tp_k_head_num, size, dtype=built.kv_dtype, device="meta") for size in sizes)
    return keys, values


def _layer_reason(layer: Any, built: BuiltModel, phase: str) -> str | None:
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


def _pools_the_whole_prompt(model: Any, config: Any) -> bool:
    """SGLang pools only the tokens of the pass in hand, so no prefix may be cached or made in an earlier chunk."""
    pooler = getattr(model, "pooler", None)
    return not config.is_generation and isinstance(pooler, Pooler) and pooler.pooling_type != PoolingType.LAST


def is_encoder(built: BuiltModel) -> bool:
    """Whether a prompt must be computed whole, in one pass."""
    return aiter_backend.looks_ahead(built.model, built.config) or _pools_the_whole_prompt(built.model, built.config)


def sites(built: BuiltModel) -> Iterator[Site]:
    layers = list(built.modules(RadixAttention))
    for named in layers:
        layer, sinks = named.module, getattr(named.parent, "sinks", None)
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
        elif built.is_mla and named.name == "attn_mha":
            calls = {EXTEND: calls[EXTEND] | {"kv_dtype": built.dtype}}
        elif built.is_mla and layer.v_head_dim < layer.qk_head_dim:
            calls = {op: own | {"latent": True} for op, own in calls.items()}
        for op, own in calls.items():
            phase = DECODE_PHASE if op is DECODE else PREFILL_PHASE
            yield Site(
                name, op.name, own, stock=_layer_reason(layer, built, phase), conditions=IN_BACKEND[op.name],
                phases=(phase,), optional=layer.attn_type.name == "DECODER_BIDIRECTIONAL",
            )  # fmt: skip
            if op is EXTEND and layer.attn_type.name == "DECODER" and named.name != "attn_mha":
                yield from drafts.sites(name, own, _layer_reason(layer, built, phase), built)
    yield from vision.sites(built)
    masked = {
        "verifying this draft": drafts.are_masked_otherwise(),
        "an image prompt": hasattr(built.model, "prepare_attn_masks"),
        "bidirectional attention": any(named.module.attn_type.name == "DECODER_BIDIRECTIONAL" for named in layers),
    }
    for use in (use for use, possible in masked.items() if possible):
        yield Site("masked attention", EXTEND.name, stock=f"{use} needs a custom mask", phases=(PREFILL_PHASE,))


def _allow_full_prefill_graphs(
    stock: Callable[..., None], backend: Any, rel_bias: Any, sinks: Any, layer: Any, gate_sink: Any
) -> None:
    """SGLang refuses them, since its kernel sizes its grid by live lengths. Ours goes by the tensors' shapes."""
    if gate_sink is not None or not isinstance(backend, TritonAttnBackend):
        stock(backend, rel_bias, sinks, layer, gate_sink)


_BACKEND_SETUP = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
_HOOKS = [
    Hook(f"{LAYERS}.attention.triton_backend.TritonAttnBackend", REPLACE, TritonAttnBackend),
    Hook(f"{_BACKEND_SETUP}.resolve_attention_backend_strs", AFTER, aiter_backend.gate),
    Hook(f"{LAYERS}.attention.triton_backend_hip.check_extend", AROUND, _allow_full_prefill_graphs),
    vision.HOOK,
]
OVERRIDE = Override("attention", sites, lambda machine: _HOOKS, vision.heed_padding)

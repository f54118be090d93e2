"""Paged attention: one token per request (decode), or new tokens over a cached prefix (extend)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.attention import reference
from ...kernels.attention.configs import DecodeConfig, ExtendConfig
from ...kernels.attention.decode import launch_decode
from ...kernels.attention.extend import MOST_TREE_TOKENS, launch_extend
from ...kernels.attention.heuristics import SHORT_TURN_TOKENS, decode_config, extend_config, split_extend_config
from ...kernels.attention.softmax import Scoring, Tree
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import FP8_DTYPES, Layout, layout_key
from ..compiling import custom_op
from ..gates import never, no_triton, no_triton_dot
from . import aiter_attention
from .examples import DECODE_EXAMPLES, EXTEND_EXAMPLES

MAX_HEAD, MAX_VALUE_HEAD = 576, 512
# No request has this many keys, so a window of this size is none. The kernels count positions in 32 bits.
_MAX_KEYS = 2**30
_MAX_SLOTS = 2**31
# The conditions of a site that our backend serves.
IN_BACKEND: dict[str, dict[str, Any]] = {
    "decode_attention": {"in_backend": True, "kv_indices": None},
    "extend_attention": {"in_backend": True},
}


@dataclass(frozen=True)
class AttentionCall(Call):
    q: Layout
    k_cache: Layout
    v_cache: Layout

    def validate(self) -> None:
        q, keys, values = self.q, self.k_cache, self.v_cache
        if (
            {len(one.shape) for one in (q, keys, values)} != {3}
            or values.shape[:2] != keys.shape[:2]
            or keys.width != q.width
        ):
            raise ValueError(
                f"q {tuple(q.shape)} must be [tokens, q_heads, d], and the caches [slots, kv_heads, d] and [slots, "
                f"kv_heads, d_v], not {tuple(keys.shape)} and {tuple(values.shape)}. Flatten a paged cache's pages "
                "into slots."
            )
        if not keys.shape[1] or q.shape[1] % keys.shape[1]:
            raise ValueError(f"{q.shape[1]} query heads are no multiple of {keys.shape[1]} KV heads.")
        if values.dtype != keys.dtype or keys.dtype not in (q.dtype, *FP8_DTYPES):
            raise ValueError(f"Both caches must be {q.dtype} like q, or one FP8 format: {keys.dtype}, {values.dtype}.")

    @property
    def tensors(self) -> list[Layout]:
        """Those that hold heads."""
        return [self.q, self.k_cache, self.v_cache]

    @property
    def suits_wide_loads(self) -> bool:
        return all(tensor.suits_wide_loads for tensor in self.tensors)

    @property
    def timing_key(self) -> str:
        heads = f"{self.q.shape[1]} and {self.k_cache.shape[1]} heads of {self.q.width}"
        heads += f" and {self.v_cache.width}" if self.v_cache.width != self.q.width else ""
        return f"{heads}, {self.k_cache.dtype.itemsize * 8}-bit KV"


@dataclass(frozen=True)
class DecodeCall(AttentionCall):
    window: int | None
    sinks: Layout | None
    kv_indices: Layout | None
    """Only AITER's route depends on it. The backend, whose family is fixed at start-up, leaves it out."""
    in_backend: bool = False


@dataclass(frozen=True)
class ExtendCall(AttentionCall):
    k: Layout
    v: Layout
    draft_tokens: int = 0
    in_backend: bool = False

    def validate(self) -> None:
        super().validate()
        for name, new, cache in (("k", self.k, self.k_cache), ("v", self.v, self.v_cache)):
            shape = (self.q.shape[0], *cache.shape[1:])
            if tuple(new.shape) != shape or new.dtype != self.q.dtype:
                raise ValueError(f"{name} must be {self.q.dtype} of shape {shape}: one row per token of q.")

    @property
    def tensors(self) -> list[Layout]:
        return [*super().tensors, self.k, self.v]

    @property
    def timing_key(self) -> str:
        if self.draft_tokens:
            return f"{super().timing_key}, drafts of {self.draft_tokens}"
        return super().timing_key + ", short turn" * (self.q.shape[0] <= SHORT_TURN_TOKENS)


def _triton_refusal(call: AttentionCall, machine: Machine) -> str | None:
    if call.q.width > MAX_HEAD:
        return f"head size {call.q.width} is over our kernels' {MAX_HEAD}"
    if call.v_cache.width > MAX_VALUE_HEAD:
        return f"values of {call.v_cache.width} are over our kernels' {MAX_VALUE_HEAD}"
    if call.k_cache.shape[0] > _MAX_SLOTS:
        return "our kernels number the cache's slots in 32 bits"
    if not all(tensor.has_unit_stride for tensor in call.tensors):
        return "our kernels need each head's values packed"
    return no_triton_dot(machine, call.q)


def _aiter_refusal(call: DecodeCall, machine: Machine) -> str | None:
    q = call.q
    if why := aiter_attention.contract_refusal(
        q, call.k_cache, call.v_cache, call.window or 0, bool(call.sinks), machine
    ):
        return why
    if call.kv_indices is None:
        return "our attention backend was chosen at start-up"
    if not (q.shape[0] and call.kv_indices.width and q.is_dense):
        return "AITER needs a dense q and a batch that is not empty"
    return aiter_attention.workspace_refusal(q.shape[0], q, call.kv_indices.width)


def _stock_refusal(call: DecodeCall | ExtendCall, machine: Machine) -> str | None:
    return no_triton(machine, call.q) if call.in_backend else "SGLang's kernel runs only inside its backend"


def _decode_config(call: DecodeCall, machine: Machine) -> DecodeConfig:
    (batch, q_heads, head), cache = call.q.shape, call.v_cache
    sizes = {"value_head": cache.width, "group": q_heads // cache.shape[1]}
    return decode_config(machine.hardware, batch, head, cache.dtype.itemsize, call.suits_wide_loads, **sizes)


def _extend_config(call: ExtendCall, machine: Machine) -> ExtendConfig:
    (tokens, q_heads, head), cache = call.q.shape, call.v_cache
    sizes = head, cache.dtype.itemsize, call.suits_wide_loads, cache.width
    if call.draft_tokens or tokens <= SHORT_TURN_TOKENS:
        return split_extend_config(machine.hardware, call.draft_tokens * q_heads // cache.shape[1], *sizes)
    return extend_config(machine.hardware, *sizes)


DECODE = Op(
    "decode_attention",
    DecodeCall,
    [
        Route(
            "aiter",
            _aiter_refusal,
            aiter_attention.decode,
            needs_check=lambda call, _: aiter_attention.needs_check(call.k_cache),
        ),
        Route("triton", _triton_refusal, launch_decode, _decode_config),
        Route("stock", _stock_refusal, hand_over),
        Route("torch", never, reference.decode),
    ],
    order=lambda call, machine: ("aiter",) * machine.target.suits_aiter + ("triton", "stock", "torch"),
    examples=DECODE_EXAMPLES,
)
EXTEND = Op(
    "extend_attention",
    ExtendCall,
    [
        Route("triton", _triton_refusal, launch_extend, _extend_config),
        Route("stock", _stock_refusal, hand_over),
        Route("torch", never, reference.extend),
    ],
    examples=EXTEND_EXAMPLES,
)


def _index(name: str, tensor: Tensor, like: Tensor, length: int | None = None) -> Tensor:
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64) or tensor.device != like.device:
        raise ValueError(f"{name} must be a 1-D int32 or int64 tensor on {like.device}.")
    if length is not None and len(tensor) != length:
        raise ValueError(f"{name} has {len(tensor)} entries, but needs {length}: one per request, plus one.")
    if len(tensor) >= _MAX_KEYS:
        raise ValueError(f"{name} has 2^30 entries or more. Split the batch.")
    return tensor.contiguous()


def kernel_window(window: int | None) -> int:
    """0 stands for none."""
    return window if window and window < _MAX_KEYS else 0


def _scoring(
    q: Tensor,
    scale: float | None,
    window: int | None,
    logit_cap: float,
    sinks: Tensor | None,
    k_scale: float,
    v_scale: float,
    causal: bool = True,
) -> Scoring:
    if window is not None and not causal:
        raise ValueError("A window counts back from the query, so it needs causal=True.")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but counts the query's own position. Pass at least 1, or None.")
    if not 0 <= logit_cap < math.inf:
        raise ValueError(f"logit_cap is {logit_cap}. Pass a positive cap, or 0 for none.")
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise ValueError(f"sinks must hold one logit per query head, {q.shape[1]} in all, on {q.device}.")
    if q.shape[-1] and scale is None:
        scale = q.shape[-1] ** -0.5
    sinks = None if sinks is None else sinks.contiguous()
    return Scoring(scale or 0, kernel_window(window), logit_cap, sinks, k_scale, v_scale, bool(causal))


def tree_refusal(draft_tokens: int, window: int, causal: bool) -> str | None:
    most = min(MOST_TREE_TOKENS, window or MOST_TREE_TOKENS)
    if causal and 1 <= draft_tokens <= most:
        return None
    return f"a tree must be causal, with draft_tokens from 1 to {MOST_TREE_TOKENS} and within the window"


def _tree(q: Tensor, mask: Tensor | None, indptr: Tensor | None, length: int, tokens: int, scoring: Scoring) -> Tree:
    if mask is None or indptr is None or mask.dim() != 1 or mask.itemsize != 1 or mask.device != q.device:
        raise ValueError(f"A tree needs tree_indptr, and tree_mask as 1-D booleans or bytes on {q.device}.")
    if why := tree_refusal(tokens, scoring.window, scoring.causal):
        raise ValueError(f"This tree cannot be verified: {why}.")
    return Tree(mask.contiguous().view(torch.uint8), _index("tree_indptr", indptr, q, length))


def _result(q: Tensor, values: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], values.shape[-1]))


@DECODE.entry_point
@custom_op("decode_attention", fake=lambda q, k_cache, v_cache, *_: _result(q, v_cache))
def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, kv_indptr: Tensor, kv_indices: Tensor, *,
    scale: float | None = None, route: str | None = None, window: int | None = None, logit_cap: float = 0.0,
    sinks: Tensor | None = None, k_scale: float = 1.0, v_scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """Request i attends to the slots kv_indices[kv_indptr[i]:kv_indptr[i + 1]], oldest first; with none, gets zeros.

    `window` keeps that many newest keys. Cached keys and values are multiplied by `k_scale` and `v_scale`.
    Values may have another size than keys. For MLA, pass `k_cache[..., :512]` as `v_cache`.
    """
    kv_indices = _index("kv_indices", kv_indices, q)
    run = DECODE.select_by_name(
        route, q=layout_key(q), k_cache=layout_key(k_cache), v_cache=layout_key(v_cache), window=window,
        sinks=layout_key(sinks), kv_indices=layout_key(kv_indices),
    )  # fmt: skip
    kv_indptr = _index("kv_indptr", kv_indptr, q, len(q) + 1)
    scoring = _scoring(q, scale, window, logit_cap, sinks, k_scale, v_scale)
    out = _result(q, v_cache)
    if q.numel() and out.numel():
        run(q, k_cache, v_cache, kv_indptr, kv_indices, scoring, out)
    return out


@EXTEND.entry_point
@custom_op("extend_attention", fake=lambda q, k, v, *_: _result(q, v))
def extend_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor,
    kv_indices: Tensor, *, scale: float | None = None, route: str | None = None, window: int | None = None,
    logit_cap: float = 0.0, sinks: Tensor | None = None, k_scale: float = 1.0, v_scale: float = 1.0,
    causal: bool = True, draft_tokens: int = 0, tree_mask: Tensor | None = None, tree_indptr: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attention of request i's tokens, qo_indptr[i]:qo_indptr[i + 1], over its prefix and themselves.

    `kv_indices` lists the cached prefix only, and the cache is not written. Options are those of `decode_attention`.
    With `causal=False` a token also sees the ones after it.

    `draft_tokens` says that each request has that many new tokens, and picks tiles to suit. If they form a tree,
    tree_mask[tree_indptr[i]:tree_indptr[i + 1]] holds a row for each, whose last columns mark it and its ancestors.
    """
    run = EXTEND.select_by_name(
        route, q=layout_key(q), k_cache=layout_key(k_cache), v_cache=layout_key(v_cache), k=layout_key(k),
        v=layout_key(v), draft_tokens=draft_tokens,
    )  # fmt: skip
    qo_indptr, kv_indices = _index("qo_indptr", qo_indptr, q), _index("kv_indices", kv_indices, q)
    kv_indptr = _index("kv_indptr", kv_indptr, q, len(qo_indptr))
    scoring = _scoring(q, scale, window, logit_cap, sinks, k_scale, v_scale, causal)
    if tree_mask is not None or tree_indptr is not None:
        scoring = replace(scoring, tree=_tree(q, tree_mask, tree_indptr, len(qo_indptr), draft_tokens, scoring))
    out = _result(q, v)
    if q.numel() and out.numel():
        if len(qo_indptr) < 2:
            raise ValueError("qo_indptr lists no request, but q holds tokens.")
        run(q, k, v, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, scoring, out)
    return out

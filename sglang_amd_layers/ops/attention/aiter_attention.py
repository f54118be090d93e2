"""The contract of AITER's paged attention kernels, and the adapter for its decode kernel."""

from collections.abc import Callable
from functools import partial

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.attention.softmax import Scoring
from ...routing.op import findings
from ...utils.layout import Layout
from ..gates import no_aiter, not_one_half_dtype

# The decode kernel silently leaves the output unwritten at other sizes.
HEAD_SIZES = (64, 128, 256)
MAX_GROUP = 16
PARTITION = 256
ATTENTION_OPS = ("decode_attention", "extend_attention")
IS_CAUSAL = "AITER's backend hides later tokens, which this model attends to"


def max_pool_tokens(k_cache: Layout, machine: Machine) -> int:
    """Prefill's offsets wrapped at 2 GiB before 0.1.14; zeros and aborts past 4 GiB are still open reports."""
    try:
        limit = 2**32 if Version(machine.libraries["aiter"]) >= Version("0.1.14") else 2**31
    except InvalidVersion:
        limit = 2**31
    return (limit - 1) // (k_cache.shape[1] * k_cache.row_bytes)


def contract_refusal(
    q: Layout, k_cache: Layout, v_cache: Layout, window: int, sinks: bool, machine: Machine
) -> str | None:
    """Why AITER's decode and prefill kernels may not serve a layer with this query and KV pool."""
    if why := no_aiter(machine):
        return why
    if q.width not in HEAD_SIZES or v_cache.width != q.width:
        return f"head size {q.width} is not one of AITER's {', '.join(map(str, HEAD_SIZES))}"
    if q.shape[1] > MAX_GROUP * k_cache.shape[1]:
        return f"more than {MAX_GROUP} query heads share a KV head"
    if window or sinks:
        return "AITER's paged decode ignores sliding windows and sinks"
    native_fp8 = str(k_cache.dtype) == f"torch.float8_{machine.target.fp8_format}"
    if why := not_one_half_dtype(q, None if native_fp8 else k_cache):
        return why
    if not (k_cache.is_dense and v_cache.is_dense):
        return "AITER needs a dense KV pool"
    if k_cache.shape[0] > (slots := max_pool_tokens(k_cache, machine)):
        return f"a layer's K pool of {k_cache.span_bytes:,} bytes is past AITER's limit, which is {slots:,} tokens"
    return None


def backend_failure() -> str | None:
    disabled = (findings().disabled.get(op, {}).get("aiter") for op in ATTENTION_OPS)
    return next((f"disabled by a check on this machine: {why}" for why in disabled if why), None)


def needs_check(k_cache: Layout) -> str | None:
    """In a torch model of it, that is an error of 5 to 9%."""
    return (
        "with an FP8 KV cache AITER's decode rounds queries and weights to FP8" if k_cache.dtype.itemsize == 1 else None
    )


def backend_needs_check(k_cache: Layout) -> str | None:
    """Why AITER's backend is not the default for this pool, though a user may ask for it."""
    return None if all("aiter" in findings().passed.get(op, ()) for op in ATTENTION_OPS) else needs_check(k_cache)


def lost_to_ours() -> bool:
    """Whether `tune` timed our backend ahead of AITER's for both decode and prefill."""
    return all("triton" in findings().fastest.get(op, {}).values() for op in ATTENTION_OPS)


def workspace_refusal(batch: int, q: Layout, max_length: int) -> str | None:
    if batch * q.shape[1] * q.width * -(-max_length // PARTITION) >= 2**31:
        return f"AITER's 32-bit workspace offsets overflow for {batch} requests of up to {max_length:,} tokens"
    return None


def prepare_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indptr: Tensor, indices: Tensor, scoring: Scoring, out: Tensor,
    max_length: int, may_be_empty: bool = True,
) -> Callable[[], Tensor]:  # fmt: skip
    import aiter

    batch, q_heads, head = q.shape
    partitions = max(1, -(-max_length // PARTITION))
    workspace = q.new_empty(batch * q_heads * partitions * (head * q.itemsize + 8), dtype=torch.uint8)
    # The kernel applies the scales to an FP8 pool only, so K's joins the softmax scale, and V's may follow the call.
    is_fp8 = k_cache.itemsize == 1
    k_scale, v_scale = (q.new_full((1,), scale, dtype=torch.float32) for scale in (1, scoring.v_scale if is_fp8 else 1))
    keys, values = (cache.view(-1).view(-1, 1, *cache.shape[1:]) for cache in (k_cache, v_cache))
    # The kernel reads indices as 32-bit whatever their dtype.
    indptr, indices = indptr.int(), indices.int()
    launch = partial(
        aiter.paged_attention_ragged, out, workspace, q.view(-1).view(q.shape), keys, values,
        scoring.scale * scoring.k_scale, indptr, indices, torch.ones_like(indptr[1:]), 1, partitions, None,
        "fp8_e4m3" if is_fp8 else "auto", "NHD", scoring.logit_cap, k_scale, v_scale,
    )  # fmt: skip
    is_empty = (indptr.diff() == 0)[:, None, None]

    def run() -> Tensor:
        launch()
        if may_be_empty:
            # For a request with no keys it writes zero times whatever its workspace held, which may be NaN.
            out.masked_fill_(is_empty, 0)
        if not is_fp8 and scoring.v_scale != 1:
            out.mul_(scoring.v_scale)
        return out

    return run


def decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indptr: Tensor, indices: Tensor, scoring: Scoring, out: Tensor
) -> None:
    # The number of indices is the only bound on a request's length that costs no host sync.
    prepare_decode(q, k_cache, v_cache, indptr, indices, scoring, out, len(indices))()

"""Other ways to do a benchmark's work. Each takes a call's arguments, plans, and returns what is timed."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from sglang_amd_layers import rms_norm
from sglang_amd_layers.checks.candidates import Run, whole_sequences
from sglang_amd_layers.routing.examples import Arguments

Peer = Callable[[Arguments], Run]


@cache
def _workspace() -> torch.Tensor:
    return torch.zeros(2**29, dtype=torch.uint8, device="cuda")


def flashinfer_decode(arguments: Arguments, tensor_cores: bool = True) -> Run:
    import flashinfer

    q, keys, values = arguments["q"], arguments["k_cache"], arguments["v_cache"]
    indptr = arguments["kv_indptr"]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "NHD", use_tensor_cores=tensor_cores, backend="fa2"
    )
    wrapper.plan(
        indptr,
        arguments["kv_indices"].int(),
        torch.ones_like(indptr[1:]),
        q.shape[1],
        keys.shape[1],
        q.shape[2],
        1,
        q_data_type=q.dtype,
        kv_data_type=keys.dtype,
    )
    return partial(wrapper.run, q, (keys[:, None], values[:, None]))


def flashinfer_extend(arguments: Arguments) -> Run:
    import flashinfer

    q = arguments["q"]
    keys, values, indptr, indices = whole_sequences(arguments)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend="fa2")
    wrapper.plan(
        arguments["qo_indptr"].int(),
        indptr,
        indices,
        torch.ones_like(indptr[1:]),
        q.shape[1],
        keys.shape[1],
        q.shape[2],
        1,
        causal=True,
        q_data_type=q.dtype,
    )
    return partial(wrapper.run, q, (keys[:, None], values[:, None]))


def stock_split_verify(arguments: Arguments) -> Run:
    """SGLang's kernel for chains, which it turns on for NVIDIA and gfx950."""
    from sglang.kernels.ops.attention.verify_splitkv import verify_splitkv_fwd

    if "tree_mask" in arguments or not (tokens := arguments.get("draft_tokens")):
        raise ValueError("it verifies only chains")
    q, k, v = (arguments[name] for name in "qkv")
    pool = (arguments[name] for name in ("k_cache", "v_cache", "qo_indptr", "kv_indptr", "kv_indices"))
    out = q.new_empty(*q.shape[:2], v.shape[2])
    launch = partial(verify_splitkv_fwd, q, k, v, out, *pool, None, True, None, tokens, 1.0, 1.0, max_bs=32)

    def run() -> torch.Tensor:
        if not launch():
            raise ValueError("it does not take this call")
        return out

    return run


def torch_dense_attention(arguments: Arguments) -> Run:
    """Needs requests of one length and no prefix."""
    if len(arguments["kv_indices"]):
        raise ValueError("torch's fused attention reads no paged prefix")
    batch = len(arguments["qo_indptr"]) - 1
    q, k, v = (arguments[name].unflatten(0, (batch, -1)).transpose(1, 2) for name in "qkv")
    return lambda: (
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)
    )


def copy_then_norm(arguments: Arguments) -> Run:
    return partial(rms_norm, **arguments, route="triton_copy")


def flashinfer_in_place(arguments: Arguments) -> Run:
    """As SGLang calls it on NVIDIA, overwriting both inputs."""
    import flashinfer

    x, residual = arguments["x"].clone(), arguments["residual"].clone()

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        flashinfer.fused_add_rmsnorm(x, residual, arguments["weight"], arguments.get("eps", 1e-6))
        return x, residual

    return run


def sixteen_bit_gemm(arguments: Arguments) -> Run:
    return partial(F.linear, arguments["x"], arguments["weight"].dequantize(arguments["x"].dtype))

"""A strict double of AITER: right inside the real kernels' contracts, and loud outside them.

It is as inexact as their source: bfloat16 is truncated before gfx950, and decode on an FP8 pool works in FP8.
AITER_DOUBLE_FAULT=<kernel>:<abort|hang|build|wrong|halved> plants a fault, in several kernels if they are joined by +.
A further :<width> keeps it to results that wide. Nothing here syncs under graph capture.
"""

import collections
import os
import subprocess
import sys
import time
import types

import torch
import torch.nn.functional as F

from . import _unused

__version__ = "0.1.20"
__getattr__ = _unused.attribute_of(__name__)
calls = collections.Counter()
HALF = (torch.float16, torch.bfloat16)
ARCH = os.environ.get("REHEARSE_ARCH") or os.environ.get("REHEARSE_ROUTES_ONLY") or os.environ.get("AITER_DOUBLE_ARCH")
FP8 = torch.float8_e4m3fn if ARCH == "gfx950" else torch.float8_e4m3fnuz


class ContractBroken(BaseException):
    """Not an Exception: the real library aborts or corrupts memory, which no `except` can mend."""


def require(condition, what):
    if not condition:
        raise ContractBroken(f"AITER contract broken: {what}")


def require_dense(*tensors):
    for tensor in tensors:
        packed = torch.empty(tensor.shape, device="meta").stride()
        require(tensor.stride() == packed, f"strides {tensor.stride()} for shape {tuple(tensor.shape)}")
        require(tensor.data_ptr() % 16 == 0, "an unaligned pointer")
        require(tensor.numel() > 0, "an empty launch grid")


def finish(kernel, result):
    calls[kernel] += 1
    planted, fault, width, *_ = [*os.environ.get("AITER_DOUBLE_FAULT", "").split(":"), "", ""]
    if kernel in planted.split("+") and width in ("", str(result.shape[-1])):
        if fault == "abort":
            os.abort()
        if fault == "hang":
            time.sleep(3600)
        if fault == "build":
            subprocess.run(["hipcc", "3600"], executable="sleep", check=True)
        return result * (0.5 if fault == "halved" else 1.01)
    return result


def _narrowed(values, dtype):
    """The norm and prefill modules are built with the conversion that drops bits, which gfx950 does not need."""
    if dtype == torch.bfloat16 and ARCH != "gfx950":
        values = (values.view(torch.int32) & -0x10000).view(torch.float32)
    return values.to(dtype)


def _in_fp8(values):
    return values.clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max).to(FP8)


def _norm(values, weight, epsilon):
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + epsilon) * weight.float()


def _require_norm_contract(weight, *rows):
    require_dense(weight, *rows)
    require(all(row.dim() == 2 and row.shape == rows[0].shape for row in rows), "RMSNorm takes 2-D rows")
    require(weight.dtype in HALF and all(row.dtype == weight.dtype for row in rows), "one 16-bit dtype")
    require(weight.shape == rows[0].shape[1:] and len(weight) % 8 == 0, "a width that is a multiple of 8")


def rmsnorm2d_fwd(input, weight, epsilon):
    _require_norm_contract(weight, input)
    return _narrowed(finish("rmsnorm", _norm(input.float(), weight, epsilon)), input.dtype)


def rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon):
    _require_norm_contract(weight, out, input, residual_in, residual_out)
    total = input.float() + residual_in.float()
    residual_out.copy_(_narrowed(total, out.dtype))
    out.copy_(_narrowed(finish("rmsnorm", _norm(total, weight, epsilon)), out.dtype))


def _mm(inp, weights, bias=None, otype=None):
    require_dense(inp, weights, *([] if bias is None else [bias]))
    require(inp.dim() == 2 and inp.dtype == weights.dtype == otype and otype in HALF, "2-D, one 16-bit dtype")
    (m, k), n = inp.shape, len(weights)
    require(max(m * k, n * k, m * n) * 2 < 2**31, f"an operand of 2^31 bytes or more at M={m}, N={n}, K={k}")
    return finish("gemm", F.linear(inp, weights, bias))


def _shuffled_view(weight):
    octets = weight.view(torch.uint8).flatten(0, -2)
    return octets.view(len(octets) // 16, 16, -1, 16)


def shuffle_weight(x, layout=(16, 16)):
    """Some tiling of the bytes that keeps the shape, as the real one does. Only this double reads it back."""
    require(layout == (16, 16) and x.shape[-2] % 16 == 0 and x.shape[-1] % 32 == 0, "a weight of whole tiles")
    shuffled = _shuffled_view(x).transpose(1, 3).reshape(*x.shape[:-1], -1).view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


def per_token_quant_hip(x, scale=None, quant_dtype=None):
    require_dense(x)
    require(quant_dtype == FP8 and scale is None, "dynamic FP8")
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
    return _in_fp8(x / scale), scale


def dynamic_per_tensor_quant(out, input, scale):
    scale.copy_(input.float().abs().max().clamp(min=1e-10) / torch.finfo(FP8).max)
    out[: len(input)] = _in_fp8(finish("fp8", input / scale))


def gemm_a8w8_bpreshuffle(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    require_dense(XQ, WQ)
    require(XQ.dtype == WQ.dtype == FP8 and dtype in HALF and bias is None, "this GPU's FP8, into 16 bits")
    return finish("fp8", (XQ.float() * x_scale) @ (shuffle_weight(WQ).float() * w_scale).T).to(dtype)


def per_group_quant_hip(x, quant_dtype=None, transpose_scale=False):
    require_dense(x)
    require(quant_dtype == FP8 and x.shape[1] % 128 == 0, "FP8 in groups of 128")
    groups = x.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(FP8).max
    stored = scale.T.contiguous().view(scale.shape) if transpose_scale else scale
    return _in_fp8(groups / scale[..., None]).flatten(1), stored


def fused_rms_fp8_group_quant(
    inp1, inp1_weight, inp1_epsilon, inp2, inp2_weight, inp2_epsilon, group_size, dtype_quant, res1,
    output_unquantized_inp1, transpose_scale,
):  # fmt: skip
    require(inp2 is None and group_size == 128 and not output_unquantized_inp1, "one input, in groups of 128")
    total = inp1.float() + (0 if res1 is None else res1.float())
    normed = finish("fp8_norm", _norm(total, inp1_weight, inp1_epsilon))
    residual = None if res1 is None else total.to(inp1.dtype)
    return per_group_quant_hip(normed, dtype_quant, transpose_scale), None, None, residual


def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    require_dense(XQ, WQ)
    require(XQ.dtype == WQ.dtype == FP8 and dtype in HALF, "this GPU's FP8, into 16 bits")
    x = XQ.float() * x_scale.repeat_interleave(128, 1)
    weight = WQ.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(WQ)]
    return finish("fp8", x @ weight.T).to(dtype)


def gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    require(x_scale.T.is_contiguous(), "scales in column-major order")
    return gemm_a8w8_blockscale(XQ, shuffle_weight(WQ), x_scale, w_scale, dtype)


def _require_attention_contract(q, k, v, *indices):
    require(q.dtype in HALF and k.dtype == v.dtype and k.dtype in (q.dtype, FP8), "attention dtypes")
    require(q.shape[-1] in (64, 128, 256), f"head size {q.shape[-1]}")
    require(len(q) > 0 and q.stride()[1:] == (q.shape[-1], 1), "packed query heads")
    require(k.stride() == v.stride() and k.is_contiguous(), "V is read with K's strides")
    require(k.numel() * k.itemsize < 2**32, "a KV pool of 4 GiB or more")
    require(all(index.dtype == torch.int32 for index in indices), "int32 indices")


def _capturing(tensor):
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _on_host(tensor):
    """Under graph capture, the values that the warm-up call saw."""
    if not _capturing(tensor):
        tensor.seen = tensor.tolist()
    return tensor.seen


def _rows(cache, slots):
    return cache.view(torch.uint8)[slots].view(cache.dtype).float()


def _weights(scores, visible, cap, narrow):
    """They are narrowed for the matrix unit after their sum has been taken."""
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~visible, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return narrow(weights).float() / weights.sum(-1, keepdim=True)


def paged_attention_ragged(
    out, workspace_buffer, query, key_cache, value_cache, scale, kv_indptr, kv_page_indices, kv_last_page_lens,
    block_size, max_num_partitions, alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap, k_scale, v_scale,
    fp8_out_scale=None, partition_size=256,
):  # fmt: skip
    _require_attention_contract(query, key_cache, value_cache, kv_indptr, kv_page_indices, kv_last_page_lens)
    batch, heads, head = query.shape
    require(out.is_contiguous() and kv_cache_layout == "NHD" and block_size == key_cache.shape[1] == 1, "layout")
    require((kv_cache_dtype == "auto") == (key_cache.itemsize == 2), "kv_cache_dtype")
    require(k_scale.dtype == v_scale.dtype == torch.float32 and k_scale.device == query.device, "device scales")
    pieces = batch * heads * max_num_partitions
    require(pieces * head < 2**31, "workspace offsets")
    require(workspace_buffer.nbytes >= pieces * (head * query.itemsize + 8), "workspace size")
    is_fp8 = key_cache.itemsize == 1
    narrow = _in_fp8 if is_fp8 else lambda values: values.to(query.dtype)

    def attend(rows):
        begin, end = kv_indptr[:batch, None][rows], kv_indptr[1 : batch + 1, None][rows]
        covered = max_num_partitions * partition_size
        if not _capturing(query):
            longest = int((end - begin).max())
            require(longest <= covered, "context beyond the partitions")
            covered = max(1, longest)
        at = begin + torch.arange(covered, device=query.device)
        visible = at < end
        slots = kv_page_indices[torch.where(visible, at, 0)].long()
        # The scales are read for an FP8 pool only.
        keys = _rows(key_cache[:, 0], slots) * (k_scale if is_fp8 else 1)
        values = torch.where(visible[..., None, None], _rows(value_cache[:, 0], slots) * (v_scale if is_fp8 else 1), 0)
        grouped = narrow(query[rows].float()).float().unflatten(1, (keys.shape[2], -1))
        scores = torch.einsum("bhgd,bkhd->bhgk", grouped, keys) * scale
        # A request with no keys gets NaN, which the real kernel gives whenever its workspace held one.
        weights = _weights(scores, visible[:, None, None], logits_soft_cap, narrow)
        return torch.einsum("bhgk,bkhd->bhgd", weights, values).flatten(1, 2)

    out.copy_(finish("decode", torch.cat([attend(slice(first, first + 16)) for first in range(0, batch, 16)])))


def mha_batch_prefill_func(
    q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, softmax_scale=None,
    logits_soft_cap=0.0, causal=False, window_size=(-1, -1), out=None, **unsupported,
):  # fmt: skip
    _require_attention_contract(q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices)
    require(causal and window_size == (-1, -1) and k.dtype == q.dtype and k.dim() == 3, "plain causal prefill")
    require(all(value is None or value is False for value in unsupported.values()), f"options {unsupported}")
    out = torch.empty_like(q) if out is None else out
    tokens, bounds = _on_host(cu_seqlens_q), _on_host(kv_indptr)
    for i in range(len(tokens) - 1):
        slots = kv_page_indices[bounds[i] : bounds[i + 1]].long()
        grouped = q[tokens[i] : tokens[i + 1]].float().unflatten(1, (k.shape[1], -1))
        require(len(grouped) <= max_seqlen_q and len(grouped) <= len(slots) <= max_seqlen_k, "sequence bounds")
        at = torch.arange(len(slots), device=q.device)
        scores = torch.einsum("qhgd,khd->hgqk", grouped, _rows(k, slots)) * softmax_scale
        visible = at <= at[len(slots) - len(grouped) :, None]
        weights = _weights(scores, visible, logits_soft_cap, lambda values: _narrowed(values, q.dtype))
        result = torch.einsum("hgqk,khd->qhgd", weights, _rows(v, slots)).flatten(1, 2)
        out[tokens[i] : tokens[i + 1]] = _narrowed(finish("prefill", result), q.dtype)
    return out


def fused_qk_norm_rope_cache_pts_quant_shuffle(
    qkv, qw, kw, cos_sin, positions, num_tokens, num_heads_q, num_heads_k, num_heads_v, head_size, is_neox_style, eps,
    q_out, k_cache, v_cache, slot_mapping, per_tensor_k_scale, per_tensor_v_scale, k_out, v_out, return_kv,
    use_shuffle_layout, block_size, x,
):  # fmt: skip
    require_dense(qkv, q_out)
    require(head_size in (64, 128, 256, 512) and is_neox_style and not use_shuffle_layout, "fused q/k layout")
    require(qkv.dtype == qw.dtype == cos_sin.dtype and k_cache.dtype in (qkv.dtype, FP8), "fused q/k dtypes")
    require(per_tensor_k_scale.is_cpu and per_tensor_v_scale.is_cpu, "the scales are read on the host")
    cos, sin = cos_sin[positions].float()[:, None].chunk(2, -1)

    def rotated(heads, weight):
        low, high = _norm(heads.float(), weight, eps).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)

    q, k, v = qkv.split([num_heads_q, num_heads_k, num_heads_v], 1)
    q_out.copy_(finish("qk_rope", rotated(q, qw)))
    for cache, rows, scale in ((k_cache, rotated(k, kw), per_tensor_k_scale), (v_cache, v, per_tensor_v_scale)):
        stored = _in_fp8(rows.float() / float(scale)) if cache.dtype == FP8 else rows
        cache.view(torch.uint8)[slot_mapping, 0] = stored.view(torch.uint8)


def greedy_sample(out, logits):
    require(out.dtype == torch.int32 and logits.dim() == 2, "greedy_sample's output")
    out.copy_(logits.argmax(-1))


def get_hip_quant(kind):
    """SGLang calls this at import."""
    return per_group_quant_hip if kind.__name__.endswith("per_1x128") else _unused.Unused("aiter quantization")


from . import _experts  # noqa: E402
from ._experts import biased_grouped_topk, topk_gating  # noqa: E402, F401

sys.meta_path.append(_unused.Finder())
tuned_gemm = _unused.module("aiter.tuned_gemm", tgemm=types.SimpleNamespace(mm=_mm))
dtypes = _unused.module("aiter.dtypes", fp8=FP8, bf16=torch.bfloat16, fp16=torch.float16, fp32=torch.float32)
fused_moe = _unused.module("aiter.fused_moe", fused_moe=_experts.fused_moe, fused_topk=_experts.fused_topk)
_unused.module(
    "aiter.ops.shuffle", shuffle_weight=shuffle_weight, shuffle_weight_a16w4=_experts.shuffle_weight_a16w4,
    shuffle_scale_a16w4=_experts.shuffle_scale_a16w4,
)  # fmt: skip
_unused.module("aiter.ops.triton.gemm_a8w8_blockscale", gemm_a8w8_blockscale=gemm_a8w8_blockscale)
_unused.module("aiter.ops.triton.fused_fp8_quant", fused_rms_fp8_group_quant=fused_rms_fp8_group_quant)
_unused.module("aiter.ops.triton.utils.types", e4m3_dtype=FP8)
_unused.module("aiter.ops.triton.utils._triton.kernel_repr", make_kernel_repr=lambda *names: None)
_unused.module("aiter.jit.utils.chip_info", get_cu_num=lambda: 304, get_gfx=lambda: ARCH)

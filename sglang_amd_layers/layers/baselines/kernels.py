"""SGLang's own Triton kernels for attention, experts and the delta net, called as on ROCm, to be checked and timed."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...kernels.attention.softmax import Scoring
from ...kernels.bfloat16 import multiply_in_float32
from ...kernels.gemm.epilogue import Gating
from ...kernels.quantization.weight import Weight

# What SGLang sets triton_attention_num_kv_splits to on ROCm.
_MAX_SPLITS = 16


def prepare_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    indptr: Tensor,
    indices: Tensor,
    lean: bool = False,
    scoring: Scoring | None = None,
) -> Callable[[], Tensor]:
    from sglang.kernels.ops.attention import decode_attention as stock
    from sglang.kernels.ops.attention.metadata import get_num_kv_splits_triton

    (batch, q_heads, head), kv_heads = q.shape, k_cache.shape[1]
    scoring = scoring or Scoring(head**-0.5)
    if lean and not (stock._is_hip and stock._lean_head_dim_ok(head, head)):
        raise ValueError("SGLang's lean kernel runs on ROCm only, at head sizes up to 128")
    value_head = v_cache.shape[2]
    out, splits, uneven = q.new_empty(batch, q_heads, value_head), indptr.new_empty(batch), indptr.new_zeros(1)
    units = torch.cuda.get_device_properties(q.device).multi_processor_count
    get_num_kv_splits_triton[(1,)](
        splits, indptr.diff(), batch, 1, q_heads, kv_heads, _MAX_SPLITS, units,
        MAX_NUM_SEQ=max(256, 1 << (batch - 1).bit_length()), uneven_batch_ptr=uneven,
    )  # fmt: skip
    programs, _, _ = stock._lean_decode_launch_params(kv_heads, q_heads // kv_heads)

    def scratch(*shape: int) -> Tensor:
        return q.new_zeros(shape, dtype=torch.float32)

    partials = scratch(batch, q_heads, _MAX_SPLITS, value_head), scratch(batch, q_heads, _MAX_SPLITS)
    is_latent = k_cache.data_ptr() == v_cache.data_ptr()
    rows = stock._LEAN_BLOCK_M
    lean_buffers = {
        "lean_Mp": scratch(programs, rows), "lean_Lp": scratch(programs, rows),
        "lean_Op": scratch(programs, rows, 1 << (head - 1).bit_length()), "lean_locks": indptr.new_zeros(programs),
    }  # fmt: skip

    def run() -> Tensor:
        stock.decode_attention_fwd(
            q, k_cache, v_cache, out, indptr, indices, *partials, splits, _MAX_SPLITS, scoring.scale, scoring.k_scale,
            scoring.v_scale, enable_lean=lean, uneven_batch=uneven, has_mla=is_latent, **lean_buffers,
        )  # fmt: skip
        return out

    return run


def prepare_extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    indices: Tensor,
    scoring: Scoring | None = None,
) -> Callable[[], Tensor]:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    out, lengths = q.new_empty(*q.shape[:2], v.shape[2]), qo_indptr.diff().tolist()
    scoring = scoring or Scoring(q.shape[-1] ** -0.5)

    def run() -> Tensor:
        extend_attention_fwd(
            q, k, v, out, k_cache, v_cache, qo_indptr, kv_indptr, indices, None, scoring.causal, None, max(lengths),
            scoring.k_scale, scoring.v_scale, scoring.scale, extend_seq_lens_cpu=lengths,
        )  # fmt: skip
        return out

    return run


@cache
def set_up_sglang() -> None:
    """Its layers read a server's arguments. On the first use of its platform, the plugin settles AITER."""
    from sglang.srt.platforms import current_platform  # noqa: F401
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()
    multiply_in_float32()


def prepare_experts(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Weight, down: Weight, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, gating: Gating,
) -> Callable[[], Tensor]:  # fmt: skip
    """It writes over its input, so each call is charged a copy of x."""
    if down.format.scale:
        raise ValueError("SGLang's Triton experts are timed on 16-bit weights only")
    set_up_sglang()
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

    clamped = {"gemm1_alpha": gating.alpha, "gemm1_limit": gating.limit, "gate_up_interleaved": gating.interleaved}
    options = clamped if gating.kind == "clamped" else {"activation": gating.kind}
    operands = gate_up.codes, down.codes, topk_weights, topk_ids, gate_up_bias, down_bias
    return lambda: fused_experts_impl(x.clone(), *operands, True, **options)


def settle_delta_rule_config() -> None:
    """One of its kernels would otherwise compile and time six configs on the first prompt, and might pick any.

    Another would compile the same code again for a long prompt, since its unused NT_BUCKET is a constant.
    """
    import triton
    from sglang.kernels.ops.attention.fla import chunk_delta_h
    from sglang.kernels.ops.attention.fla.chunk_fwd import chunk_gated_delta_rule_fwd_kkt_solve_kernel as kernel

    kernel.fn.configs = [triton.Config({"BK": 32}, num_warps=4)]
    tuner = chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64
    if not isinstance(tuner.fn, triton.runtime.Heuristics):
        tuner.fn = triton.heuristics({"NT_BUCKET": lambda arguments: 0})(tuner.fn)


def prepare_delta_rule(
    qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor, history: Tensor,
    state: Tensor, indptr: Tensor,
) -> Callable[[], tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    set_up_sglang()
    settle_delta_rule_config()
    from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_fn, causal_conv1d_update
    from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

    (requests, v_heads, value_head, head), lengths = state.shape, indptr.diff().tolist()
    k_width, kernels = (qkv.shape[1] - v_heads * value_head) // 2, TritonGDNKernel()
    # The pools hold the requests backwards, after a slot for padding.
    slots = torch.arange(requests, 0, -1, dtype=torch.int32, device=qkv.device)

    def decode(histories: Tensor, states: Tensor) -> Tensor:
        mixed = causal_conv1d_update(qkv.clone(), histories, conv_weight, None, "silu", conv_state_indices=slots)
        return kernels.packed_decode(
            mixed, a, b, A_log=a_log, dt_bias=dt_bias, scale=head**-0.5, ssm_states=states, cache_indices=slots,
            num_v_heads=v_heads, head_v_dim=value_head,
        )  # fmt: skip

    def extend(histories: Tensor, states: Tensor) -> Tensor:
        mixed = causal_conv1d_fn(
            qkv.T, conv_weight, None, activation="silu", conv_states=histories, has_initial_state=slots > 0,
            cache_indices=slots, query_start_loc=indptr, seq_lens_cpu=lengths,
        ).T  # fmt: skip
        parts = zip(mixed.split([k_width, k_width, v_heads * value_head], 1), (head, head, value_head), strict=True)
        q, k, v = (part.unflatten(1, (-1, size))[None].contiguous() for part, size in parts)
        gates = fused_gdn_gating(a_log, a, b, dt_bias)
        return kernels.extend(q, k, v, *gates, ssm_states=states, cache_indices=slots, query_start_loc=indptr)[0]

    def run() -> tuple[Tensor, Tensor, Tensor]:
        histories, states = (torch.cat([pool[:1], pool.flip(0)]) for pool in (history, state))
        out = (decode if max(lengths) == 1 else extend)(histories, states)
        return out[0], histories[slots], states[slots]

    return run

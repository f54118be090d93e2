"""SGLang's Triton kernels for the gated delta net, called as its backend calls them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .kernels import set_up_sglang


def settle_launch_config() -> None:
    """One of them would otherwise compile and time six configs on the first prompt, and might pick any."""
    import triton
    from sglang.kernels.ops.attention.fla.chunk_fwd import chunk_gated_delta_rule_fwd_kkt_solve_kernel as kernel

    kernel.fn.configs = [triton.Config({"BK": 32}, num_warps=4)]


def prepare(
    qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor, history: Tensor,
    state: Tensor, indptr: Tensor,
) -> Callable[[], tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    set_up_sglang()
    settle_launch_config()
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

"""The call to AITER with which SGLang's Qwen3 norms, turns and caches in decode, so that it can be checked."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from .kernels import set_up_sglang


def prepare(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor, neox: bool, q_weight: Tensor, k_weight: Tensor,
    eps: float, shift: float, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
) -> Callable[[], None]:  # fmt: skip
    """Takes the arguments of our `qk_rope`, and works in place as that does."""
    set_up_sglang()
    from sglang.srt.models.qwen3 import aiter_fused_qk_norm_rope_set_kv

    norms = [SimpleNamespace(weight=weight + shift, variance_epsilon=eps) for weight in (q_weight, k_weight)]
    rope = SimpleNamespace(cos_sin_cache_as=cos_sin.to, is_neox_style=neox)
    # SGLang sends padding to slot 0.
    slots, unscaled = slots.clamp(min=0), torch.ones((), device="cpu")

    def run() -> None:
        turned = aiter_fused_qk_norm_rope_set_kv(
            torch.cat([q, k, v], 1).flatten(1), *norms, rope, positions, k_cache, v_cache, slots, q.shape[1],
            *k.shape[1:], unscaled, unscaled,
        )  # fmt: skip
        q.copy_(turned.view(q.shape))
        k.copy_(k_cache[slots])

    return run

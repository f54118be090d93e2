"""The attention of vision towers, through our extend kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.runtime_context import get_mm
from torch import Tensor

from ..machine import Machine
from ..ops.attention import EXTEND, extend_attention
from ..ops.gates import no_aiter
from ..sites import PREFILL_PHASE, Site
from .override import AROUND, Built, Hook, Placed


def _padded(head: int) -> int:
    """Triton loads a head value by value unless its size is a multiple of 16, as SigLIP's 72 is not."""
    return -(-head // 16) * 16


def context_attention(
    stock: Callable[..., None], q: Tensor, k: Tensor, v: Tensor, o: Tensor, b_start_loc: Tensor, b_seq_len: Tensor,
    max_input_len: int, is_causal: bool = True, sm_scale: float | None = None,
) -> None:  # fmt: skip
    head = q.shape[-1]
    if head % 16:
        q, k, v = (F.pad(heads, (0, _padded(head) - head)) for heads in (q, k, v))
    # The padding before, between and after images goes as requests of its own, most often empty ones.
    starts = b_start_loc[: len(b_seq_len)].long()
    bounds = F.pad(torch.stack([starts, starts + b_seq_len], 1).flatten(), (1, 1), value=len(q))
    bounds[:1].zero_()
    no_prefix = torch.zeros_like(bounds, dtype=torch.int32), bounds[:0]
    out = extend_attention(q, k, v, k, v, bounds, *no_prefix, scale=sm_scale or head**-0.5, causal=is_causal)
    o.copy_(out[..., :head])


def _sizes(tower: Any) -> dict[str, int]:
    if hasattr(tower, "head_size"):
        heads = tower.num_attention_heads_per_partition, tower.num_attention_kv_heads_per_partition, tower.head_size
    else:
        heads = tower.num_heads_per_partition, tower.num_kv_heads_per_partition, tower.head_dim
    return {"q_heads": heads[0], "kv_heads": heads[1], "head": _padded(heads[2])}


def _stock_reason(backend: Placed, machine: Machine) -> str | None:
    if machine.device_name or get_mm().mm_attention_backend:
        name = type(backend.module).__name__
        return None if name == "VisionTritonAttention" else f"SGLang's {name} serves it"
    # A GPU that is only described: the tower was built for this host. Gemma 4's never asks for AITER.
    takes_triton = no_aiter(machine) or not hasattr(backend.parent, "head_size")
    return None if machine.target.is_amd and takes_triton else f"SGLang has a library for it on {machine.target.name}"


def sites(built: Built) -> Iterator[Site]:
    for placed in (placed for placed in built.modules() if placed.name == "qkv_backend"):
        if why := _stock_reason(placed, built.machine):
            yield Site("encoder attention", "encoder_attention", stock=why)
            continue
        facts = {"dtype": built.dtype, **_sizes(placed.parent), "causal": False}
        yield Site("encoder attention", EXTEND.name, facts, phases=(PREFILL_PHASE,), optional=True)


HOOK = Hook("sglang.kernels.ops.attention.prefill_attention.context_attention_fwd", AROUND, context_attention)

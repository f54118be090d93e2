"""The attention of vision towers, through our extend kernel."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.runtime_context import get_mm
from torch import Tensor

from ...hardware.machine import Machine
from ...models.sites import PREFILL_PHASE, Site
from ...ops.attention.attention import EXTEND, extend_attention
from ...ops.gates import no_aiter
from ..base import REPLACE, BuiltModel, Hook, NamedModule, model_class

_TRITON_BACKEND = "VisionTritonAttention"


def _padded(head: int) -> int:
    """Triton loads a head value by value unless its size is a multiple of 16, as SigLIP's 72 is not."""
    return -(-head // 16) * 16


def _attend(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, lengths: Tensor, scale: float | None, causal: bool
) -> Tensor:
    head = q.shape[-1]
    if head % 16:
        q, k, v = (F.pad(heads, (0, _padded(head) - head)) for heads in (q, k, v))
    # The padding before, between and after images goes as requests of its own, most often empty ones.
    bounds = F.pad(torch.stack([starts, starts + lengths], 1).flatten().long(), (1, 1), value=len(q))
    bounds[:1].zero_()
    no_prefix = torch.zeros_like(bounds, dtype=torch.int32), bounds[:0]
    return extend_attention(q, k, v, k, v, bounds, *no_prefix, scale=scale or head**-0.5, causal=causal)[..., :head]


def context_attention_fwd(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, b_start_loc: Tensor, b_seq_len: Tensor, max_input_len: int,
    is_causal: bool = True, sm_scale: float | None = None,
) -> None:  # fmt: skip
    o.copy_(_attend(q, k, v, b_start_loc[: len(b_seq_len)], b_seq_len, sm_scale, is_causal))


def _attend_to_real_patches(
    q: Tensor, k: Tensor, v: Tensor, seq_len: int, attention_mask: Tensor, softmax_scale: float, **_: Any
) -> Tensor:
    """Gemma 4 pads each image at its end, and says so only in a mask that SGLang's Triton backend ignores."""
    starts = torch.arange(0, len(q), seq_len, device=q.device)
    return _attend(q, k, v, starts, attention_mask[:, 0, 0].sum(-1), softmax_scale, causal=False)


def heed_padding(model: Any, machine: Machine) -> None:
    for tower in (part for part in model.modules() if model_class(part) == "gemma4_vision.Gemma4VisionAttention"):
        if type(tower.qkv_backend).__name__ == _TRITON_BACKEND:
            tower.qkv_backend.forward = _attend_to_real_patches


def _sizes(tower: Any) -> dict[str, int]:
    if hasattr(tower, "head_size"):
        heads = tower.num_attention_heads_per_partition, tower.num_attention_kv_heads_per_partition, tower.head_size
    else:
        heads = tower.num_heads_per_partition, tower.num_kv_heads_per_partition, tower.head_dim
    return {"q_heads": heads[0], "kv_heads": heads[1], "head": _padded(heads[2])}


def _stock_reason(backend: NamedModule, machine: Machine) -> str | None:
    if machine.device_name or get_mm().mm_attention_backend:
        name = type(backend.module).__name__
        return None if name == _TRITON_BACKEND else f"SGLang's {name} serves it"
    # A GPU that is only described: the tower was built for this host. Gemma 4's never asks for AITER.
    takes_triton = no_aiter(machine) or not hasattr(backend.parent, "head_size")
    return None if machine.target.is_amd and takes_triton else f"SGLang has a library for it on {machine.target.name}"


def sites(built: BuiltModel) -> Iterator[Site]:
    for named in (named for named in built.modules() if named.name == "qkv_backend"):
        if why := _stock_reason(named, built.machine):
            yield Site("encoder attention", "encoder_attention", stock=why)
            continue
        facts = {"dtype": built.dtype, **_sizes(named.parent), "causal": False}
        yield Site("encoder attention", EXTEND.name, facts, phases=(PREFILL_PHASE,), optional=True)


HOOK = Hook("sglang.kernels.ops.attention.prefill_attention.context_attention_fwd", REPLACE, context_attention_fwd)

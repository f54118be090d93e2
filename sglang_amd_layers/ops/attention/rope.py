"""What comes between the QKV projection and attention: q/k norm, rotary embedding and the KV write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.attention import reference
from ...kernels.attention.kv_store import launch_store_kv
from ...kernels.attention.rope import launch_qk_rope
from ...routing.op import Call, Op, Route
from ...utils.layout import Layout, layout_key
from ..compiling import custom_op
from ..gates import goes_to_aiter, never, no_triton
from .rope_examples import ROPE_EXAMPLES, ROPE_MUTATES, STORE_EXAMPLES


@dataclass(frozen=True)
class RopeCall(Call):
    q: Layout
    k: Layout
    cos_sin: Layout
    k_cache: Layout | None

    def validate(self) -> None:
        q, k = self.q.shape, self.k.shape
        if len(q) != 3 or len(k) != 3 or (q[0], q[2]) != (k[0], k[2]) or self.cos_sin.width > q[2]:
            raise ValueError(
                f"q {tuple(q)} and k {tuple(k)} must be [tokens, heads, d], with d no less than is rotated."
            )


def _rope_refusal(call: RopeCall, machine: Machine) -> str | None:
    packed = all(tensor.has_unit_stride for tensor in (call.q, call.k, call.k_cache) if tensor)
    if not (packed and call.cos_sin.is_dense):
        return "our kernel needs packed heads and a dense table of angles"
    return no_triton(machine, call.q, call.k, call.cos_sin, call.k_cache)


QK_ROPE = Op(
    "qk_rope",
    RopeCall,
    [Route("triton", _rope_refusal, launch_qk_rope), Route("torch", never, reference.qk_rope)],
    examples=ROPE_EXAMPLES,
)


def stock_qk_rope_reason(machine: Machine) -> str | None:
    """Why SGLang's own fused q/k norm and RoPE are kept on this machine, where it has them."""
    if machine.target.family == "NVIDIA" or goes_to_aiter(QK_ROPE.name, machine):
        return f"SGLang has a fused path on {machine.target.name}"
    return None


@QK_ROPE.entry_point
@custom_op("qk_rope", mutates=ROPE_MUTATES)
def qk_rope(
    q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor, *, neox: bool = True, q_weight: Tensor | None = None,
    k_weight: Tensor | None = None, eps: float = 1e-6, v: Tensor | None = None, k_cache: Tensor | None = None,
    v_cache: Tensor | None = None, slots: Tensor | None = None, route: str | None = None, shift: float = 0.0,
    norm_v: bool = False, axes: Tensor | None = None,
) -> None:  # fmt: skip
    """Rotates q and k in place: after a per-head RMSNorm if given weights, and before a KV write if given slots.

    The norms' gain is `weight + shift`. `norm_v` also normalises v in place, with no gain. With `axes`, `positions` is
    [axes, tokens], and pair i turns by the position on axis `axes[i]` (M-RoPE).
    """
    if (norm_v or slots is not None) and (v is None or v.shape != k.shape or v.stride(-1) != 1):
        raise ValueError("norm_v and the KV write need a v of k's shape, with packed heads.")
    if positions.dim() != (1 if axes is None else 2) or (axes is not None and 2 * len(axes) != cos_sin.shape[1]):
        raise ValueError("Pass positions as [tokens], or as [axes, tokens] with an axis for each rotated pair.")
    if q.numel():
        slots, axes = (None if index is None else index.contiguous() for index in (slots, axes))
        # A graph's buffer of positions is wider than its batch, and need not be copied for that.
        positions = positions if positions.stride(-1) == 1 else positions.contiguous()
        run = QK_ROPE.select(layout_key(q), layout_key(k), layout_key(cos_sin), layout_key(k_cache), route)
        shift = float(shift)
        run(q, k, cos_sin, positions, neox, q_weight, k_weight, eps, v, k_cache, v_cache, slots, shift, norm_v, axes)


@dataclass(frozen=True)
class StoreCall(Call):
    k: Layout
    v: Layout
    k_cache: Layout
    v_cache: Layout


def _store_refusal(call: StoreCall, machine: Machine) -> str | None:
    for tensor in (call.k, call.v, call.k_cache, call.v_cache):
        packed = (
            len(tensor.shape) == 3
            and tensor.has_unit_stride
            and (tensor.shape[1] == 1 or tensor.strides[1] == tensor.width)
        )
        if not packed or tensor.shape[1:] != call.k.shape[1:] or tensor.dtype != call.k.dtype:
            return "our kernel needs K and V of one shape and dtype, with each token's heads packed"
    # Values are only moved, so any dtype will do.
    return no_triton(machine)


def _triton_store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    # Bytes move in pairs where they can: singly, CDNA's wide waves would get 64-bit loads in place of 128-bit ones.
    if k.itemsize == 1 and all(map(_pairs_up, (k, v, k_cache, v_cache))):
        k, v, k_cache, v_cache = (tensor.view(torch.int16) for tensor in (k, v, k_cache, v_cache))
    launch_store_kv(k, v, k_cache, v_cache, slots)


def _pairs_up(tensor: Tensor) -> bool:
    sizes = (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])
    return not any(size % 2 for size in sizes)


STORE_KV = Op(
    "store_kv",
    StoreCall,
    [Route("triton", _store_refusal, _triton_store), Route("torch", never, reference.store_kv)],
    examples=STORE_EXAMPLES,
)


@STORE_KV.entry_point
@custom_op("store_kv", mutates=("k_cache", "v_cache"))
def store_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, route: str | None = None) -> None:
    if k.numel():
        STORE_KV.select(*map(layout_key, (k, v, k_cache, v_cache)), route)(k, v, k_cache, v_cache, slots.contiguous())

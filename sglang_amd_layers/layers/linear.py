"""SGLang's unquantized linear method and its LM head, routed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import logits_processor
from sglang.srt.layers.linear import LinearBase, RowParallelLinear
from sglang.srt.layers.quantization import unquant
from sglang.srt.runtime_context import get_lora
from sglang.srt.utils import use_intel_amx_backend
from torch import Tensor

from ..hardware.machine import Machine
from ..models.sites import DECODE_PHASE, Site
from ..ops.gemm import chunking
from ..ops.gemm.linear import LINEAR, LM_HEAD, linear_into, routed_linear
from ..routing.op import Op
from ..utils.layout import Layout, dtype_name
from .base import AROUND, LAYERS, REPLACE, BuiltModel, Hook, NamedModule, Override, is_packed


def _stock_reason(layer: Any) -> str | None:
    if type(layer.weight.data) is not Tensor or use_intel_amx_backend(layer):
        return "the weight is packed for another library"
    return None


def _torch_only(layer: Any) -> str | None:
    if is_batch_invariant_mode_enabled():
        return "in deterministic mode SGLang swaps torch's GEMM for a batch-invariant one"
    return "the model keeps this layer off AITER" if vars(layer).get("skip_aiter_gemm") else None


def _has_stock_kernel(layer: Any) -> bool:
    """Whether the model registered a kernel of its own, for a few rows, with SGLang."""
    return bool(vars(layer).get("small_m_rowmajor")) or vars(layer).get("small_m_tiled_weight") is not None


_OWN_KERNEL = "the model has its own kernel for this layer"
_OWN_KERNEL_ROWS = 256


class UnquantizedLinearMethod(unquant.UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        why = _stock_reason(layer)
        if _has_stock_kernel(layer) and x.dim() == 2 and len(x) <= _OWN_KERNEL_ROWS and x.is_contiguous():
            why = _OWN_KERNEL
        if why:
            LINEAR.count_stock(why)
            return super().apply(layer, x, bias)
        return routed_linear(x, layer.weight, bias, False, _torch_only(layer), None)

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() != 2 or output.shape != (len(x), len(layer.weight)):
            raise ValueError(f"x {tuple(x.shape)} must be 2-D and output ({len(x)}, {len(layer.weight)}).")
        if _stock_reason(layer) or _torch_only(layer) or output.dtype != x.dtype or torch.compiler.is_compiling():
            return output.copy_(self.apply(layer, x, bias))
        return linear_into(x, layer.weight, bias, output)


def _head_stock_reason(processor: Any, head: Any) -> str | None:
    method = getattr(head, "quant_method", None)
    if (
        hasattr(head, "set_lora")
        or not hasattr(head, "weight")
        or logits_processor.should_apply_lm_head_quant_method(head, method)
    ):
        return "the head is quantized or has a LoRA adapter"
    if processor.use_fp32_lm_head or processor.use_fp32_lm_head_output or processor.rl_on_policy_target:
        return "the logits need another precision"
    return _stock_reason(head)


def compute_lm_head(
    stock: Callable[..., Tensor], processor: Any, hidden_states: Tensor, lm_head: Any,
    embedding_bias: Tensor | None = None, *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Wraps `LogitsProcessor._compute_lm_head`, whose callers accept a new tensor in place of `out`."""
    why = _head_stock_reason(processor, lm_head)
    if why is None:
        return routed_linear(
            hidden_states.to(lm_head.weight.dtype), lm_head.weight, None, True, _torch_only(lm_head), None
        )
    if is_packed(lm_head):
        return stock(processor, hidden_states, lm_head, embedding_bias, out=out)
    LM_HEAD.count_stock(why)
    if (rows := rows_per_call(hidden_states, processor.vocab_size, torch.float32)) is None:
        return stock(processor, hidden_states, lm_head, embedding_bias, out=out)
    return torch.cat([stock(processor, part, lm_head, embedding_bias) for part in hidden_states.split(rows)])


def rows_per_call(x: Tensor, columns: int, out_dtype: torch.dtype) -> int | None:
    """How to split the rows of a GEMM that SGLang's own code runs; None where it is within the size limit."""
    if torch.compiler.is_compiling() or x.numel() // x.shape[-1] * max(columns, x.shape[-1]) * 4 < chunking.LIMIT_BYTES:
        return None
    layout = Layout(x.shape, x.stride(), out_dtype, x.device, True)
    if layout.rows <= chunking.max_rows(layout, columns) or not Machine.detect(x.device).target.is_amd:
        return None
    return chunking.chunks_for(layout, columns, layout.row_bytes).rows


def within_the_limit(stock: Callable[[Any], Tensor], x: Any, columns: int, out_dtype: torch.dtype) -> Tensor:
    """Runs SGLang's own quantized GEMM, on a part of the rows at a time where it must. A tuple is a quantized `x`."""
    rows = rows_per_call(x[0] if isinstance(x, tuple) else x, columns, out_dtype)
    if rows is None:
        return stock(x)
    if isinstance(x, tuple):
        raise RuntimeError(f"This quantized GEMM would reach 2^31 bytes. Set --chunked-prefill-size to {rows} or less.")
    return torch.cat([stock(part) for part in x.flatten(0, -2).split(rows)]).unflatten(0, x.shape[:-1])


def adds_bias(layer: Any) -> set[bool]:
    """Whether the layer hands its method a bias. Of the ranks of a row-parallel layer, only the first does."""
    if getattr(layer, "bias", None) is None or layer.skip_bias_add:
        return {False}
    is_split = isinstance(layer, RowParallelLinear) and layer.input_size_per_partition < layer.input_size
    return {True, False} if is_split else {True}


def _site(name: str, op: Op[Any], layer: Any, bias: bool, **more: Any) -> Site:
    (n, k), dtype = layer.weight.shape, dtype_name(layer.weight.dtype)
    facts = {"dtype": dtype, "n": n, "k": k, "bias": bias, "padding": layer.weight.stride(0) - k}
    return Site(name, op.name, facts, conditions={"torch_only": _torch_only(layer)}, **more)


def is_unquantized(layer: Any) -> bool:
    return isinstance(layer.quant_method, UnquantizedLinearMethod.__bases__)


def has_adapters() -> bool:
    """LoRA wraps each linear layer, so a fusion that reaches past a layer would miss its adapter."""
    return bool(get_lora().enable_lora or get_lora().lora_paths)


def plain_weight(layer: Any) -> Tensor | None:
    """For a kernel that multiplies by it itself. None if only the layer's own method can read it."""
    return layer.weight if is_unquantized(layer) and not _stock_reason(layer) else None


def sites(built: BuiltModel) -> Iterator[Site]:
    for named in built.modules(LinearBase):
        layer = named.module
        # Hybrid models keep a convolution's 3-D weight in a linear layer, which they never call.
        if not is_unquantized(layer) or not hasattr(layer, "weight") or layer.weight.dim() != 2:
            continue
        for bias in sorted(adds_bias(layer)):
            yield _site(named.label, LINEAR, layer, bias, stock=_stock_reason(layer), optional=named.in_tower)
        if _has_stock_kernel(layer):
            yield Site(named.label, LINEAR.name, stock=_OWN_KERNEL, phases=(DECODE_PHASE,))


def head_of(named: NamedModule) -> Any:
    """The layer whose weight a logits processor multiplies by. Some models use their embedding table."""
    owners = (named.parent, getattr(named.parent, "model", None), getattr(named.parent, "language_model", None))
    heads = (getattr(owner, name, None) for name in ("lm_head", "embed_tokens") for owner in owners)
    return next((head for head in heads if head is not None), None)


def head_sites(built: BuiltModel) -> Iterator[Site]:
    processors = built.modules(logits_processor.LogitsProcessor)
    for head, processor in {head_of(named): named.module for named in processors}.items():
        if head is None or is_packed(head):
            continue
        if why := _head_stock_reason(processor, head):
            yield Site("lm_head", LM_HEAD.name, stock=why)
        else:
            yield _site("lm_head", LM_HEAD, head, bias=False, optional=not built.config.is_generation)


_METHOD = Hook(f"{LAYERS}.quantization.unquant.UnquantizedLinearMethod", REPLACE, UnquantizedLinearMethod)
_HEAD = Hook(f"{LAYERS}.logits_processor.LogitsProcessor._compute_lm_head", AROUND, compute_lm_head)
OVERRIDE = Override("linear", sites, lambda machine: [_METHOD])
HEAD_OVERRIDE = Override("lm_head", head_sites, lambda machine: [_HEAD])

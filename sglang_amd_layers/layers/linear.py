"""SGLang's unquantized linear method and its LM head, routed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import logits_processor
from sglang.srt.layers.quantization import unquant
from sglang.srt.utils import use_intel_amx_backend
from torch import Tensor

from ..layout import Layout, layout_key
from ..machine import Machine
from ..ops import chunking
from ..ops.linear import LINEAR, LM_HEAD, linear_into, routed_linear
from ..routing import Op
from .planned import Planned, inputs, plan_call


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


def _count_stock(op: Op[Any], why: str) -> None:
    if not torch.compiler.is_compiling():
        op.count_stock(why)


_OWN_KERNEL = "the model has its own kernel for this layer"
_OWN_KERNEL_ROWS = 256


class UnquantizedLinearMethod(unquant.UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        why = _stock_reason(layer)
        if _has_stock_kernel(layer) and x.dim() == 2 and len(x) <= _OWN_KERNEL_ROWS and x.is_contiguous():
            why = _OWN_KERNEL
        if why:
            _count_stock(LINEAR, why)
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
    _count_stock(LM_HEAD, why)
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


def _plan_layer(op: Op[Any], runner: Any, layer: Any, why_stock: str | None) -> Iterator[Planned]:
    if why_stock:
        yield Planned(op, "stock", why_stock)
        return
    if _has_stock_kernel(layer):
        yield Planned(op, "stock", _OWN_KERNEL)
    for x in inputs(runner, layer.weight.shape[1]):
        yield plan_call(op, (*x[:2], layer.weight.dtype, *x[3:]), layout_key(layer.weight), None, _torch_only(layer))


def plan(runner: Any) -> Iterator[Planned]:
    modules = runner.model.modules()
    layers = [layer for layer in modules if isinstance(getattr(layer, "quant_method", None), UnquantizedLinearMethod)]
    distinct = {(layout_key(layer.weight), _torch_only(layer)): layer for layer in layers if hasattr(layer, "weight")}
    for layer in distinct.values():
        yield from _plan_layer(LINEAR, runner, layer, _stock_reason(layer))


def plan_lm_head(runner: Any) -> Iterator[Planned]:
    processor, head = getattr(runner.model, "logits_processor", None), getattr(runner.model, "lm_head", None)
    # Some models multiply by the embedding table and have no head of their own.
    head = head or getattr(getattr(runner.model, "model", None), "embed_tokens", None)
    if isinstance(processor, logits_processor.LogitsProcessor) and head is not None:
        yield from _plan_layer(LM_HEAD, runner, head, _head_stock_reason(processor, head))

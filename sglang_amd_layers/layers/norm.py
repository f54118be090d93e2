"""SGLang's RMSNorm, routed."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import layernorm
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from ..layout import dtype_name
from ..ops.norm import RMS_NORM, Normed, routed_norm
from ..sites import Site
from .override import LAYERS, REPLACE, Built, Hook, Override, Placed, child_of
from .qk_rope import fuses_its_norms, special_option


class RMSNorm(layernorm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, var_hidden_size: int | None = None,
        cast_x_before_out_mul: bool = False, fp32_residual: bool = False, has_weight: bool = True,
        weight_dtype: Any = None, override_orig_dtype: Any = None, x_pad_to_multiple: int = 0,
        force_native: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            hidden_size, eps, var_hidden_size, cast_x_before_out_mul, fp32_residual, has_weight, weight_dtype,
            override_orig_dtype, x_pad_to_multiple, force_native,
        )  # fmt: skip
        self.stock_option = "force_native" if force_native else special_option(self)
        if x_pad_to_multiple:
            self.stock_option = "x_pad_to_multiple"
        # Stock pins its AITER method here. Only that one can pad, so padded norms keep it.
        if not (x_pad_to_multiple and getattr(self, "_fused_pad_kernel", None)):
            self._forward_method = self.forward_routed

    def forward_routed(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Normed:
        has_addition = residual is not None and post_residual_addition is not None
        if option := "post_residual_addition" if has_addition else self.stock_option:
            RMS_NORM.count_stock(f"uses {option}")
            return self.forward_native(x, residual, post_residual_addition)
        return routed_norm(x, self.weight, self.variance_epsilon, residual, is_batch_invariant_mode_enabled())

    # Stock's version calls vLLM's kernel with the wrong arguments.
    forward_hip = forward_routed

    def _torch_compile_forward(self, num_tokens: int) -> Callable[..., Any]:
        return self.forward_routed


def _is_norm(module: Any) -> bool:
    return "Norm" in type(module).__name__ and not any(module.children())


def _stock_reason(norm: Any) -> str | None:
    if not isinstance(norm, RMSNorm):
        return f"{type(norm).__name__} is a class of its own"
    return f"uses {norm.stock_option}" if norm.stock_option else None


def _attention_of(placed: Placed) -> Any:
    """For a norm of q, k or v. Some models keep a layer's other norms beside its attention too."""
    return child_of(placed.parent, RadixAttention) if placed.name.startswith(("q", "k", "v")) else None


def _calls(placed: Placed) -> Iterator[tuple[str, dict[str, Any]]]:
    """A module does not say how it is called, so these are all the ways that a norm in its place can be."""
    attention, width = _attention_of(placed), placed.module.hidden_size
    if attention is None:
        yield "norm", {}
        yield "norm + residual", {"residual": True}
        return
    # In attention it gets a copy of its rows, or reads them in place in packed QKV.
    q_heads, kv_heads, head = attention.tp_q_head_num, attention.tp_k_head_num, attention.qk_head_dim
    heads = 1 if width != head else q_heads if placed.name.startswith("q") else kv_heads
    yield "q/k norm", {"heads": heads, "beside": max(head, (q_heads + 2 * kv_heads) * head - heads * width)}
    yield "q/k norm", {}


def sites(built: Built) -> Iterator[Site]:
    conditions = {"batch_invariant": is_batch_invariant_mode_enabled()}
    norms = [placed for placed in built.modules() if _is_norm(placed.module) and not fuses_its_norms(placed.parent)]
    for placed in sorted(norms, key=lambda placed: (placed.in_tower, _attention_of(placed) is not None)):
        norm, prefix = placed.module, "encoder " * placed.in_tower
        if not isinstance(norm, RMSNorm.__bases__):
            names = ["q/k norm"] if _attention_of(placed) else ["norm", "norm + residual"]
            # Only RMSNorm's kin add the residual themselves.
            for name in names if "RMS" in type(norm).__name__ else names[:1]:
                yield Site(prefix + name, RMS_NORM.name, stock=_stock_reason(norm))
            continue
        facts = {"dtype": built.dtype, "width": norm.hidden_size, "weight_dtype": dtype_name(norm.weight.dtype)}
        for name, layout in _calls(placed):
            yield Site(
                prefix + name, RMS_NORM.name, facts | layout, stock=_stock_reason(norm), conditions=conditions,
                optional=placed.in_tower or name == "q/k norm",
            )  # fmt: skip


OVERRIDE = Override("norm", sites, lambda machine: [Hook(f"{LAYERS}.layernorm.RMSNorm", REPLACE, RMSNorm)])

"""SGLang's RMSNorm classes, routed."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import layernorm
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from torch import Tensor

from ..kernels.norm import PLAIN
from ..models.sites import Site
from ..ops.norm import RMS_NORM, Normed, routed_norm
from ..utils.layout import dtype_name
from .attention.qk_rope import fuses_its_norms
from .base import LAYERS, REPLACE, BuiltModel, Hook, NamedModule, Override, child_of
from .norm_forms import eps_of, form_of, stock_option


class _Routed:
    """Goes before one of SGLang's classes."""

    weight: Tensor
    forward_native: Callable[..., Normed]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.form, self.stock_option = form_of(self) or PLAIN, stock_option(self)
        self._forward_method = self.forward_routed

    def forward_routed(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Normed:
        if self.stock_option:
            RMS_NORM.count_stock(f"uses {self.stock_option}")
            # Not every class takes these.
            added = [] if residual is None else [one for one in (residual, post_residual_addition) if one is not None]
            return self.forward_native(x, *added)
        if residual is not None and post_residual_addition is not None:
            residual = (residual if self.form.rounds_sum else residual.float()) + post_residual_addition
        return routed_norm(x, self.weight, eps_of(self), residual, is_batch_invariant_mode_enabled(), form=self.form)

    # Stock's version calls vLLM's kernel with the wrong arguments.
    forward_hip = forward_routed

    def _torch_compile_forward(self, num_tokens: int) -> Callable[..., Any]:
        return self.forward_routed


class GemmaRMSNorm(_Routed, layernorm.GemmaRMSNorm):
    pass


class Gemma3RMSNorm(_Routed, layernorm.Gemma3RMSNorm):
    pass


class Gemma4RMSNorm(_Routed, layernorm.Gemma4RMSNorm):
    pass


class RMSNorm(_Routed, layernorm.RMSNorm):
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
        if force_native or x_pad_to_multiple:
            self.stock_option = "x_pad_to_multiple" if x_pad_to_multiple else "force_native"
        # Stock pins its AITER method. Only that one can pad, so padded norms keep it.
        if x_pad_to_multiple and getattr(self, "_fused_pad_kernel", None):
            self._forward_method = self.forward_native if force_native else self.forward_aiter


def _is_norm(module: Any) -> bool:
    return "Norm" in type(module).__name__ and not any(module.children())


def _stock_reason(norm: Any) -> str | None:
    if not isinstance(norm, _Routed):
        return f"{type(norm).__name__} is a class of its own"
    return f"uses {norm.stock_option}" if norm.stock_option else None


def _attention_of(named: NamedModule) -> Any:
    """For a norm of q, k or v. Some models keep a layer's other norms beside its attention too."""
    return child_of(named.parent, RadixAttention) if named.name.startswith(("q", "k", "v")) else None


def _calls(named: NamedModule, adds_images: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """A module does not say how it is called, so these are all the ways that a norm in its place can be."""
    attention, width = _attention_of(named), len(named.module.weight)
    if attention is None:
        yield "norm", {}
        if not isinstance(named.module, Gemma4RMSNorm):
            yield "norm + residual", {"residual": True}
        if adds_images and not named.in_tower:
            yield "norm + image features", {"residual": True, "residual_dtype": "float32"}
        return
    if width == getattr(named.parent, "q_lora_rank", None) or width == getattr(named.parent, "kv_lora_rank", None):
        # MLA's are cut from the output of a projection that also holds the rotated part of the key.
        yield "latent norm", {"beside": named.parent.qk_rope_head_dim}
        yield "latent norm", {}
        return
    # In attention it gets a copy of its rows, or reads them in place in packed QKV.
    q_heads, kv_heads, head = attention.tp_q_head_num, attention.tp_k_head_num, attention.qk_head_dim
    heads = 1 if width != head else q_heads if named.name.startswith("q") else kv_heads
    yield "q/k norm", {"heads": heads, "beside": max(head, (q_heads + 2 * kv_heads) * head - heads * width)}
    yield "q/k norm", {}


def sites(built: BuiltModel) -> Iterator[Site]:
    conditions = {"batch_invariant": is_batch_invariant_mode_enabled()}
    # Qwen3-VL adds what its tower made to the residual of its first layers.
    adds_images = bool(getattr(built.model, "deepstack_visual_indexes", None))
    norms = [
        named
        for named in built.modules()
        if _is_norm(named.module) and not fuses_its_norms(named.parent, built.machine)
    ]
    for named in sorted(norms, key=lambda named: (named.in_tower, _attention_of(named) is not None)):
        norm, prefix = named.module, "encoder " * named.in_tower
        if child_of(named.parent, RadixLinearAttention):
            yield Site("gated norm", "gated_norm", stock="it is a part of SGLang's linear attention")
            continue
        if (form := form_of(norm)) is None:
            names = ["q/k norm"] if _attention_of(named) else ["norm", "norm + residual"]
            # Only RMSNorm's kin add the residual themselves.
            for name in names if "RMS" in type(norm).__name__ else names[:1]:
                yield Site(prefix + name, RMS_NORM.name, stock=_stock_reason(norm))
            continue
        facts = {"dtype": built.dtype, "width": len(norm.weight), "weight_dtype": dtype_name(norm.weight.dtype)}
        facts |= {name: value for name, value in form._asdict().items() if value}
        for name, layout in _calls(named, adds_images):
            yield Site(
                prefix + name, RMS_NORM.name, facts | layout, stock=_stock_reason(norm), conditions=conditions,
                optional=named.in_tower or name in ("q/k norm", "norm + image features"),
            )  # fmt: skip


_HOOKS = [
    Hook(f"{LAYERS}.layernorm.{ours.__name__}", REPLACE, ours)
    for ours in (RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, Gemma4RMSNorm)
]
OVERRIDE = Override("norm", sites, lambda machine: _HOOKS)

"""MLA's absorbed weights: two 16-bit halves of kv_b_proj that stand before and after attention on the latent cache."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...ops.gates import no_aiter
from ..base import BuiltModel, formats_of

# The layer in which SGLang runs q_a_proj and kv_a_proj_with_mqa as one.
JOINED = "fused_qkv_a_proj_with_mqa"
_COMMON = "sglang.srt.models.deepseek_common"


def loaders_of(model: Any) -> list[Any]:
    """The parts whose absorbed weights are made by DeepSeek's loader. Other models have code of their own for it."""
    loader = f"{_COMMON}.deepseek_weight_loader"
    return [part for part in model.modules() if any(kind.__module__ == loader for kind in type(part).__mro__)]


def absorbing(model: Any) -> list[Any]:
    """The attention modules that keep absorbed weights beside their kv_b_proj."""
    return [part for part in model.modules() if hasattr(part, "w_kc") and hasattr(part, "kv_b_proj")]


def reads_fp8_back(built: BuiltModel) -> bool:
    """Whether SGLang's code for MLA needs the FP8 layers in the form that its own method leaves them in."""
    has_kernels = built.machine.target.family == "NVIDIA" or not no_aiter(built.machine)
    return built.is_mla and (has_kernels or not loaders_of(built.model))


def _dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """[N, K] of a quantized layer in any format: what it makes of the identity."""
    layer.quant_method.process_weights_after_loading(layer)
    identity = torch.eye(layer.input_size, dtype=dtype, device=next(layer.parameters()).device)
    return layer.quant_method.apply(layer, identity).T


def _absorb(attention: Any) -> None:
    weight = _dense_weight(attention.kv_b_proj, attention.kv_a_layernorm.weight.dtype)
    sizes = [attention.qk_nope_head_dim, attention.v_head_dim]
    keys, values = weight.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
    for name, half in (("w_kc", keys.mT.contiguous().mT), ("w_vc", values.contiguous().mT)):
        before = getattr(attention, name)
        # In place after a weight update, since captured graphs hold the address.
        setattr(attention, name, half if before is None else before.copy_(half))


def _post_load_weights(stock: Callable[..., None], attentions: list[Any], *args: Any, **kwargs: Any) -> None:
    """SGLang takes GPTQ for AWQ, and rounds FP8 again. It passes over an attention that has no kv_b_proj."""
    for attention in attentions:
        _absorb(attention)
    projections = [attention._modules.pop("kv_b_proj") for attention in attentions]
    try:
        stock(*args, **kwargs)
    finally:
        for attention, projection in zip(attentions, projections, strict=True):
            attention.kv_b_proj = projection


def _is_plain(attention: Any, x: Tensor) -> bool:
    return attention.w_kc.dtype == x.dtype and not isinstance(attention.w_scale, Tensor) and attention.w_scale == 1


def _absorb_queries(stock: Callable[..., Tensor], attention: Any, q_nope: Tensor, **options: Any) -> Tensor:
    """[tokens, heads, d] -> [heads, tokens, rank]. Stock's gives bfloat16 whatever the model's dtype."""
    if not _is_plain(attention, q_nope):
        return stock(attention, q_nope, **options)
    return torch.bmm(q_nope.transpose(0, 1), attention.w_kc)


def _expand_values(stock: Callable[..., Tensor], attention: Any, latent: Tensor) -> Tensor:
    """[tokens, heads, rank] -> [tokens, heads * d]. Stock's also reads o_proj's weight, to quantize for it."""
    if not _is_plain(attention, latent):
        return stock(attention, latent)
    if torch.compiler.is_compiling():
        return torch.bmm(latent.transpose(0, 1), attention.w_vc).transpose(0, 1).flatten(1)
    out = latent.new_empty(*latent.shape[:2], attention.w_vc.shape[2])
    torch.bmm(latent.transpose(0, 1), attention.w_vc, out=out.transpose(0, 1))
    return out.flatten(1)


@cache
def _replace_products() -> None:
    rocm: Any = import_module(f"{_COMMON}.attention_forward_methods.forward_mla_rocm")
    rocm.rocm_absorb_q_bmm = partial(_absorb_queries, rocm.rocm_absorb_q_bmm)
    rocm.rocm_absorb_v_bmm = partial(_expand_values, rocm.rocm_absorb_v_bmm)


def absorb_rightly(model: Any, machine: Machine) -> None:
    """On a built model, so that no other imports DeepSeek's code."""
    if machine.is_rocm and absorbing(model):
        _replace_products()
    for loader in loaders_of(model):
        attentions = [part for part in absorbing(loader) if formats_of(part.kv_b_proj)]
        loader.post_load_weights = partial(_post_load_weights, loader.post_load_weights, attentions)

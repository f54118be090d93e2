"""Makes a KV pool give back what was written to it, under any attention backend and with any hook turned off."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_model
from torch import Tensor

from ..layers.base import AFTER, AROUND, Hook
from ..layers.checkpoint.choice import headers_in
from ..utils.layout import FP8_DTYPES

Scale = Tensor | float | None


def widen_an_unscaled_cache(model: Any) -> None:
    """SGLang would round to FP8 even where the scales cannot be had. Qwen3 and GLM make no room for them."""
    config = getattr(model, "quant_config", None)
    if not getattr(config, "kv_cache_quant_algo", None):
        return
    has_room = all(layer.k_scale is not None for layer in model.modules() if isinstance(layer, RadixAttention))
    is_compressed_tensors, headers = hasattr(config, "kv_cache_scheme"), headers_in(config)
    # Other formats may mean a scale of 1 by storing none.
    is_absent = is_compressed_tensors and headers and not any("k_scale" in parts for parts in headers.layers.values())
    if not has_room or is_absent:
        setattr(config, "kv_cache_scheme" if is_compressed_tensors else "kv_cache_quant_algo", None)


def settle_scales(result: None, runner: Any) -> None:
    """Follows `configure_kv_cache_dtype`. SGLang scales every read of a pool, but a write only if it is a cast."""
    is_wide = runner.kv_cache_dtype.itemsize > 1
    if not is_wide and get_model().load_format == "dummy":
        return  # The real scales are yet to come, with the weights.
    for layer in runner.model.modules():
        if not isinstance(layer, RadixAttention) or layer.k_scale is None:
            continue
        for name in ("k_scale", "v_scale"):
            scale = getattr(layer, name)
            if is_wide:
                scale.data.fill_(1)
                setattr(layer, f"{name}_float", 1.0)
            # A weight update must leave them be: captured graphs hold the read's scale as a constant.
            scale.weight_loader = lambda *args, **kwargs: None
        layer.quant_method = None


def _casts_to_fp8(pool: Any) -> bool:
    """The layouts named here find a scale for each block by themselves."""
    by_blocks = ("is_quantized_kv_cache", "is_mxfp8", "dsa_kv_cache_store_fp8")
    return pool.dtype in FP8_DTYPES and not any(getattr(pool, name, False) for name in by_blocks)


def _in_range(x: Any, pool: Any, scale: Scale = None) -> Any:
    """Past its largest value, torch's cast to FP8 gives NaN or infinity."""
    if x is None or x.dtype in FP8_DTYPES or not _casts_to_fp8(pool):
        return x
    return (x if scale is None else x / scale).clamp(torch.finfo(pool.dtype).min, torch.finfo(pool.dtype).max)


def write_heads(
    stock: Callable[..., None], pool: Any, layer: Any, loc_info: Any, cache_k: Tensor, cache_v: Tensor,
    k_scale: Scale = None, v_scale: Scale = None, *args: Any, **kwargs: Any,
) -> None:  # fmt: skip
    if _casts_to_fp8(pool):
        cache_k, cache_v = _in_range(cache_k, pool, k_scale), _in_range(cache_v, pool, v_scale)
        k_scale = v_scale = None
    stock(pool, layer, loc_info, cache_k, cache_v, k_scale, v_scale, *args, **kwargs)


def write_latent(
    stock: Callable[..., None], pool: Any, layer: Any, loc_info: Any, cache_k: Tensor, *args: Any, **kwargs: Any
) -> None:
    stock(pool, layer, loc_info, _in_range(cache_k, pool), *args, **kwargs)


def write_latent_parts(
    stock: Callable[..., None], pool: Any, layer: Any, loc_info: Any, cache_k_nope: Tensor, cache_k_rope: Tensor | None,
    *args: Any, **kwargs: Any,
) -> None:  # fmt: skip
    stock(pool, layer, loc_info, _in_range(cache_k_nope, pool), _in_range(cache_k_rope, pool), *args, **kwargs)


_CACHE = "sglang.srt.mem_cache"
_HEAD_POOLS = (f"{_CACHE}.memory_pool.MHATokenToKVPool", f"{_CACHE}.kv.layout.mha.MHAView")
_LATENT_POOLS = (f"{_CACHE}.memory_pool.MLATokenToKVPool", f"{_CACHE}.kv.layout.mla.MLAView")
HOOKS = [
    Hook("sglang.srt.model_executor.model_runner.ModelRunner.configure_kv_cache_dtype", AFTER, settle_scales),
    *(Hook(f"{pool}.set_kv_buffer", AROUND, write_heads) for pool in _HEAD_POOLS),
    *(Hook(f"{pool}.set_kv_buffer", AROUND, write_latent) for pool in _LATENT_POOLS),
    *(Hook(f"{pool}.set_mla_kv_buffer", AROUND, write_latent_parts) for pool in _LATENT_POOLS),
]

"""Keeps the KV cache in 16 bits where a checkpoint asks for FP8, but its scales cannot be had."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from .choice import headers_in


def widen_an_unscaled_cache(model: Any) -> None:
    """Qwen3 and GLM make no room for the scales, and SGLang would round to FP8 all the same."""
    config = getattr(model, "quant_config", None)
    if not getattr(config, "kv_cache_quant_algo", None):
        return
    has_room = all(layer.k_scale is not None for layer in model.modules() if isinstance(layer, RadixAttention))
    is_compressed_tensors, headers = hasattr(config, "kv_cache_scheme"), headers_in(config)
    # Other formats may mean a scale of 1 by storing none.
    is_absent = is_compressed_tensors and headers and not any("k_scale" in parts for parts in headers.layers.values())
    if not has_room or is_absent:
        setattr(config, "kv_cache_scheme" if is_compressed_tensors else "kv_cache_quant_algo", None)

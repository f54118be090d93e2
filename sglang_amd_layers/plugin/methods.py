"""Admits the quantization methods that SGLang knows only on other platforms, since our integer layers read them."""

from collections.abc import Callable
from typing import Any

from ..layers.override import AROUND, Hook


def add_gptq() -> None:
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS, GPTQConfig

    QUANTIZATION_METHODS.setdefault("gptq", GPTQConfig)


def _verify_quantization(stock: Callable[[Any], None], config: Any) -> None:
    add_gptq()
    try:
        stock(config)
    except ValueError as error:
        # This is the last of its checks.
        if config.quantization != "w8a8_int8" or "not supported in ROCm" not in str(error):
            raise


HOOK = Hook("sglang.srt.configs.model_config.ModelConfig._verify_quantization", AROUND, _verify_quantization)

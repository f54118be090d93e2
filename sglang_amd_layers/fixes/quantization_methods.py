"""Admits the quantization methods that SGLang knows only on other platforms, since our layers read them."""

from collections.abc import Callable
from typing import Any

from ..hardware.machine import Machine
from ..layers.base import AROUND, Hook
from ..settings import settings


def admit(machine: Machine) -> None:
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS, GPTQConfig

    from ..layers.quantization.mxfp4_config import Mxfp4Config

    for hook, name, config in (("int", "gptq", GPTQConfig), ("experts", "mxfp4", Mxfp4Config)):
        if hook in settings().hooks and machine.target.family != "NVIDIA":
            QUANTIZATION_METHODS.setdefault(name, config)


def _verify_quantization(stock: Callable[[Any], None], config: Any) -> None:
    admit(Machine.detect())
    try:
        stock(config)
    except ValueError as error:
        # This is the last of its checks.
        is_ours = config.quantization == "w8a8_int8" and "int" in settings().hooks
        if not is_ours or "not supported in ROCm" not in str(error):
            raise


HOOK = Hook("sglang.srt.configs.model_config.ModelConfig._verify_quantization", AROUND, _verify_quantization)

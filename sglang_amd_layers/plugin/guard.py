"""Stops a process that asked for the plugin from building a model without its hooks."""

from functools import cache
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..settings import ENABLE, FLAG

# Every model has one of these. Some of SGLang's other layers are built as it is imported.
_LAYERS = {f"sglang.srt.layers.{name}" for name in ("linear", "layernorm", "vocab_parallel_embedding")}


def _stop_at_a_stock_layer(module: Module, name: str, parameter: Any) -> None:
    if any(kind.__module__ in _LAYERS for kind in type(module).__mro__):
        raise SystemExit(
            f"{FLAG}: this process builds SGLang's {type(module).__name__} without the plugin's hooks, so it would run "
            f"stock layers. Use `sglang.Engine` or the server, or unset {ENABLE} to run stock SGLang."
        )


@cache
def guard() -> Any:
    """Stops the process if it builds a layer. `guard().remove()` ends that for good."""
    return register_module_parameter_registration_hook(_stop_at_a_stock_layer)

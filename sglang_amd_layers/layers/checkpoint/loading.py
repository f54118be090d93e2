"""Stands around SGLang's loading of a checkpoint, at a start and at an update from disk."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ...errors import UserError
from ...settings import SKIP_AUDIT, switch
from ..base import AROUND, Hook
from .audit import Audit
from .dequantize import Weights, dequantizing
from .repairs import loading_what_models_miss

_configs: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
_running: list[Audit] = []


def expect(model: Any, model_config: Any, load_config: Any, quant_config: Any = None) -> None:
    """Follows `_initialize_model`."""
    _configs[model] = model_config, quant_config


def _load(
    stock: Callable[..., None], model: Any, weights: Weights, target_device: Any, *, validate_complete: bool = True
) -> None:
    if model not in _configs:  # A loader of the user's own has built it.
        return stock(model, weights, target_device, validate_complete=validate_complete)
    config, quant_config = _configs[model]
    weights = dequantizing(weights, model, quant_config, config.dtype)
    # An update may name the weights that it changes.
    if switch(SKIP_AUDIT) or not validate_complete:
        return stock(
            model, loading_what_models_miss(weights, model), target_device, validate_complete=validate_complete
        )
    audit = Audit(model, config)
    _running.append(audit)
    try:
        with audit.ledger.watching(model):
            stock(model, loading_what_models_miss(audit.following(weights), model), target_device)
    except Exception as error:
        if named := audit.failure(error):
            raise named from error
        raise
    finally:
        _running.pop()
    if findings := list(audit.findings()):
        raise UserError(" ".join([f"{config.model_path} cannot be served as it is stored.", *findings]))


def _load_by_default(stock: Callable[[Tensor, Tensor], None], param: Tensor, loaded_weight: Tensor) -> None:
    """Stands for the loader of every parameter that has none of its own."""
    if _running:
        _running[-1].ledger.call(stock, param, loaded_weight, None)
    else:
        stock(param, loaded_weight)


HOOKS = [
    Hook("sglang.srt.model_loader.loader.DefaultModelLoader.load_weights_only", AROUND, _load),
    Hook("sglang.srt.model_loader.weight_utils.default_weight_loader", AROUND, _load_by_default),
]

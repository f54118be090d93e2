"""Stops a start unless the model holds exactly what its checkpoint does."""

import logging
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from ...errors import UserError, one_line
from ...settings import switch
from ..override import AROUND, Hook
from . import shapes, slots
from .choice import headers_in
from .dequantize import Weights, dequantizing, loading_the_head
from .harmless import Harmless, kept_of
from .ledger import Ledger
from .names import TOWER, section_of
from .repairs import with_zero_key_biases

logger = logging.getLogger(__name__)

SKIP_AUDIT = "SGLANG_AMD_LAYERS_SKIP_AUDIT"
_AGAIN = "Download the checkpoint again, and check that its config.json belongs to these weights."
_SHOWN = 3
# In MXFP4's scales, which are bare exponents.
_NAN_BYTE = 255


class _Configs(NamedTuple):
    model: Any
    quantization: Any


_built: WeakKeyDictionary[Any, _Configs] = WeakKeyDictionary()
_running: list[Ledger] = []


def expect(model: Any, model_config: Any, load_config: Any, quant_config: Any = None) -> None:
    """Follows `_initialize_model`."""
    _built[model] = _Configs(model_config, quant_config)


def _has_no_number(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.uint8:
        return tensor.max() == _NAN_BYTE
    extremes = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
    return ~(extremes.min.isfinite() & extremes.max.isfinite())


class _Audit:
    def __init__(self, model: Any, config: Any) -> None:
        self.model, self.config, self.ledger = model, config, Ledger()
        # Now, because a model may repack a layer before its `load_weights` returns.
        self.slots = slots.slots_of(model)
        self.kept: dict[str, Tensor] = {}

    def keeping(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            if (kept := kept_of(name, tensor)) is not None:
                self.kept[name] = kept
            yield name, tensor

    def _misshapen(self, slot: slots.Slot, load: Any) -> str | None:
        if not load.names:
            return None
        why = shapes.problem(slot.layer, slot.name, slot.tensor, load, self.ledger.shapes[load.names[0]])
        return why and f"{' with '.join(load.names)} {why}"

    def misshapen(self) -> Iterator[str]:
        for slot in (slot for slot in self.slots if slot.tensor.numel()):
            # Experts come by the thousand, in a few shapes.
            distinct = {(load.shape, load.dtype, load.shard): load for load in self.ledger.loads_of(slot.tensor)}
            yield from filter(None, (self._misshapen(slot, load) for load in distinct.values()))

    def twice(self) -> Iterator[str]:
        for slot in (slot for slot in self.slots if isinstance(slot.layer, (LinearBase, FusedMoE))):
            first: dict[Any, tuple[str, ...]] = {}
            for load in (load for load in self.ledger.loads_of(slot.tensor) if load.shape and load.names):
                for shard in shapes.shards_in(load, slot.layer) if slots.is_codes(slot) else ():
                    if first.setdefault((load.expert, shard), load.names) != load.names:
                        yield f"{first[load.expert, shard][0]} and {load.names[0]}"

    def unfilled(self, harmless: Harmless) -> Iterator[str]:
        loads = {slot.path: self.ledger.loads_of(slot.tensor) for slot in self.slots}
        filled = {(type(slot.layer), slot.name) for slot in self.slots if loads[slot.path]}
        quantized = {
            slot.owner for slot in self.slots if slots.is_codes(slot)
            and any(load.dtype and (load.dtype.itemsize == 1 or not load.dtype.is_floating_point) for load in loads[slot.path][:1])
        }  # fmt: skip
        for slot in self.slots:
            needed = slots.is_needed(slot, slot.owner in quantized)
            if needed is None:
                needed = (type(slot.layer), slot.name) in filled
            for name, shard in (
                slots.missing(slot, loads[slot.path]) if needed and slot.tensor.numel() + bool(loads[slot.path]) else ()
            ):
                if not harmless.may_stay_unfilled(slot.path, slot.layer, slot.parent, shard):
                    yield name

    def unread(self, harmless: Harmless) -> Iterator[str]:
        unread = (name for name in self.ledger.shapes if name not in self.ledger.read)
        return (name for name in unread if not harmless.may_stay_unread(name))

    def not_finite(self) -> Iterator[str]:
        """Scales, norms and biases. Each parameter is read once, on its device, and its sources only if it fails."""
        for slot in self.slots:
            tensor, is_scale = slot.tensor.data, "scale" in slot.name
            is_numbers = tensor.is_floating_point() or (is_scale and tensor.dtype == torch.uint8)
            if not is_numbers or not (is_scale or (tensor.dim() < 2 and not slot.is_buffer)):
                continue
            # A layer that has been repacked leaves nothing here, and padding may hold anything.
            if tensor.is_meta or not tensor.numel() or _has_no_number(tensor):
                for name in (name for load in self.ledger.loads_of(slot.tensor) for name in load.names):
                    if (
                        name in self.kept
                        and self.kept[name].numel()
                        and _has_no_number(self.kept[name].to(tensor.dtype))
                    ):
                        yield name

    def failure(self, error: Exception) -> UserError | None:
        """Names the tensor at which SGLang's own code, or a layer of ours, gave up."""
        param, load = vars(error).get("load", (None, None))
        name = " with ".join(load.names) if load and load.names else self.ledger.latest
        if (
            not name
            or isinstance(error, (torch.OutOfMemoryError, OSError))
            or (isinstance(error, UserError) and not load)
        ):
            return None
        if isinstance(error, UserError):
            return UserError(f"{name}: {error}")
        if isinstance(error, KeyError):
            return UserError(f"The model has no place for {name}. {_AGAIN}")
        slot = next((slot for slot in self.slots if slot.tensor is param), None)
        shape = tuple(self.ledger.shapes.get(name, ()))
        why = slot and self._misshapen(slot, load)
        return UserError(
            f"{why or f'{name}, of the shape {shape}, does not fit the model ({one_line(error)})'}. {_AGAIN}"
        )

    def _fix_for_unfilled(self, name: str) -> str:
        if self.config.is_draft_model:
            return "A draft needs them all. Use a checkpoint that has its draft's or MTP weights, or leave speculation out."
        if section_of(name) == TOWER:
            return f"""{_AGAIN} For text alone, pass --json-model-override-args '{{"language_model_only": true}}'."""
        return _AGAIN

    def findings(self) -> Iterator[str]:
        harmless = Harmless(self.model, self.config, self.kept, self.ledger.read)
        if names := _first(self.misshapen()):
            yield f"{'; '.join(names)}. {_AGAIN}"
        unfilled, unread = _first(self.unfilled(harmless)), _first(self.unread(harmless))
        if unfilled:
            yield f"The checkpoint gives the model no {', '.join(unfilled)}."
        if unread:
            yield f"Nothing in the model reads {', '.join(unread)}."
        if unfilled or unread:
            yield self._fix_for_unfilled(unfilled[0]) if unfilled else _fix_for_unread(unread[0])
        if names := _first(self.twice()):
            yield f"One weight is stored twice, as {names[0]}. Remove the one that does not belong."
        if names := _first(self.not_finite()):
            yield f"There is a NaN or an infinity in {', '.join(names)}. Download or quantize the model again."


def _fix_for_unread(name: str) -> str:
    if name.endswith(("k_scale", "v_scale", "output_scale")):
        return "SGLang would scale this model's KV cache wrongly. Pass --kv-cache-dtype bf16, or leave that flag out."
    if "lm_head" in name:
        return "If the head differs from the embedding, set tie_word_embeddings to false in config.json."
    return _AGAIN


def _first(found: Iterator[str]) -> list[str]:
    names = list(dict.fromkeys(islice(found, 10_000)))
    return names[:_SHOWN] + [f"and {len(names) - _SHOWN} more"] * (len(names) > _SHOWN)


def _load(stock: Callable[..., None], model: Any, weights: Weights, *args: Any, **kwargs: Any) -> None:
    if model not in _built:
        return stock(model, weights, *args, **kwargs)
    config, quantization = _built[model]
    weights = dequantizing(with_zero_key_biases(weights, config), model, quantization, config.dtype)
    # An update may name the weights that it changes.
    if switch(SKIP_AUDIT) or not kwargs.get("validate_complete", True):
        return stock(model, loading_the_head(weights, model), *args, **kwargs)
    audit = _Audit(model, config)
    _running.append(audit.ledger)
    try:
        with audit.ledger.watching(model):
            stock(model, loading_the_head(audit.ledger.naming(audit.keeping(weights)), model), *args, **kwargs)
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
    return _running[-1].call(stock, param, loaded_weight) if _running else stock(param, loaded_weight)


HOOKS = [
    Hook("sglang.srt.model_loader.loader.DefaultModelLoader.load_weights_only", AROUND, _load),
    Hook("sglang.srt.model_loader.weight_utils.default_weight_loader", AROUND, _load_by_default),
]

"""Finds where a loaded model differs from its checkpoint, and says so in the checkpoint's names."""

import math
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError, one_line
from . import shapes
from .dequantize import Weights
from .harmless import Harmless, are_alike, are_left_over, kept_of
from .ledger import Ledger, Load
from .names import TOWER, section_of
from .slots import Slot, slots_of

_AGAIN = "Download the checkpoint again, and check that its config.json belongs to these weights."
_SHOWN = 3
# In MXFP4's scales, which are bare exponents.
_NAN_BYTE = 255


def _holds_scales_or_a_vector(slot: Slot) -> bool:
    if slot.tensor.is_floating_point():
        return "scale" in slot.name or (len(slot.shape) < 2 and not slot.is_buffer)
    return "scale" in slot.name and slot.tensor.dtype == torch.uint8


def _as_floats(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.uint8:
        return torch.where(tensor.max() == _NAN_BYTE, torch.nan, 0)
    return tensor.float() if tensor.itemsize == 1 else tensor


def _are_finite(tensors: list[Tensor]) -> list[bool]:
    """With one wait for the device, if they are all on it."""
    largest = list(torch._foreach_norm(list(map(_as_floats, tensors)), torch.inf)) if tensors else []
    if len({one.device for one in largest}) == 1:
        largest = torch.stack(largest).tolist()
    # On the host, since a kernel's first launch takes milliseconds.
    return list(map(math.isfinite, largest))


def _listed(found: Iterable[str], separator: str = ", ") -> str:
    """One of each kind comes first, so that many layers' norms do not hide a missing head."""
    names = list(dict.fromkeys(found))
    kinds = {tuple(name.split(".")[-2:]): name for name in reversed(names)}
    firsts = set(kinds.values())
    names.sort(key=lambda name: name not in firsts)
    return separator.join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)


def _fix_for_unread(name: str) -> str:
    if name.endswith(("k_scale", "v_scale", "output_scale")):
        return "SGLang would scale this model's KV cache wrongly. Pass --kv-cache-dtype bf16, or leave that flag out."
    if "lm_head" in name:
        return "If the head differs from the embedding, set tie_word_embeddings to false in config.json."
    return _AGAIN


class Audit:
    def __init__(self, model: Any, config: Any) -> None:
        """`config` is SGLang's ModelConfig."""
        self.model, self.config, self.ledger = model, config, Ledger()
        # Now, because a model may repack a layer before its `load_weights` returns.
        self.slots = slots_of(model)
        self.kept: dict[str, Tensor] = {}

    def following(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            if (kept := kept_of(name, tensor)) is not None:
                self.kept[name] = kept
            yield name, self.ledger.enter(name, tensor)
        self.ledger.latest = ""

    def _loads(self, slot: Slot) -> list[Load]:
        return self.ledger.loads_of(slot.tensor)

    def _misshapen(self, slot: Slot, load: Load) -> str | None:
        why = load.names and shapes.problem(slot, load, self.ledger.shapes[load.names[0]])
        return f"{' with '.join(load.names)} {why}" if why else None

    def misshapen(self) -> Iterator[str]:
        for slot in (slot for slot in self.slots if 0 not in slot.shape):
            # Experts come by the thousand, in a few shapes.
            distinct = {(load.shape, load.dtype, load.shard): load for load in self._loads(slot)}
            yield from filter(None, (self._misshapen(slot, load) for load in distinct.values()))

    def twice(self) -> Iterator[str]:
        """Of what went through a parameter's loader. A model that writes a parameter itself may do so in parts."""
        for slot in (slot for slot in self.slots if not slot.is_buffer):
            first: dict[Any, tuple[str, ...]] = {}
            for load in (load for load in self.ledger.loader_calls(slot.tensor) if load.names):
                for shard in slot.shards_in(load):
                    earlier = first.setdefault((load.expert, shard), load.names)
                    if earlier != load.names and not are_alike(self.kept.get(earlier[0]), self.kept.get(load.names[0])):
                        yield f"{earlier[0]} and {load.names[0]}"

    def unfilled(self, harmless: Harmless) -> Iterator[tuple[Slot, str]]:
        filled = [slot for slot in self.slots if self._loads(slot)]
        kinds = {(type(slot.layer), slot.name) for slot in filled}
        quantized = {slot.owner for slot in filled if slot.is_codes and self._loads(slot)[0].is_quantized}
        for slot in self.slots:
            if slot.is_needed(slot.owner in quantized, is_filled_elsewhere=(type(slot.layer), slot.name) in kinds):
                missing = slot.missing(self._loads(slot))
                yield from ((slot, name) for name, shard in missing if not harmless.may_stay_unfilled(slot, shard))

    def not_finite(self) -> Iterator[str]:
        """Scales, norms and biases. The parameters are read on their device, and their sources only if they fail."""
        slots = [slot for slot in self.slots if _holds_scales_or_a_vector(slot)]
        # A layer that has been repacked leaves nothing to read, and padding may hold anything.
        readable = [slot for slot in slots if slot.tensor.numel() and not slot.tensor.is_meta]
        sound = set(compress(readable, _are_finite([slot.tensor.data for slot in readable])))
        for slot in (slot for slot in slots if slot not in sound):
            names = [
                name
                for load in self._loads(slot)
                for name in load.names
                if name in self.kept and self.kept[name].numel()
            ]
            dtype = slot.tensor.dtype if slot.tensor.numel() else torch.float32
            finite = _are_finite([self.kept[name].to(dtype) for name in names])
            yield from (name for name, is_finite in zip(names, finite, strict=True) if not is_finite)

    def failure(self, error: Exception) -> UserError | None:
        """Names the tensor at which SGLang's own code, or a layer of ours, gave up. None if no tensor is to blame."""
        param, load = vars(error).get("load", (None, None))
        name = " with ".join(load.names) if load and load.names else self.ledger.latest
        if not name or isinstance(error, (torch.OutOfMemoryError, MemoryError, OSError)):
            return None
        if isinstance(error, UserError):
            return UserError(f"{name}: {error}") if load else None
        if isinstance(error, KeyError):
            return UserError(f"The model has no place for {name}. {_AGAIN}")
        why = next((self._misshapen(slot, load) for slot in self.slots if slot.tensor is param), None)
        return UserError(f"{why or f'{name} does not fit the model ({one_line(error)})'}. {_AGAIN}")

    def _fix_for_unfilled(self, name: str) -> str:
        if self.config.is_draft_model:
            return "Use a checkpoint that has its draft's or MTP weights, or leave speculation out."
        if section_of(name) == TOWER:
            return f"{_AGAIN} To serve text alone, pass --disable-multimodal."
        return _AGAIN

    def findings(self) -> Iterator[str]:
        if misshapen := _listed(self.misshapen(), "; "):
            yield f"{misshapen}. {_AGAIN}"
        stored, read = self.ledger.shapes, self.ledger.read
        harmless = Harmless(self.model, self.config, self.kept, read)
        unread = [name for name in stored if name not in read and not harmless.may_stay_unread(name)]
        unfilled, filled = list(self.unfilled(harmless)), [slot for slot in self.slots if self._loads(slot)]
        if unfilled and not unread and are_left_over([slot for slot, _ in unfilled], filled, read, self.config):
            unfilled = []
        if unfilled:
            yield f"The checkpoint gives the model no {_listed(name for _, name in unfilled)}."
        if unread:
            yield f"Nothing in the model reads {_listed(unread)}."
        if unfilled or unread:
            yield self._fix_for_unfilled(unfilled[0][1]) if unfilled else _fix_for_unread(unread[0])
        # An MTP draft is offered its target's embedding as well as its own.
        if not harmless.shares_the_targets and (twice := next(self.twice(), None)):
            yield f"One weight is stored twice, as {twice}. Remove the one that does not belong."
        if not_finite := _listed(self.not_finite()):
            yield f"There is a NaN or an infinity in {not_finite}. Download or quantize the model again."

"""Notes where each of a checkpoint's tensors goes, whatever a model's `load_weights` does with it.

A stored tensor carries its name through the model's own code, as a tensor subclass. The journey ends at a parameter's
`weight_loader`, which is given a plain tensor again, or at a copy into some other tensor.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from torch import Tensor
from torch.utils._pytree import tree_leaves

Names = tuple[str, ...]
Place = tuple[Any, int | None]
"""(shard, expert)"""
_READS = (
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.__setitem__,
    Tensor.equal,
    torch.equal,
)


class Load(NamedTuple):
    """One write to a parameter."""

    names: Names
    """Of the stored tensors that it was made from."""
    shape: torch.Size | None = None
    """Of what the parameter's loader was given. None if the model shaped it to the parameter itself."""
    dtype: torch.dtype | None = None
    shard: Any = None
    expert: int | None = None

    @property
    def is_quantized(self) -> bool:
        return self.dtype is not None and (self.dtype.itemsize == 1 or not self.dtype.is_floating_point)


class _Named(Tensor):
    stored_names: Names
    ledger: "Ledger"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if isinstance(result, (Tensor, tuple, list)) or function in _READS:
                inputs = [one for one in tree_leaves((args, kwargs)) if type(one) is cls]
                if inputs:
                    names = tuple(dict.fromkeys(name for one in inputs for name in one.stored_names))
                    inputs[0].ledger.follow(function, args[0] if args else None, names, result)
        return result


def _place_in_a_linear_layer(loaded_shard_id: Any = None, *rest: Any, shard_id: Any = None, **_: Any) -> Place:
    return shard_id if loaded_shard_id is None else loaded_shard_id, None


def _place_elsewhere(*args: Any, **kwargs: Any) -> Place:
    """A model's own loader may say it in any way."""
    return repr((args, kwargs)) if args or kwargs else None, None


def _place_among_experts(
    weight_name: Any = None, shard_id: Any = None, expert_id: Any = None, *rest: Any, **_: Any
) -> Place:
    return shard_id, expert_id


_PLACES: list[tuple[type, Callable[..., Place]]] = [
    (LinearBase, _place_in_a_linear_layer),
    (FusedMoE, _place_among_experts),
]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _own_tensors(model: Any) -> Iterator[Tensor]:
    for module in model.modules():
        held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        yield from (one for one in held if isinstance(one, Tensor) and not torch.nn.parameter.is_lazy(one))


class _Thread(threading.local):
    is_in_a_loader = False


class Ledger:
    def __init__(self) -> None:
        self.shapes: dict[str, torch.Size] = {}
        """Of every stored tensor."""
        self.read: set[str] = set()
        self.latest = ""
        """The tensor that the model has in hand."""
        self._loads: dict[int, list[Load]] = {}
        self._thread = _Thread()
        self._written: dict[int, list[Load]] = defaultdict(list)
        self._named: list[weakref.ref[Tensor]] = []
        self._addresses: dict[int, Names] = {}

    def loader_calls(self, tensor: Tensor) -> list[Load]:
        return self._loads.get(id(tensor), [])

    def loads_of(self, tensor: Tensor) -> list[Load]:
        return self.loader_calls(tensor) or self._written.get(_storage(tensor), [])

    def _name(self, tensor: Any, names: Names) -> None:
        self._addresses[tensor.data_ptr()] = names
        self._named.append(weakref.ref(tensor))
        tensor.stored_names, tensor.ledger, tensor.__class__ = names, self, _Named

    def enter(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor to hand to the model."""
        # A pickled checkpoint may hold parameters, or one tensor under two names.
        if type(tensor) is not Tensor:
            with torch._C.DisableTorchFunctionSubclass():
                tensor = tensor.detach()
        self.shapes[name], self.latest = tensor.shape, name
        self._name(tensor, (name,))
        return tensor

    def _note_write(self, target: Tensor, names: Names) -> None:
        self.read.update(names)
        self._written[_storage(target)].append(Load(names))

    def follow(self, function: Any, first: Any, names: Names, result: Any) -> None:
        is_in_place = function is Tensor.__setitem__ or result is first
        if is_in_place and type(first) is _Named:
            first.stored_names = names
        elif is_in_place:
            self._note_write(first, names)
        elif function in _READS:
            self.read.update(names)
        else:
            for one in tree_leaves(result):
                if type(one) is Tensor:
                    self._name(one, names)

    def call(
        self, loader: Callable[..., Any], param: Tensor, loaded: Tensor, place: Place | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a parameter's loader. If that fails, the error's `load` says at what: it may be on another thread.

        With no `place`, the loader takes exactly the parameter's shape, so the model has cut this rank's part itself.
        """
        if self._thread.is_in_a_loader:  # One may call another, with a part of its tensor.
            return loader(param, loaded, *args, **kwargs)
        kind, names = type(loaded), getattr(loaded, "stored_names", ())
        if kind is _Named:
            # Far cheaper than a plain view, and experts come by the ten thousand.
            loaded.__class__ = Tensor
        load = Load(names, loaded.shape, loaded.dtype, *place) if place else Load(names)
        self._thread.is_in_a_loader = True
        try:
            result = loader(param, loaded, *args, **kwargs)
        except Exception as error:
            vars(error)["load"] = param, load
            raise
        finally:
            self._thread.is_in_a_loader, loaded.__class__ = False, kind
        self.read.update(names)
        if id(param) in self._loads:
            self._loads[id(param)].append(load)
        else:  # A buffer, or a view of a parameter.
            self._note_write(param, names)
        return result

    def _noting(self, stock: Callable[..., Any], place_of: Callable[..., Place]) -> Callable[..., Any]:
        @wraps(stock)
        def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            return self.call(stock, param, loaded_weight, place_of(*args, **kwargs), *args, **kwargs)

        return load

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        # Holding each tensor keeps its id from being reused.
        before, loaders = {id(one): (one, one.data_ptr()) for one in _own_tensors(model)}, []
        for module in model.modules():
            place_of = next((place for kind, place in _PLACES if isinstance(module, kind)), _place_elsewhere)
            for param in (param for param in module.parameters(recurse=False) if id(param) not in self._loads):
                self._loads[id(param)] = []
                key = "_weight_loader" if "_weight_loader" in vars(param) else "weight_loader"
                if stock := vars(param).get(key):
                    loaders.append((param, key, stock))
                    vars(param)[key] = self._noting(stock, place_of)
        try:
            yield
        finally:
            for param, key, stock in loaders:
                vars(param)[key] = stock
            for tensor in (tensor for reference in self._named if (tensor := reference()) is not None):
                tensor.__class__ = Tensor
                for attribute in ("stored_names", "ledger"):
                    vars(tensor).pop(attribute, None)
        # A model may keep a stored tensor as it is, in place of copying it.
        for tensor in _own_tensors(model):
            is_new = id(tensor) not in before or before[id(tensor)][1] != tensor.data_ptr()
            if is_new and tensor.numel():
                self._note_write(tensor, self._addresses.get(tensor.data_ptr(), ()))

"""What each file that takes over a part of SGLang declares: its hooks, and the sites that it finds in a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.plugins.hook_registry import HookType

from ..hardware.machine import Machine
from ..models.sites import Site
from ..utils.layout import dtype_name

LAYERS = "sglang.srt.layers"
REPLACE, AROUND, AFTER = HookType.REPLACE, HookType.AROUND, HookType.AFTER


class Hook(NamedTuple):
    target: str
    kind: Any
    replacement: Callable[..., Any]


class Placed(NamedTuple):
    name: str
    """What its parent calls it."""
    module: Any
    parent: Any
    in_tower: bool
    """Whether it serves images or sound, which a text prompt does not reach."""

    @property
    def label(self) -> str:
        return f"encoder {self.name}" if self.in_tower else self.name


@dataclass(frozen=True)
class Built:
    """A model as SGLang built it: loaded in a server, or on the meta device."""

    model: Any
    config: Any
    """SGLang's ModelConfig."""
    machine: Machine
    kv_dtype: torch.dtype
    runner: Any = None
    """In a server, once it has a KV pool and an attention backend."""

    @property
    def dtype(self) -> str:
        return dtype_name(self.config.dtype)

    @property
    def is_mla(self) -> bool:
        return self.config.attention_arch.name == "MLA"

    def modules(self, kind: Any = torch.nn.Module) -> Iterator[Placed]:
        """Those of the language model come first."""
        by_path = dict(self.model.named_modules())
        found = []
        for path, module in by_path.items():
            if path and isinstance(module, kind):
                # LoRA keeps the layer that it wraps under this name.
                parent, _, name = path.removesuffix(".base_layer").rpartition(".")
                in_tower = any(word in parent for word in ("vision", "visual", "audio", "multi_modal"))
                found.append(Placed(name, module, by_path[parent], in_tower))
        return iter(sorted(found, key=lambda placed: placed.in_tower))


def child_of(parent: Any, kind: Any) -> Any:
    children = (getattr(child, "base_layer", child) for child in parent.children())
    return next((child for child in children if isinstance(child, kind)), None)


@dataclass(frozen=True)
class Override:
    name: str
    """Its switch, one of `settings.HOOKS`."""
    sites: Callable[[Built], Iterable[Site]]
    """Also asked when the switch is off, of a model that is made of SGLang's own classes."""
    hooks: Callable[[Machine], Iterable[Hook]] = lambda machine: ()
    adapt: Callable[[Any, Machine], None] = lambda model, machine: None
    """Changes a server's model once it is built, before its weights are read."""

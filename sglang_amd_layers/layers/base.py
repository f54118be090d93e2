"""What each file that takes over a part of SGLang declares: its hooks, and the sites that it finds in a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.plugins.hook_registry import HookType

from ..hardware.machine import Machine
from ..models.sites import Site
from ..utils.layout import dtype_name

if TYPE_CHECKING:
    # A process that only hooks a request's handling is spared importing the kernels.
    from ..kernels.quantization.format import WeightFormat

LAYERS = "sglang.srt.layers"
REPLACE, AROUND, AFTER = HookType.REPLACE, HookType.AROUND, HookType.AFTER
QWEN3_5_DELTA_NET = "qwen3_5.Qwen3_5GatedDeltaNet"


class Hook(NamedTuple):
    target: str
    kind: Any
    replacement: Callable[..., Any]


class NamedModule(NamedTuple):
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
class BuiltModel:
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

    def modules(self, kind: Any = torch.nn.Module) -> Iterator[NamedModule]:
        """Those of the language model come first."""
        by_path = dict(self.model.named_modules())
        found = []
        for path, module in by_path.items():
            if path and isinstance(module, kind):
                # LoRA keeps the layer that it wraps under this name.
                parent, _, name = path.removesuffix(".base_layer").rpartition(".")
                in_tower = any(word in parent for word in ("vision", "visual", "audio", "multi_modal"))
                found.append(NamedModule(name, module, by_path[parent], in_tower))
        return iter(sorted(found, key=lambda named: named.in_tower))


def model_class(module: Any) -> str:
    """Such as "llama.LlamaMLP". The name alone would also match transformers' class, which SGLang can serve too."""
    return f"{type(module).__module__.removeprefix('sglang.srt.models.')}.{type(module).__name__}"


def scheme_of(layer: Any) -> Any:
    """What really holds and multiplies a layer's weight. One method, such as compressed-tensors, has many."""
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def formats_of(layer: Any) -> Sequence["WeightFormat"]:
    """Those that our reader declared for a linear layer's shards. Empty in 16 bits, and where SGLang's code runs."""
    return getattr(scheme_of(layer), "weight_formats", ())


def is_packed(layer: Any) -> bool:
    """Whether we have repacked its codes, so that none of SGLang's code can read its weight."""
    return any(format.is_packed for format in formats_of(layer))


def child_of(parent: Any, kind: Any) -> Any:
    children = (getattr(child, "base_layer", child) for child in parent.children())
    return next((child for child in children if isinstance(child, kind)), None)


@dataclass(frozen=True)
class Override:
    name: str
    """Its switch, one of `settings.HOOKS`."""
    sites: Callable[[BuiltModel], Iterable[Site]]
    """Also asked when the switch is off, of a model that is made of SGLang's own classes."""
    hooks: Callable[[Machine], Iterable[Hook]] = lambda machine: ()
    adapt: Callable[[Any, Machine], None] = lambda model, machine: None
    """Changes a server's model once it is built, before its weights are read."""

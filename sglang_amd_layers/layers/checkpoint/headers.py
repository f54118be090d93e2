"""The names, dtypes and shapes of a checkpoint's tensors, and which of its layers stand for one of SGLang's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .names import EXPERT_PROJECTIONS, parts_of, section_of


class Header(NamedTuple):
    dtype: str
    """As safetensors spells it, such as BF16."""
    shape: tuple[int, ...]


Tensors = Mapping[str, Header]
"""One layer's, by the last word of their names."""

_WIDE = ("F64", "F32", "F16", "BF16")
_QUANTIZED_PARTS = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
# SGLang's name -> others that a checkpoint may have
_ALIASES = {"proj": ("out_proj", "o_proj"), "qkv_proj": ("qkv",)}
_SHARDS = {leaf: shard for shard, name in EXPERT_PROJECTIONS.items() for leaf in (shard, name)}


def is_quantized(tensors: Tensors) -> bool:
    # A stack of experts is named after its projection. Other integers, such as a router's table, are no weights.
    weights = (header for part, header in tensors.items() if part == "weight" or "proj" in part)
    return not _QUANTIZED_PARTS.isdisjoint(tensors) or any(header.dtype not in _WIDE for header in weights)


def _key(path: str) -> tuple[str, ...]:
    """What survives SGLang's renaming: the section, the numbers and the last word."""
    # Gemma 4 wraps some of its layers, and SGLang wraps others.
    words = path.removesuffix(".linear").split(".")
    return section_of(path), *filter(str.isdigit, words), words[-1]


def _nearest(path: str, candidates: list[str]) -> str | None:
    """The one that shares the most words, if there is just one."""
    if len(candidates) < 2:
        return next(iter(candidates), None)
    words = set(path.split("."))
    (least, best), (second, _), *_ = sorted((len(words ^ set(name.split("."))), name) for name in candidates)
    return best if least < second else None


class Headers:
    def __init__(self, tensors: Mapping[str, Header], renamed: Mapping[str, str]) -> None:
        """`renamed` gives the start of a checkpoint's name for the start of a module's, where a draft changes it."""
        self.renamed = renamed
        self.layers: dict[str, dict[str, Header]] = {}
        for name, header in tensors.items():
            layer, _, part = name.rpartition(".")
            self.layers.setdefault(layer, {})[part] = header
        self.quantized_sections: set[str] = set()
        self._by_key: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._experts: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for layer, parts in self.layers.items():
            if any(len(header.shape) > 1 for header in parts.values()):
                self._index(layer, parts)

    def _index(self, layer: str, parts: Tensors) -> None:
        owner, _, leaf = layer.rpartition(".")
        stack = owner.rpartition(".")[0]
        if stack.endswith(".experts") and leaf in _SHARDS:
            is_indexed = stack in self._experts
            self._experts[stack].setdefault(_SHARDS[leaf], []).append(layer)
            if not is_indexed:
                self._by_key[_key(stack)].append(stack)
        else:
            self._by_key[_key(layer)].append(layer)
        if is_quantized(parts):
            self.quantized_sections.add(section_of(layer))

    def __deepcopy__(self, memo: Any) -> "Headers":
        """SGLang copies quantization configs whole, some once for every layer."""
        return self

    def _find(self, path: str) -> str | None:
        if path in self.layers and not self.renamed:
            return path
        for ours, theirs in self.renamed.items():
            path = theirs + path.removeprefix(ours) if path.startswith(ours) else path
        if path in self.layers:
            return path
        *place, leaf = _key(path)
        named = (self._by_key.get((*place, name)) for name in (leaf, *_ALIASES.get(leaf, ())))
        return _nearest(path, next(filter(None, named), []))

    def layers_of(self, path: str, fusions: Mapping[str, Sequence[str]]) -> list[str]:
        """Those that SGLang's layer is loaded from. Empty if they are absent, or named in a way unknown here."""
        parts = parts_of(path, fusions)
        found = [name for name in map(self._find, parts) if name]
        whole = None if found or parts == [path] else self._find(path)
        return [whole] if whole else found

    def experts_of(self, path: str) -> dict[str, list[str]]:
        """By shard. Experts that are stacked in one tensor have one name."""
        stack = self._find(path)
        if stack is None:
            return {}
        return self._experts.get(stack) or {shard: [stack] for shard in EXPERT_PROJECTIONS}

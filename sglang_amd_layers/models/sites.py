"""The calls that a model makes. Whatever describes, checks or times a model is a loop over these."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ..settings import settings

PHASES = DECODE_PHASE, PREFILL_PHASE = "decode", "prefill"
TURNED_OFF = "turned off by a setting"


@dataclass(frozen=True)
class Site:
    """One distinct call. It is plain data, so that it crosses processes."""

    layer: str
    """The name that users see, such as "qkv_proj"."""
    op: str
    """One of `routing.OPS`. Work that we have no op for, such as "experts", is always `stock`."""
    facts: dict[str, Any] = field(default_factory=dict)
    """`dtype`, perhaps `kv_dtype`, and the keywords of the op's example: sizes and options as the forward has them."""
    count: int = 1
    stock: str | None = None
    """Why SGLang's own code runs it, if it does."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Fields of the op's `Call` that a server sets and the op's public function does not."""
    phases: tuple[str, ...] = PHASES
    optional: bool = False
    """Whether a server may answer a text prompt without making this call."""
    refusal: str | None = None
    """Why nothing can run it rightly on this machine, and what would do. The model is then not served."""
    calls_aiter: bool = False
    """Whether SGLang has a call of its own to AITER for it. That serves unless a check fails it, and then ours does."""

    @property
    def digest(self) -> str:
        """Equal for sites that launch the same compiled kernels."""
        return hashlib.sha256(msgspec.json.encode([self.op, self.facts], order="sorted")).hexdigest()[:12]


def under_hook(hook: str, sites: Iterable[Site]) -> list[Site]:
    """The sites of one hook, left to SGLang if it is off."""
    return [site if hook in settings().hooks else replace(site, stock=TURNED_OFF, calls_aiter=False) for site in sites]


def merged(sites: Iterable[Site]) -> list[Site]:
    """Each distinct site once, with the number of layers that share it."""
    distinct: dict[bytes, Site] = {}
    for site in sites:
        key = msgspec.json.encode(replace(site, count=0))
        distinct[key] = replace(site, count=site.count + (distinct[key].count if key in distinct else 0))
    return list(distinct.values())

"""Every switch. They are environment variables because that is what reaches SGLang's spawned processes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import UserError, suggest

FLAG = "--amd-layers"
SPECULATE_FLAG = "--speculate"
ENABLE = "SGLANG_AMD_LAYERS"
STOCK = "SGLANG_AMD_LAYERS_STOCK"
PREFER = "SGLANG_AMD_LAYERS_PREFER"
STRICT = "SGLANG_AMD_LAYERS_STRICT"
SKIP_CHECK = "SGLANG_AMD_LAYERS_SKIP_CHECK"
SKIP_AUDIT = "SGLANG_AMD_LAYERS_SKIP_AUDIT"
SKIP_COMPARISON = "SGLANG_AMD_LAYERS_SKIP_COMPARISON"
SPECULATE = "SGLANG_AMD_LAYERS_SPECULATE"
CACHE = "SGLANG_AMD_LAYERS_CACHE"
USE_AITER = "SGLANG_USE_AITER"
API_KEY = "SGLANG_API_KEY"
ADMIN_API_KEY = "SGLANG_ADMIN_API_KEY"
# Not for users: it marks the child process that describes a model.
DESCRIBING = "SGLANG_AMD_LAYERS_DESCRIBING"

HOOKS = (
    "norm",
    "linear",
    "lm_head",
    "fp8",
    "int",
    "router",
    "experts",
    "attention",
    "qk_rope",
    "stand_ins",
    "linear_attention",
    "sampler",
    "draft",
    "step_graphs",
)
PREFERABLE = {"rms_norm": ("aiter", "flashinfer", "triton", "torch"), "linear": ("aiter", "triton", "torch")}


@dataclass(frozen=True)
class Settings:
    hooks: frozenset[str]
    prefer: Mapping[str, str]
    strict: bool
    skip_check: bool
    cache: Path


@cache
def settings() -> Settings:
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sglang_amd_layers"
    return Settings(
        hooks=_live_hooks(),
        prefer=_preferences(),
        strict=bool(switch(STRICT)),
        skip_check=bool(switch(SKIP_CHECK)),
        cache=Path(os.environ.get(CACHE) or default_cache).expanduser(),
    )


def switch(name: str) -> bool | None:
    """An on/off variable; None when it is unset."""
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return None
    if value in ("1", "true", "yes", "y", "on"):
        return True
    if value in ("0", "false", "no", "n", "off"):
        return False
    raise UserError(f"{name}={os.environ[name]!r} is neither on nor off. Set it to 1 or 0.")


def _words(name: str) -> list[str]:
    return os.environ.get(name, "").lower().replace("-", "_").replace(",", " ").split()


def _live_hooks() -> frozenset[str]:
    stock = _words(STOCK)
    for hook in stock:
        if hook not in (*HOOKS, "all"):
            raise UserError(f"{STOCK} names an unknown hook, {hook!r}. {suggest(hook, (*HOOKS, 'all'))}")
    return frozenset() if "all" in stock else frozenset(HOOKS).difference(stock)


def _preferences() -> dict[str, str]:
    valid = [f"{op}={route}" for op, routes in PREFERABLE.items() for route in routes]
    pairs = _words(PREFER)
    for pair in pairs:
        if pair not in valid:
            raise UserError(f"{PREFER} holds {pair!r}, which is no op=route pair. {suggest(pair, valid)}")
    return dict(pair.split("=") for pair in pairs)

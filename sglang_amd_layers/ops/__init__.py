"""One module per op: the facts of a call, its routes with their refusals, the default order, and its examples."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from ..kernels.hashing import hash_kernels
from ..routing.op import OPS, Op


@cache
def all_ops() -> dict[str, Op[Any]]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
    hash_kernels()
    return OPS

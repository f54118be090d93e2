"""One module per op: the facts of a call, its routes with their refusals, the default order, and its examples."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from ..kernels.hashing import hash_kernels
from ..routing import OPS, Op


@cache
def all_ops() -> dict[str, Op[Any]]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    hash_kernels()
    return OPS

"""Gives each kernel the same key to Triton's cache in every process.

Triton 3.6 and 3.7 leave a helper's global constants out of the key of whichever kernel is the first to call it. A
server launches its kernels in another order than the checks did, so it would compile some again while requests wait.
"""

import pkgutil
from importlib import import_module

import triton

from .. import kernels


def hash_kernels() -> None:
    """Call it before any launch: Triton keeps the key that it works out first. Takes about 30 ms, once."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        for function in vars(import_module(module.name)).values():
            if isinstance(function, triton.JITFunction):
                _ = function.cache_key

"""Ends a server's processes with its launcher.

SGLang's children ask to die with their parent only after their imports, which take seconds, and theirs never do.
"""

from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any

from ..layers.base import AROUND, Hook
from ..utils.processes import adopting


def _start_watched(stock: Callable[..., None], self: Any) -> None:
    # Started apart, since it must live on for a moment to remove a dead server's shared memory.
    resource_tracker.ensure_running()
    with adopting():
        stock(self)


HOOK = Hook("multiprocessing.process.BaseProcess.start", AROUND, _start_watched)

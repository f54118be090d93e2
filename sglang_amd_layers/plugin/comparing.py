"""Compares a config that the sweep has not covered while the weights load, and stops the start if it differs."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.utils import kill_process_tree

from ..agreement.result import AGREES, DIFFERS, DUE, NOT_COMPARED, Agreement
from ..hardware.machine import Machine
from ..preflight.comparison import comparing
from ..preflight.description import Description
from ..settings import FLAG, SKIP_COMPARISON, switch

logger = logging.getLogger(__name__)

# Once the weights are in.
_LONGEST_WAIT_SECONDS = 20

_child = ExitStack()
_waits: list[Callable[[float], Agreement]] = []


def _tell(found: Agreement) -> None:
    logger.log(logging.INFO if found.status == AGREES else logging.WARNING, "%s", found.sentence)


def begin(description: Description, machine: Machine) -> None:
    _child.close()
    _waits.clear()
    found = description.verdict.agreement or Agreement(NOT_COMPARED, "it could not be built without its weights")
    if found.why == DUE and not switch(SKIP_COMPARISON):
        logger.info("Comparing a miniature of this config with transformers, once, while the weights load.")
        _waits.append(_child.enter_context(comparing(description, machine)))
        _conclude_before_serving()
    else:
        _tell(found)


def _conclude(*args: Any, **kwargs: Any) -> None:
    """In the launcher, when the schedulers are ready and no request has been taken."""
    if not _waits:
        return
    with _child:
        found = _waits.pop()(_LONGEST_WAIT_SECONDS)
    if found.status == DIFFERS:
        kill_process_tree(os.getpid(), include_parent=False)
        raise SystemExit(f"{FLAG}: {found.sentence}")
    _tell(found)


@cache
def _conclude_before_serving() -> None:
    """Only now, since importing the engine would slow every other process down."""
    HookRegistry.register("sglang.srt.entrypoints.engine._wait_for_scheduler_ready", _conclude, HookType.AFTER)
    HookRegistry.apply_hooks()

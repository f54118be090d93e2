"""Child processes: hearing them, and stopping them together with everything that they started."""

import ctypes
import os
import signal
from contextlib import suppress
from typing import TextIO

import psutil

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    """For `preexec_fn`. Covers what no `finally` can: the parent being killed outright."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def private_stdout() -> TextIO:
    """For a child's replies. Libraries print as they please, so from here on all else goes to standard error."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies

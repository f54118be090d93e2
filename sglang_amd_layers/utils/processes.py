"""Child processes: hearing them, and stopping them together with everything that they started."""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import psutil

_WATCH = (sys.executable, "-P", __file__)
# By process id, since a fork inherits this.
_watchers: dict[int, tuple[str, "subprocess.Popen[bytes]"]] = {}


def unwind_on_sigterm() -> None:
    """Makes SIGTERM an exception, so that children are stopped and finished work is saved on the way out."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))


def _kill_session(leader: int) -> None:
    """A session keeps orphans, and compilers that ninja gives groups of their own. Sessions started in it go too."""
    sessions, killed = {leader}, set[int]()
    while True:
        before = len(sessions), len(killed)
        for pid in set(psutil.pids()) - killed:
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) in sessions:
                    for child in psutil.Process(pid).children(recursive=True):
                        with suppress(OSError):
                            sessions.add(os.getsid(child.pid))
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)
        if before == (len(sessions), len(killed)):
            return


@contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts a child that dies with all its descendants when the block ends, or when this process is killed outright.

    For the second, a watcher reads the child's id from a pipe, and acts when the pipe closes.
    """
    with subprocess.Popen(_WATCH, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as watcher:
        assert watcher.stdin
        pipe = watcher.stdin.fileno()
        # The child names itself, so that it is never unwatched.
        with subprocess.Popen(
            command, start_new_session=True, preexec_fn=lambda: os.write(pipe, b"%d" % os.getpid()), **options
        ) as process:
            try:
                yield process
            finally:
                _kill_session(process.pid)
                watcher.kill()


def _kill_marked(mark: str) -> None:
    """Until none is found, as one may start another meanwhile."""
    killed: set[int] = set()
    while marked := {
        process for process in psutil.process_iter(["environ"])
        if mark in (process.info["environ"] or ()) and process.pid not in killed
    }:  # fmt: skip
        for process in marked:
            killed.add(process.pid)
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def adopting() -> Iterator[None]:
    """Whatever a library starts in this block dies, with all its descendants, when this process has ended.

    They inherit a variable, by which a watcher finds them though their parents are gone.
    """
    pid = os.getpid()
    mark, watcher = _watchers.get(pid, (f"SGLANG_AMD_LAYERS_CHILD_{uuid.uuid4().hex}", None))
    if watcher is None or watcher.poll() is not None:
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        _watchers[pid] = mark, subprocess.Popen([*_WATCH, str(pid), mark], start_new_session=True, **quiet)
    # Without SPT_NOENV, a process that sets its title writes over the variables that others can see.
    added = {mark, "SPT_NOENV"} - os.environ.keys()
    os.environ.update(dict.fromkeys(added, "1"))
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def private_stdout() -> TextIO:
    """For a child's replies. Libraries print as they please, so from here on all else goes to standard error."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies


def _watch(parent: str = "", mark: str = "") -> None:
    if mark:
        # A pipe would not do here: the parent's forks would hold it open.
        while os.getppid() == int(parent):
            time.sleep(0.2)
        _kill_marked(mark)
    elif leader := sys.stdin.read():
        _kill_session(int(leader))


if __name__ == "__main__":
    _watch(*sys.argv[1:])

"""Starts an SGLang server with the plugin, and stops every process of it whatever happens."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError, printable
from ..settings import FLAG
from ..utils.processes import tethered
from ..utils.redaction import hide, secrets_in
from .client import is_ready
from .keys import split_off
from .spellings import spellings

_TAIL_LINES = 30


class ServerFailed(UserError):
    def __init__(self, what: str, log: Path) -> None:
        super().__init__(f"{what}. The end of its log, {log}:")
        self.tail = log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]

    def __str__(self) -> str:
        # Indented, so that no line of the log passes for one of ours.
        return "\n  ".join([super().__str__(), *map(printable, self.tail)])


def current_spellings(flags: Sequence[str]) -> list[str]:
    return [word for spelling in spellings(flags) for word in spelling.current if word != FLAG]


def launch_command(model: str, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "sglang.launch_server", FLAG, "--model-path", model, *current_spellings(flags)]


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError as error:
            raise UserError(f"Port {wanted} is in use. Pass another as --port, or leave the flag out.") from error
        return probe.getsockname()[1]


def _wait_until_ready(process: "subprocess.Popen[bytes]", url: str, log: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None:
        if is_ready(url):
            return
        if time.monotonic() > deadline:
            raise ServerFailed(f"The server was not ready after {seconds:.0f} s", log)
        time.sleep(0.5)
    raise ServerFailed(f"The server exited with code {process.returncode} before it was ready", log)


@contextmanager
def _log_without_secrets(log: Path, command: Sequence[str]) -> Iterator[BinaryIO]:
    """SGLang leaves them out of what it means to log, but not out of its errors."""
    with log.open("wb") as output:
        try:
            yield output
        finally:
            written = log.read_text(errors="replace")
            if (cleaned := hide(written, secrets_in([str(word) for word in command]))) != written:
                log.write_text(cleaned)


@contextmanager
def running(
    command: Sequence[str],
    log: Path,
    env: Mapping[str, str] | None = None,
    port: int = 0,
    startup_timeout: float = 1800,
) -> Iterator[str]:
    """Yields the URL of the server that `command` starts, on loopback."""
    port = free_port(port)
    url = f"http://127.0.0.1:{port}"
    keyless, keys = split_off([*command, "--host", "127.0.0.1", "--port", str(port)])
    env = {**os.environ, **(env or {}), **keys}
    with (
        _log_without_secrets(log, command) as output,
        tethered(keyless, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        _wait_until_ready(process, url, log, startup_timeout)
        try:
            yield url
        except UserError as error:
            raise ServerFailed(str(error).rstrip("."), log) from error

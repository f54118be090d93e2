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
from ..utils.processes import supervised
from ..utils.redaction import hide, secrets_in
from .client import Client
from .keys import split_off
from .spellings import current_spellings

_TAIL_LINES = 30


class ServerFailed(UserError):
    def __init__(self, what: str, log: Path) -> None:
        super().__init__(f"{what}. The end of its log, {log}:")
        self.tail = log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]

    def __str__(self) -> str:
        # Indented, so that no line of the log passes for one of ours.
        return "\n  ".join([super().__str__(), *map(printable, self.tail)])


def launch_command(model: str, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "sglang.launch_server", FLAG, "--model-path", model, *current_spellings(flags)]


@contextmanager
def reserved_port(wanted: int = 0) -> Iterator[int]:
    """A server can bind it meanwhile. No other start is given it, or that one's server could be taken for ours."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("127.0.0.1", wanted))
        except OSError as error:
            raise UserError(f"Port {wanted} is in use. Pass another as --port, or leave the flag out.") from error
        yield holder.getsockname()[1]


def _wait_until_ready(process: "subprocess.Popen[bytes]", url: str, log: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None:
        if Client(url).is_ready():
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
    keyless, keys = split_off(command)
    env = {**os.environ, **(env or {}), **keys}
    with (
        reserved_port(port) as port,
        _log_without_secrets(log, command) as output,
        supervised(
            [*keyless, "--host", "127.0.0.1", "--port", str(port)],
            env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        ) as process,
    ):  # fmt: skip
        url = f"http://127.0.0.1:{port}"
        _wait_until_ready(process, url, log, startup_timeout)
        try:
            yield url
        except UserError as error:
            raise ServerFailed(str(error).rstrip("."), log) from error

"""Keeps secrets, and in what is meant to be shared also names, out of text."""

import getpass
import os
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..settings import ADMIN_API_KEY, API_KEY

HIDDEN = "***"
# It also covers misspelt flags, which SGLang's parser quotes back with their values.
_SECRET_FLAG = re.compile(r"--[\w-]*(key|secret|password|(?<!per)(?<!first)[-_]token)", re.IGNORECASE)
# SGLang's own. Its parser takes any abbreviation of them.
_CREDENTIALS = (
    "--api-key", "--admin-api-key", "--ssl-keyfile-password", "--watermark-config",
    "--hicache-storage-backend-extra-config", "--unified-cache-external-linker-config",
)  # fmt: skip
_NO_ABBREVIATIONS = ("--ssl-keyfile", "--hicache-storage-backend")
_SECRET_VARIABLE = re.compile(r"(\w*_)?(KEY|TOKEN|SECRET|PASSWORD)")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
# A shorter value may be a switch, such as the 1 of SGLANG_LOG_DECODE_GRAPH_KEY, or a part of any word.
_DISTINCTIVE = 8


def _takes_a_secret(flag: str) -> bool:
    abbreviates = flag.strip("-") and flag not in _NO_ABBREVIATIONS and any(n.startswith(flag) for n in _CREDENTIALS)
    return bool(abbreviates or _SECRET_FLAG.fullmatch(flag))


def _secret_in(previous: str, word: str) -> str:
    name, _, value = word.partition("=")
    return word if _takes_a_secret(previous) else value if _takes_a_secret(name) else ""


def secrets_in(flags: Sequence[str]) -> list[str]:
    """One for each word, which is empty where it holds none."""
    return list(map(_secret_in, ["", *flags], flags))


def without_secrets(flags: Sequence[str]) -> list[str]:
    pairs = zip(flags, secrets_in(flags), strict=True)
    return [word.removesuffix(secret) + HIDDEN if secret else _LOGIN_IN_URL.sub(HIDDEN, word) for word, secret in pairs]


def _replace_word(word: str, replacement: str, text: str) -> str:
    return re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", replacement, text)


def hide(text: str, secrets: Iterable[str] = ()) -> str:
    """Takes out these, those of the environment, and logins in URLs. Errors and logs may quote any of them."""
    variables = (value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
    keys = (os.environ.get(name, "").strip() for name in (API_KEY, ADMIN_API_KEY))
    known = {*filter(None, (*secrets, *keys)), *(value for value in variables if len(value) >= _DISTINCTIVE)}
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= _DISTINCTIVE else _replace_word(secret, HIDDEN, text)
    return _LOGIN_IN_URL.sub(HIDDEN, text)


def without_homes(text: str) -> str:
    homes = [re.escape(str(Path.home()))] * (Path.home() != Path("/")) + [r"/home/[^/\s]+"]
    return re.sub(rf"(?<![\w.])({'|'.join(homes)})(?![\w-])", "~", hide(text))


def anonymous(text: str) -> str:
    """Also without the names of the user and the host, which stand in paths such as /tmp/torchinductor_NAME."""
    names = {socket.gethostname(): "HOST"}
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    text = without_homes(text)
    for name, replacement in names.items():
        text = _replace_word(name, replacement, text)
    return text

"""Locks a server with the keys in its environment."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from ..server import keys
from .stopping import stop_on_failure


def _bypass_proxies(host: str) -> None:
    """SGLang warms up by sending its key to its own address, and would do so through any proxy that is set."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and host not in listed.split(","):
        os.environ["no_proxy"] = f"{listed},{host}".lstrip(",")


def _take_keys(server_args: Any, previous: Callable[[Any], None]) -> None:
    args = resolving_view(server_args)
    with stop_on_failure():
        found = {
            name: keys.from_variable(variable) for name, variable in keys.VARIABLES.items() if not getattr(args, name)
        }
    declare_resolution(server_args, __package__, **{name: key for name, key in found.items() if key})
    _bypass_proxies(urlsplit(server_args.url()).hostname)
    previous(server_args)


def arrange() -> None:
    register_resolution_hook("handle_admin_api_key_env")(_take_keys)

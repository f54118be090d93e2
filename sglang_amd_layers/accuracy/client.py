"""Talks to a running SGLang server."""

import asyncio
import http.client
import json
import resource
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from ..errors import UserError

_ATTEMPTS = 3
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
# A proxy set for downloads must not stand between us and the server.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def base_url(host: str, port: int) -> str:
    scheme, _, name = host.strip().rstrip("/").rpartition("://")
    if name.count(":") == 1:
        raise UserError(f"--host {host} holds a port. Pass the port as --port.")
    return f"{scheme or 'http'}://{f'[{name}]' if ':' in name and '[' not in name else name}:{port}"


def get_json(url: str, path: str, timeout: float = 60) -> dict[str, Any]:
    """Empty if the server answers, but not with a JSON object."""
    try:
        with _DIRECT.open(url + path, timeout=timeout) as response:
            reply = json.load(response)
    except (urllib.error.HTTPError, json.JSONDecodeError):
        return {}
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"No server answers at {url} ({reason}). Start one, or check --host and --port.") from error
    return reply if isinstance(reply, dict) else {}


def is_ready(url: str) -> bool:
    try:
        with _DIRECT.open(f"{url}/health", timeout=60):
            return True
    except (OSError, http.client.HTTPException):
        return False


def rank_reports(server_info: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What the plugin in each scheduler says of itself. Empty where it is not loaded."""
    return [
        {"dp_rank": dp_rank, **rank}
        for dp_rank, state in enumerate(server_info.get("internal_states", []))
        for rank in state.get("amd_layers", {}).get("ranks", [])
    ]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    meta: Mapping[str, Any] | None = None
    error: str | None = None


async def _generate(session: aiohttp.ClientSession, url: str, body: Mapping[str, Any]) -> Reply:
    for attempt in range(_ATTEMPTS):
        await asyncio.sleep(0.5 * attempt)
        try:
            async with session.post(f"{url}/generate", json=body) as response:
                if response.status != 200:
                    error = f"HTTP {response.status}: {' '.join((await response.text(errors='replace')).split())[:200]}"
                    if response.status in _WORTH_RETRYING:
                        continue
                    break
                reply = await response.json(content_type=None)
            meta = reply.get("meta_info") or {}
            if (meta.get("finish_reason") or {}).get("type") != "abort":
                return Reply(reply["text"] + "", meta)
            error = f"aborted by the server: {meta['finish_reason'].get('message')}"
        except TimeoutError:
            error = "timed out"
        except (aiohttp.ClientError, ValueError, KeyError, TypeError, AttributeError) as failure:
            error = f"{type(failure).__name__}: {failure}"
    return Reply(error=error)


def _allow_sockets(count: int) -> int:
    """Raises the limit on open files, which is commonly 1,024, and returns how many requests fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = 64
    if soft < count + spare:
        soft = count + spare if hard == resource.RLIM_INFINITY else min(hard, count + spare)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(count, soft - spare))


def generate_all(
    url: str,
    bodies: Mapping[int, Mapping[str, Any]],
    parallel: int,
    timeout: float,
    on_reply: Callable[[int, Reply], None],
) -> None:
    """Calls `on_reply` exactly once for each body, as its reply or its last failure arrives."""
    waiting = iter(bodies.items())

    async def work(session: aiohttp.ClientSession) -> None:
        for key, body in waiting:
            on_reply(key, await _generate(session, url, body))

    async def run() -> None:
        limits = aiohttp.ClientTimeout(total=timeout)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=limits) as session:
            await asyncio.gather(*(work(session) for _ in range(_allow_sockets(min(parallel, len(bodies))))))

    asyncio.run(run())

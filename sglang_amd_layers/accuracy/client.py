"""Talks to a running SGLang server."""

import asyncio
import email.utils
import http.client
import json
import resource
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from ..errors import UserError, one_line

_ATTEMPTS = 3
_LONGEST_WAIT = 30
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
    except (urllib.error.HTTPError, ValueError):
        return {}
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"No server answers at {url} ({reason}). Start one, or check --host and --port.") from error
    return reply if isinstance(reply, dict) else {}


def post_json(url: str, path: str, body: Mapping[str, Any], timeout: float) -> Any:
    request = urllib.request.Request(url + path, msgspec.json.encode(body), {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=timeout) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise UserError(f"A request to {path} failed: {_http_error(error.code, error.read())}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"A request to {path} failed: {one_line(error)}") from error


def _http_error(status: int, body: bytes) -> str:
    return f"HTTP {status}: {' '.join(body.decode(errors='replace').split())[:200]}"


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


class _Meta(msgspec.Struct):
    completion_tokens: int = 0
    finish_reason: dict[str, Any] | None = None


class _Generated(msgspec.Struct):
    """What a reply must hold to be scored and stored."""

    text: str
    meta_info: _Meta | None = None


def _reply(body: bytes) -> Reply:
    reply = msgspec.json.decode(body)
    meta = msgspec.convert(reply, _Generated).meta_info
    if meta and meta.finish_reason and meta.finish_reason.get("type") == "abort":
        return Reply(error=f"aborted by the server: {meta.finish_reason.get('message')}")
    return Reply(reply["text"], reply.get("meta_info") or {})


def _asked_to_wait(retry_after: str) -> float:
    """The header holds seconds, or a date."""
    with suppress(ValueError):
        return int(retry_after)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


async def _generate(session: aiohttp.ClientSession, url: str, body: Mapping[str, Any]) -> Reply:
    wait = 0.0
    for attempt in range(_ATTEMPTS):
        await asyncio.sleep(min(max(wait, 0.5 * attempt), _LONGEST_WAIT))
        try:
            async with session.post(f"{url}/generate", json=body) as response:
                content, wait = await response.read(), _asked_to_wait(response.headers.get("Retry-After", ""))
            reply = _reply(content) if response.status == 200 else Reply(error=_http_error(response.status, content))
            if not reply.error or response.status not in (200, *_WORTH_RETRYING):
                break
        except TimeoutError:
            reply = Reply(error="timed out")
        except (msgspec.DecodeError, UnicodeDecodeError) as failure:
            reply = Reply(error=f"a reply that SGLang would not give: {failure}")
        except aiohttp.ClientError as failure:
            reply = Reply(error=f"{type(failure).__name__}: {failure}")
    return reply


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

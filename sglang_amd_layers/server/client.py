"""Talks to a running SGLang server."""

import asyncio
import email.utils
import http.client
import os
import resource
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from ..errors import UserError, one_line
from ..settings import API_KEY, API_KEYS
from ..utils.limits import load_json
from ..utils.redaction import hide
from .keys import clean

_ATTEMPTS = 3
_LONGEST_WAIT = 30
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
# A proxy set for downloads must not stand between us and the server.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_given_key: ContextVar[str | None] = ContextVar("api_key", default=None)


@contextmanager
def using_key(key: str | None) -> Iterator[None]:
    """For every request in the block. Without one, it is looked for in the environment."""
    earlier = _given_key.set(key)
    try:
        yield
    finally:
        _given_key.reset(earlier)


def _key() -> tuple[str, str]:
    """Where it is from, and the key. Both are empty if there is none."""
    places = {"--api-key": _given_key.get()} | {name: os.environ.get(name) for name in API_KEYS}
    for place, value in places.items():
        if key := clean(value, place):
            return place, key
    return "", ""


def _headers() -> dict[str, str]:
    key = _key()[1]
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})


def _open(url: str, body: bytes | None, timeout: float) -> Any:
    request = urllib.request.Request(url, body)
    for name, value in _headers().items():
        # So that a redirect cannot take the key to another host.
        request.add_unredirected_header(name, value)
    return _DIRECT.open(request, timeout=timeout)


def _needs_a_key() -> str:
    refused = f", and refused the one in {place}" if (place := _key()[0]) else ""
    return f"this server needs a key{refused}. Pass its key as --api-key, or set {API_KEY}"


def base_url(host: str, port: int) -> str:
    scheme, _, name = host.strip().rstrip("/").rpartition("://")
    if "@" in name:
        raise UserError("--host holds a login. Leave it out, and pass the server's key as --api-key.")
    if name.count(":") == 1:
        raise UserError(f"--host {host} holds a port. Pass the port as --port.")
    return f"{scheme or 'http'}://{f'[{name}]' if ':' in name and '[' not in name else name}:{port}"


def get_json(url: str, path: str, timeout: float = 60) -> dict[str, Any]:
    """Empty if the server answers, but not with a JSON object."""
    try:
        with _open(url + path, None, timeout) as response:
            reply = load_json(response.read(), url + path)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{url}: {_needs_a_key()}.") from None
        return {}
    except UserError:
        raise
    except ValueError:
        return {}
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"No server answers at {url} ({reason}). Start one, or check --host and --port.") from error
    return reply if isinstance(reply, dict) else {}


def post_json(url: str, path: str, body: Mapping[str, Any], timeout: float) -> Any:
    try:
        with _open(url + path, msgspec.json.encode(body), timeout) as response:
            return load_json(response.read(), "Its reply")
    except urllib.error.HTTPError as error:
        raise UserError(f"A request to {path} failed: {_http_error(error.code, error.read())}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"A request to {path} failed: {one_line(error)}") from error


def _http_error(status: int, body: bytes) -> str:
    if status == http.HTTPStatus.UNAUTHORIZED:
        return f"HTTP {status}: {_needs_a_key()}"
    # It goes into records, and a proxy's error may quote the request's headers.
    return f"HTTP {status}: {' '.join(hide(body.decode(errors='replace'), [_key()[1]]).split())[:200]}"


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
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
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
        limits, connector = aiohttp.ClientTimeout(total=timeout), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=limits, headers=_headers()) as session:
            await asyncio.gather(*(work(session) for _ in range(_allow_sockets(min(parallel, len(bodies))))))

    asyncio.run(run())

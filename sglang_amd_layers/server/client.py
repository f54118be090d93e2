"""Talks to a running SGLang server. It uses no proxy, and a redirect to another host does not take the key along."""

import asyncio
import email.utils
import os
import resource
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

from ..errors import UserError, one_line
from ..settings import API_KEY
from ..utils.limits import load_json
from ..utils.redaction import hide
from .keys import clean

_ATTEMPTS = 3
_LONGEST_WAIT = 30
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_NO_ANSWER = (aiohttp.ClientError, TimeoutError)


def base_url(host: str, port: int) -> str:
    scheme, _, name = host.strip().rstrip("/").rpartition("://")
    if "@" in name:
        raise UserError("--host holds a login. Leave it out, and pass the server's key as --api-key.")
    if name.count(":") == 1:
        raise UserError(f"--host {host} holds a port. Pass the port as --port.")
    return f"{scheme or 'http'}://{f'[{name}]' if ':' in name and '[' not in name else name}:{port}"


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


def _allow_sockets(count: int) -> int:
    """Raises the limit on open files, which is commonly 1,024, and returns how many requests fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = 64
    if soft < count + spare:
        soft = count + spare if hard == resource.RLIM_INFINITY else min(hard, count + spare)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(count, soft - spare))


class Client:
    def __init__(self, url: str, key: str | None = None) -> None:
        """Without a key, it takes API_KEY's. Any other variable, such as OPENAI_API_KEY, holds another service's."""
        self.url = url
        places = {"--api-key": key, API_KEY: os.environ.get(API_KEY)}
        keys = ((place, clean(value, place)) for place, value in places.items())
        self._key_place, self._key = next(((place, found) for place, found in keys if found), ("", ""))

    def _session(self, timeout: float) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=timeout),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        )

    def _request(self, method: str, path: str, timeout: float, body: Any = None) -> tuple[int, bytes]:
        async def send() -> tuple[int, bytes]:
            async with self._session(timeout) as session, session.request(method, self.url + path, json=body) as reply:
                return reply.status, await reply.read()

        return asyncio.run(send())

    def _needs_a_key(self) -> str:
        refused = f", and refused the one in {self._key_place}" if self._key else ""
        return f"this server needs a key{refused}. Pass its key as --api-key, or set {API_KEY}"

    def _http_error(self, status: int, body: bytes) -> str:
        if status == HTTPStatus.UNAUTHORIZED:
            return f"HTTP {status}: {self._needs_a_key()}"
        # It goes into records, and a proxy's error may quote the request's headers.
        return f"HTTP {status}: {' '.join(hide(body.decode(errors='replace'), [self._key]).split())[:200]}"

    def get(self, path: str, timeout: float = 60) -> dict[str, Any]:
        """Empty if the server answers, but not with a JSON object."""
        try:
            status, content = self._request("GET", path, timeout)
        except _NO_ANSWER as error:
            raise UserError(
                f"No server answers at {self.url} ({self._reason(error)}). Start one, or check --host and --port."
            ) from None
        if status == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{self.url}: {self._needs_a_key()}.")
        try:
            reply = load_json(content, self.url + path) if status == HTTPStatus.OK else {}
        except UserError:
            raise
        except ValueError:
            return {}
        return reply if isinstance(reply, dict) else {}

    def post(self, path: str, body: Mapping[str, Any], timeout: float) -> Any:
        try:
            status, content = self._request("POST", path, timeout, body)
            if status == HTTPStatus.OK:
                return load_json(content, "Its reply")
        except (*_NO_ANSWER, ValueError) as error:
            raise UserError(f"A request to {path} failed: {self._reason(error)}") from None
        raise UserError(f"A request to {path} failed: {self._http_error(status, content)}")

    def _reason(self, error: Exception) -> str:
        return "timed out" if isinstance(error, TimeoutError) else hide(one_line(error), [self._key])

    def is_ready(self) -> bool:
        try:
            return self._request("GET", "/health", 60)[0] == HTTPStatus.OK
        except _NO_ANSWER:
            return False

    async def _generate(self, session: aiohttp.ClientSession, body: Mapping[str, Any]) -> Reply:
        wait = 0.0
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(min(max(wait, 0.5 * attempt), _LONGEST_WAIT))
            try:
                async with session.post(f"{self.url}/generate", json=body) as response:
                    content, wait = await response.read(), _asked_to_wait(response.headers.get("Retry-After", ""))
                reply = (
                    _reply(content)
                    if response.status == 200
                    else Reply(error=self._http_error(response.status, content))
                )
                if not reply.error or response.status not in (200, *_WORTH_RETRYING):
                    break
            except TimeoutError:
                reply = Reply(error="timed out")
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
                reply = Reply(error=f"a reply that SGLang would not give: {failure}")
            except aiohttp.ClientError as failure:
                reply = Reply(error=f"{type(failure).__name__}: {failure}")
        return reply

    def generate_all(
        self,
        bodies: Mapping[int, Mapping[str, Any]],
        parallel: int,
        timeout: float,
        on_reply: Callable[[int, Reply], None],
    ) -> None:
        """Calls `on_reply` exactly once for each body, as its reply or its last failure arrives."""
        waiting = iter(bodies.items())

        async def work(session: aiohttp.ClientSession) -> None:
            for key, body in waiting:
                on_reply(key, await self._generate(session, body))

        async def run() -> None:
            async with self._session(timeout) as session:
                await asyncio.gather(*(work(session) for _ in range(_allow_sockets(min(parallel, len(bodies))))))

        asyncio.run(run())

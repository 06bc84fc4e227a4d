"""All that differs between the sync and the async client. httpx is used below its client, so that no proxy setting,
cookie or redirect can take the key elsewhere."""

import asyncio
import os
import socket
import ssl
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import closing
from typing import Any, Protocol, TypeVar

import httpx

from ._modes import finish, iterate

T = TypeVar("T")
Chunks = AsyncGenerator[bytes, None]

# A command may be silent, and an upload held back, for as long as it likes.
_TIMEOUT = {"timeout": {"connect": 30.0}}


class Io(Protocol):
    async def send(self, method: str, url: str, headers: dict[str, str], body: bytes | Chunks) -> httpx.Response: ...

    def read(self, response: httpx.Response) -> Chunks:
        """The body. Closing it frees the connection."""

    async def sleep(self, secs: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Does work that blocks, such as reading a local file."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Starts work beside the caller. The result cancels it, if it can be."""

    async def close(self) -> None: ...


def _pool_settings(secure: bool) -> dict[str, Any]:
    # Loading the authorities takes longer than a resume does. A context without them trusts nobody.
    context = ssl.create_default_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return {"verify": context, "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32)}


def _no_delay(event: str, info: dict[str, Any]) -> None:
    """httpx 0.23 leaves Nagle's algorithm on, which holds each body back for 40 ms behind its headers."""
    if event == "connection.connect_tcp.complete":
        info["return_value"].get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class SyncIo:
    def __init__(self) -> None:
        # By process, since a forked child must not share its parent's connections.
        self._pools: dict[tuple[int, bool], httpx.HTTPTransport] = {}

    async def send(self, method: str, url: str, headers: dict[str, str], body: bytes | Chunks) -> httpx.Response:
        key = (os.getpid(), url.startswith("https:"))
        if not (pool := self._pools.get(key)):
            pool = self._pools[key] = httpx.HTTPTransport(**_pool_settings(key[1]))
            weakref.finalize(self, pool.close)
        content = body if isinstance(body, bytes) else iterate(body)
        extensions = {**_TIMEOUT, "trace": _no_delay}
        return pool.handle_request(httpx.Request(method, url, headers=headers, content=content, extensions=extensions))

    async def read(self, response: httpx.Response) -> Chunks:
        with closing(response):
            for chunk in response.iter_raw():
                yield chunk

    async def sleep(self, secs: float) -> None:
        time.sleep(secs)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        threading.Thread(target=finish, args=(work,), daemon=True).start()
        return lambda: None

    async def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


async def _keep(secure: bool) -> AsyncGenerator[httpx.AsyncHTTPTransport, None]:
    """A generator, because the event loop closes those when it ends or they are dropped."""
    async with httpx.AsyncHTTPTransport(**_pool_settings(secure)) as pool:
        while True:
            yield pool


class AsyncIo:
    def __init__(self) -> None:
        self._pools: dict[tuple[asyncio.AbstractEventLoop, bool], AsyncGenerator[httpx.AsyncHTTPTransport, None]] = {}

    async def send(self, method: str, url: str, headers: dict[str, str], body: bytes | Chunks) -> httpx.Response:
        key = (asyncio.get_running_loop(), url.startswith("https:"))
        if key not in self._pools:
            for ended in [each for each in list(self._pools) if each[0].is_closed()]:
                self._pools.pop(ended, None)
            self._pools[key] = _keep(key[1])
        request = httpx.Request(method, url, headers=headers, content=body, extensions=_TIMEOUT)
        return await (await anext(self._pools[key])).handle_async_request(request)

    async def read(self, response: httpx.Response) -> Chunks:
        try:
            async for chunk in response.aiter_raw():
                yield chunk
        finally:
            await response.aclose()

    async def sleep(self, secs: float) -> None:
        await asyncio.sleep(secs)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        return asyncio.create_task(work).cancel

    async def close(self) -> None:
        for secure in (False, True):
            if pool := self._pools.pop((asyncio.get_running_loop(), secure), None):
                await pool.aclose()

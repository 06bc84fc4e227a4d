"""The tests use the daemon whose home is TORPOR_HOME. test/python.test.ts starts one and runs them."""

import asyncio
import inspect
import socket
import threading
import time
from contextlib import suppress

import httpx
import pytest

from torpor import AsyncClient, Client


class Driven:
    """An object of the async client, run on a real event loop, so that one test serves both clients."""

    def __init__(self, target, runner):
        vars(self).update(_target=target, _runner=runner)

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __enter__(self):
        return self._wrap(self._target.__aenter__())

    def __exit__(self, *failure):
        return self._wrap(self._target.__aexit__(*failure))

    def _wait(self, awaitable):
        async def wait():
            return await awaitable

        return self._runner.run(wait())

    def _items(self, generator):
        try:
            while (item := self._wait(anext(generator, None))) is not None:
                yield self._wrap(item)
        finally:
            self._wait(generator.aclose())

    def _wrap(self, value):
        if inspect.iscoroutine(value):
            return self._wrap(self._wait(value))
        if inspect.isasyncgen(value):
            return self._items(value)
        if inspect.ismethod(value):
            return lambda *args, **kwargs: self._wrap(value(*args, **kwargs))
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        return Driven(value, self._runner) if hasattr(value, "_transport") else value


@pytest.fixture(scope="session", params=["sync", "async"])
def connect(request):
    with asyncio.Runner() as runner:
        yield (
            Client if request.param == "sync" else lambda *args, **kwargs: Driven(AsyncClient(*args, **kwargs), runner)
        )


@pytest.fixture(scope="session")
def client(connect):
    with connect() as client:
        yield client


@pytest.fixture(scope="session")
def sandbox(client):
    with client.create() as sandbox:
        yield sandbox


class Relay:
    """Passes TCP on to the daemon, and cuts a connection when told to."""

    def __init__(self, daemon_url):
        self._daemon = (httpx.URL(daemon_url).host, httpx.URL(daemon_url).port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.cuts = []
        """For each cut to come, how many more bytes of answers get through first."""
        self._callers, self._down_until = [], 0
        threading.Thread(target=self._accept, daemon=True).start()

    def outage(self, secs):
        self._down_until = time.monotonic() + secs
        for caller in self._callers:
            with suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                if time.monotonic() < self._down_until:
                    near.close()
                    continue
                self._callers.append(near)
                far = socket.create_connection(self._daemon)
                threading.Thread(target=self._copy, args=(near, far, []), daemon=True).start()
                threading.Thread(target=self._copy, args=(far, near, self.cuts), daemon=True).start()

    def _copy(self, source, sink, cuts):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if cuts and len(data) > cuts[0]:
                    sink.sendall(data[: cuts.pop(0)])
                    break
                if cuts:
                    cuts[0] -= len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(client):
    relay = Relay(client.endpoint.url)
    with relay.listener:
        yield relay
        relay.listener.shutdown(socket.SHUT_RDWR)

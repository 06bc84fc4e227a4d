from typing import Self, Unpack

from ._io import AsyncIo
from ._modes import Async
from .client import BaseClient
from .options import SandboxFilter, SandboxSpec
from .records import Checkpoint, Snapshot
from .sandbox import BaseSandbox


class AsyncSandbox(BaseSandbox[Async, "AsyncSandbox"]):
    """`Sandbox` for asyncio.

    >>> async with await AsyncSandbox.create() as sandbox:
    ...     print((await sandbox.exec("uname -a")).stdout)
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()

    @staticmethod
    async def create(**spec: Unpack[SandboxSpec]) -> "AsyncSandbox":
        return await AsyncClient._default().create(**spec)

    @staticmethod
    async def get(sandbox_id: str) -> "AsyncSandbox":
        return await AsyncClient._default().get(sandbox_id)

    @staticmethod
    async def list_snapshots(*, source_sandbox_id: str | None = None, limit: int | None = None) -> list[Snapshot]:
        return await AsyncClient._default().snapshots.list(source_sandbox_id=source_sandbox_id, limit=limit)

    @staticmethod
    async def list_checkpoints(*, sandbox_id: str | None = None, limit: int | None = None) -> list[Checkpoint]:
        return await AsyncClient._default().checkpoints.list(sandbox_id=sandbox_id, limit=limit)

    @staticmethod
    async def list(**query: Unpack[SandboxFilter]) -> "list[AsyncSandbox]":
        return await AsyncClient._default().list(**query)


class AsyncClient(BaseClient[Async, AsyncSandbox]):
    """`Client` for asyncio."""

    _mode, _sandbox, _new_io, _shared_io = Async, AsyncSandbox, AsyncIo, AsyncIo()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

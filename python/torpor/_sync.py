from typing import Self, Unpack

from ._io import SyncIo
from ._modes import Sync
from .client import BaseClient
from .options import SandboxFilter, SandboxSpec
from .records import Checkpoint, Snapshot
from .sandbox import BaseSandbox


class Sandbox(BaseSandbox[Sync, "Sandbox"]):
    """A virtual machine, which is deleted at the end of a `with` block. The class methods use a default `Client`.

    >>> with Sandbox.create(auto_suspend_secs=60) as sandbox:
    ...     print(sandbox.exec("python3 -c 'print(6 * 7)'").stdout)
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()

    @staticmethod
    def create(**spec: Unpack[SandboxSpec]) -> "Sandbox":
        return Client._default().create(**spec)

    @staticmethod
    def get(sandbox_id: str) -> "Sandbox":
        return Client._default().get(sandbox_id)

    @staticmethod
    def list_snapshots(*, source_sandbox_id: str | None = None, limit: int | None = None) -> list[Snapshot]:
        return Client._default().snapshots.list(source_sandbox_id=source_sandbox_id, limit=limit)

    @staticmethod
    def list_checkpoints(*, sandbox_id: str | None = None, limit: int | None = None) -> list[Checkpoint]:
        return Client._default().checkpoints.list(sandbox_id=sandbox_id, limit=limit)

    @staticmethod
    def list(**query: Unpack[SandboxFilter]) -> "list[Sandbox]":
        return Client._default().list(**query)


class Client(BaseClient[Sync, Sandbox]):
    """A connection to one daemon or cluster, with one key. Threads may share it."""

    _mode, _sandbox, _new_io, _shared_io = Sync, Sandbox, SyncIo, SyncIo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

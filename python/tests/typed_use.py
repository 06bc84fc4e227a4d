"""Checked by mypy and never run: each mode's methods have that mode's types, and mistakes are caught."""

from typing import assert_type

from torpor import Async, AsyncClient, AsyncSandbox, Client, Command, ExecResult, Sandbox, Snapshot, Sync, Volume


def blocking(client: Client) -> None:
    with client.create(memory_mib=512) as sandbox, sandbox.hold(5):
        assert_type(sandbox.exec("true", check=True), ExecResult)
        assert_type(sandbox.pause().fork(2), list[Sandbox])
        assert_type(sandbox.commands.start("true").refresh(), Command[Sync])
        assert_type(next(sandbox.files.read_stream("a")), bytes)
        assert_type(client.volumes.list(), list[Volume])
        client.create(memory=512)  # type: ignore[call-arg]
        sandbox.exec("true", timeout_secs="1")  # type: ignore[arg-type]


async def awaiting(client: AsyncClient) -> None:
    async with await client.get("name") as sandbox, await sandbox.hold(5):
        assert_type(await sandbox.fork(), list[AsyncSandbox])
        assert_type(await sandbox.commands.list(), list[Command[Async]])
        assert_type(await anext(sandbox.files.read_stream("a")), bytes)
        assert_type(await client.snapshots.get("name"), Snapshot)
        sandbox.pause()  # type: ignore[unused-coroutine]

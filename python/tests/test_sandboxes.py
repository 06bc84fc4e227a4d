import asyncio
import dataclasses
import pickle
import time
import uuid
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import torpor
from torpor import AsyncSandbox, Client, Sandbox, _wire, records

SERVER = r"""
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print("ready")
with listener.accept()[0] as peer:
    peer.recv(65536)
    peer.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nhi")
"""


def test_polling_for_a_pause_and_finding_a_retired_sandbox():
    with Client() as client, Sandbox.create() as sandbox:
        sandbox_id = the_old_id = sandbox.id
        sandbox.files.write("kept", "yes")
        client.pause(sandbox_id)
        while client.get(sandbox_id).status != "PAUSED":
            time.sleep(1)
        client.resume(sandbox_id)
        sandbox.update(on_idle="retire", auto_suspend_secs=0.1)
        while sandbox.refresh().status != "TERMINATED":
            time.sleep(0.05)
    snapshots = Sandbox.list_snapshots(source_sandbox_id=the_old_id)
    with Sandbox.create(snapshot_id=snapshots[0].id) as again:
        assert Sandbox.get(again.id).files.read("kept") == "yes"
        assert again.id in [each.id for each in Sandbox.list()]
        assert Sandbox.list_checkpoints(sandbox_id=again.id) == []


def test_async_calls_overlap_and_a_sandbox_outlives_an_event_loop():
    sandbox = asyncio.run(AsyncSandbox.create())
    heard = []

    async def hear(text):
        await asyncio.sleep(0)
        heard.append(text)

    async def main():
        async with sandbox:
            await sandbox.exec("mkfifo pipe")
            await asyncio.gather(sandbox.exec("cat pipe", on_stdout=hear), sandbox.exec("echo met > pipe"))
            started = asyncio.Event()
            task = asyncio.create_task(sandbox.exec("echo; sleep 600", on_stdout=lambda _: started.set()))
            await started.wait()
            [command] = await sandbox.commands.list()
            task.cancel()
            await asyncio.wait([task])
            while await sandbox.commands.list():
                await asyncio.sleep(0.05)
            assert "sleep 600" in command.command
            assert await AsyncSandbox.list_snapshots(source_sandbox_id=sandbox.id) == []

    asyncio.run(main())
    assert (heard, sandbox.status) == (["met\n"], "TERMINATED")


def test_lifecycle(client):
    name, labels = f"a/b ü?{uuid.uuid4()}", {"snake_case": str(uuid.uuid4())}
    with client.create(name=name, labels=labels, env={"my_var": "1"}, timeout_minutes=60) as sandbox:
        assert (sandbox.memory_mib, sandbox.labels) == (1024, labels)
        assert sandbox.expires_at - sandbox.created_at == timedelta(hours=1)
        assert client.get(name).id == sandbox.id
        assert [each.id for each in client.list(labels=labels, status=["running", "paused"])] == [sandbox.id]
        wake_at = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
        sandbox.update(timeout_minutes=None, wake_at=wake_at)
        assert (sandbox.expires_at, sandbox.wake_at) == (None, wake_at)
        with sandbox.hold(60):
            assert "hold" in sandbox.refresh().awake_because
        assert "hold" not in sandbox.refresh().awake_because

        assert sandbox.pause().paused_by == "user"
        with pytest.raises(torpor.SandboxPausedError) as refusal:
            sandbox.exec("true")
        assert pickle.loads(pickle.dumps(refusal.value)).status == 409
        sandbox.resume(wait=False)
        assert sandbox.exec("echo $my_var").stdout == "1\n"
    with pytest.raises(torpor.SandboxTerminatedError):
        sandbox.resume()
    events = client.events.list(sandbox_id=sandbox.id, newest_first=True, limit=2)
    assert [event.type for event in events] == ["sandbox.terminated", "sandbox.resumed"]
    usage = client.usage(sandbox_id=sandbox.id, group_by="sandbox", from_=sandbox.created_at)
    assert (usage.groups[0].name, usage.from_) == (name, sandbox.created_at)
    assert usage.memory_gib_secs == usage.running_secs > 0
    assert sandbox.id in client.usage_csv(group_by="sandbox")


def test_saved_state(client):
    volume = client.volumes.create(str(uuid.uuid4()), size_gib=1)
    with client.create(volumes=[{"name": volume.name, "path": "/data", "read_only": True}]) as sandbox:
        assert sandbox.volumes[0].read_only
        assert client.volumes.get(volume.id).mounts[0].sandbox_id == sandbox.id
    client.volumes.delete(volume.id)
    assert client.volumes.list() == []

    with client.create() as sandbox:
        sandbox.files.write("n", "1")
        snapshot, checkpoint = sandbox.snapshot(ttl_secs=600), sandbox.checkpoint()
        sandbox.files.write("n", "2")
        with sandbox.fork()[0] as fork:
            assert (fork.parent_id, fork.files.read("n")) == (sandbox.id, "2")
        assert sandbox.rollback(snapshot).files.read("n") == "1"
    assert client.snapshots.update(snapshot.id, ttl_secs=None).expires_at is None
    assert client.checkpoints.list(sandbox_id=sandbox.id) == [checkpoint]
    image = client.images.import_(str(uuid.uuid4()), snapshot_id=snapshot.id)
    assert image.warm
    assert image in client.images.list()
    client.images.delete(image.id)
    with pytest.raises(torpor.InvalidRequestError):
        client.images.import_(str(uuid.uuid4()), archive=b"not an archive")


def test_accounts_and_nodes(client, connect, sandbox):
    account = client.accounts.create(str(uuid.uuid4()), limits={"memory_mib": 128})
    assert account.api_key not in repr(account)
    assert client.accounts.update(account.id, limits={"cpu_cores": 2}).limits["memory_mib"] == 128
    key = client.accounts.create_key(account.id)
    with connect(api_key=f" {key.api_key}\n") as team:
        assert key.id in [each.id for each in team.accounts.list_keys("me")]
        with pytest.raises(torpor.LimitExceededError):
            team.create()
        with pytest.raises(torpor.NotFoundError):
            team.get(sandbox.id)
        with pytest.raises(torpor.ForbiddenError):
            team.nodes.list()
        client.accounts.revoke_key(account.id, key.id)
        with pytest.raises(torpor.UnauthorizedError):
            team.list()
    assert client.nodes.undrain().id == client.nodes.list()[0].id == sandbox.node_id


def test_mistakes_are_named(client):
    with pytest.raises(torpor.InvalidRequestError, match="Unknown field `memory`"):
        client.create(memory=512)
    for reference in ("", " ", "..", None):
        with pytest.raises(torpor.InvalidRequestError, match="not an id or a name"):
            client.delete(reference)


def test_records_have_every_field_of_the_api():
    schemas = httpx.get(f"{Client().endpoint.url}/v1/openapi.json", trust_env=False).json()["components"]["schemas"]
    names = "Sandbox Command Hold ExecResult FileEntry Snapshot Checkpoint Image Volume Account ApiKey Event Usage Node"
    for name in names.split():
        record = getattr(records, f"{name}Info", None) or getattr(records, name)
        assert {_wire._camel(field.name) for field in dataclasses.fields(record)} == set(schemas[name]["properties"])


def test_egress(sandbox):
    assert sandbox.set_egress(allow=["example.com:443"]) == sandbox.get_egress() == {"allow": ["example.com:443"]}
    assert sandbox.set_egress(allow=[]) == {"allow": []}
    assert sandbox.set_egress() == {}


def test_ports(client, sandbox):
    server = sandbox.commands.start(["python3", "-uSc", SERVER])
    next(server.output())
    port = sandbox.ports.open(8000)
    assert (sandbox.ports.list(), port.public) == ([port], False)
    headers = {"host": httpx.URL(port.url).netloc.decode(), "x-torpor-token": port.token}
    assert httpx.get(client.endpoint.url, headers=headers, timeout=None, trust_env=False).text == "hi"
    server.wait(check=True)
    sandbox.ports.close(8000)
    assert sandbox.ports.list() == []

import json
import socket
import subprocess
import threading
import uuid

import pytest

import torpor
from torpor import Client


@pytest.fixture
def flaky(connect, client, relay):
    with connect(relay.url, client.endpoint.api_key) as flaky:
        yield flaky


def test_a_create_and_an_exec_whose_answers_are_lost_happen_once(flaky, relay):
    labels = {"once": str(uuid.uuid4())}
    relay.cuts += [0, 200]
    with flaky.create(labels=labels) as sandbox:
        assert (len(flaky.list(labels=labels)), relay.cuts) == (1, [])
        relay.cuts += [0]
        assert (sandbox.exec("echo x >> log; cat log").stdout, relay.cuts) == ("x\n", [])


def test_output_and_files_arrive_whole_across_cuts(flaky, relay, sandbox):
    remote, expected = flaky.get(sandbox.id), "".join(f"{n}\n" for n in range(1, 100_001))
    relay.cuts += [200_000] * 3
    assert remote.exec("seq 100000 | tee numbers").stdout == expected
    assert relay.cuts == []
    relay.cuts += [100_000]
    assert remote.files.read("numbers") == expected
    relay.cuts += [100_000]
    with pytest.raises(torpor.ConnectionFailedError):
        list(remote.files.read_stream("numbers"))


def test_what_is_not_safe_to_repeat_is_not(flaky, relay, sandbox):
    command = flaky.get(sandbox.id).commands.start(["cat"], open_stdin=True)
    relay.cuts += [0]
    with pytest.raises(torpor.ConnectionFailedError):
        command.write("once")
    command.close_stdin()
    assert command.wait().stdout == "once"


def test_events_come_once_each_across_cuts(client, flaky, relay, sandbox):
    sandbox.pause().resume().pause().resume()
    expected = client.events.list(sandbox_id=sandbox.id)
    relay.cuts += [600, 600]
    events = flaky.events.follow(sandbox_id=sandbox.id, cursor=0)
    assert [next(events) for _ in expected] == expected
    assert relay.cuts == []
    events.close()


def test_an_address_where_nothing_listens_fails_with_advice(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(torpor.ConnectionFailedError, match="torpor serve"):
            connect(f"127.0.0.1:{unused.getsockname()[1]}", retry_secs=3600).health()


def test_a_first_call_that_was_cut_is_never_reported_as_unsent(connect):
    listener = socket.create_server(("127.0.0.1", 0))

    def take_one_and_go():
        with listener, listener.accept()[0] as caller:
            caller.recv(1)

    threading.Thread(target=take_one_and_go).start()
    with pytest.raises(torpor.ConnectionFailedError) as failure:
        connect(f"127.0.0.1:{listener.getsockname()[1]}", retry_secs=0.3).create()
    assert failure.value.sent


def test_input_that_an_outage_cuts_ends_its_command(flaky, relay, sandbox):
    def source():
        yield "half"
        relay.outage(1)
        yield from ["rest" * 100_000] * 100

    with pytest.raises(torpor.ConnectionFailedError):
        flaky.get(sandbox.id).exec("wc -c", stdin=source())


def test_the_local_key_goes_to_the_local_daemon_alone(tmp_path):
    local = Client().endpoint
    assert Client(f" {local.url.replace('127.0.0.1', 'LocalHost')}/ ").endpoint == local
    assert Client("http://127.0.0.1:1").endpoint.api_key is None
    with subprocess.Popen(["true"]) as ended:
        pass
    (tmp_path / "daemon.json").write_text(json.dumps({"url": local.url, "apiKey": "stale", "pid": ended.pid}))
    assert Client(home=tmp_path).endpoint.api_key is None


def test_a_proxy_setting_is_not_followed(monkeypatch, relay):
    monkeypatch.setenv("ALL_PROXY", relay.url)
    monkeypatch.setenv("NO_PROXY", "")
    relay.cuts += [0]
    assert (Client(retry_secs=0).health().status, relay.cuts) == ("ok", [0])


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://user:secret@127.0.0.1", "127.0.0.1:port", "http://"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(torpor.InvalidRequestError, match="TORPOR_URL"):
        Client(url)

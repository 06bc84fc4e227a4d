import io
import itertools
import os
import random
import time

import pytest

import torpor
from torpor import Exit, Output


def test_exec(sandbox):
    result = sandbox.exec("pwd; cat; whoami >&2; exit 3", cwd="/tmp", user="root", stdin="é")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "/tmp\né", "root\n")
    assert sandbox.exec(("echo", "$HOME"), cwd=None).stdout == "$HOME\n"
    with pytest.raises(torpor.CommandError, match="timed out") as failure:
        sandbox.exec(["sleep", "600"], timeout_secs=0.1, check=True)
    assert failure.value.result.exit_code == 124


def test_callbacks_get_whole_characters_and_what_the_result_leaves_out(sandbox):
    heard = []
    result = sandbox.exec(r"printf 'ab\303'; sleep 0.1; printf '\251'", on_stdout=heard.append, max_output_bytes=2)
    assert ("".join(heard), result.stdout, result.truncated) == ("abé", "ab", True)


def test_input_and_output_flow_at_once(sandbox):
    data = random.Random(1).randbytes(6_000_000)
    events = list(sandbox.stream(["cat"], stdin=io.BytesIO(data)))
    assert b"".join(event.data for event in events if isinstance(event, Output)) == data
    assert events[-1] == Exit(0, None, False)
    assert sandbox.exec(["head", "-1"], stdin=itertools.repeat("y\n" * 1000)).stdout == "y\n"


def test_input_that_fails_is_not_taken_for_the_whole(sandbox):
    def broken():
        yield "half"
        raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        sandbox.exec("cat && touch complete", stdin=broken())
    assert not sandbox.files.exists("complete")


def test_a_pipe_is_read_from_its_buffer_on_and_left_alone_afterwards(sandbox):
    ends = os.pipe()
    with open(ends[0], "rb") as pipe, open(ends[1], "wb", buffering=0) as writer:
        writer.write(b"mine\nits\n")
        assert pipe.readline() == b"mine\n"
        assert sandbox.exec(["head", "-1"], stdin=pipe).stdout == "its\n"
        writer.write(b"mine again\n")
        time.sleep(0.3)
        writer.close()
        assert pipe.read() == b"mine again\n"


def test_a_key_of_ones_own_does_not_go_with_input_that_would_be_sent_twice(sandbox):
    with pytest.raises(torpor.InvalidRequestError, match="sent twice"):
        sandbox.exec("cat", stdin=b"bytes", idempotency_key="mine")


def test_leaving_a_stream_kills_its_command(sandbox):
    events = sandbox.stream(["sleep", "600"])
    command = next(events)
    events.close()
    assert command.wait().signal == "SIGKILL"


def test_a_background_command_survives_a_pause(sandbox):
    command = sandbox.commands.start("echo one; cat; exit 7", open_stdin=True, tag="echo")
    assert next(command.output()).data == b"one\n"
    sandbox.pause().resume()
    assert command.id in [each.id for each in sandbox.commands.list() if each.tag == "echo"]
    assert [event.data for event in command.output(1, follow=False)] == [b"ne\n"]
    command.write(["t", b"wo"])
    command.close_stdin()
    assert sandbox.commands.get(command.id).wait().stdout == "one\ntwo"
    assert command.refresh().exit_code == 7


def test_terminal(sandbox):
    command = sandbox.commands.start("read; stty size", pty={"cols": 80, "rows": 24})
    command.resize(cols=100, rows=30)
    command.write("\n")
    assert command.wait().stdout.split() == ["30", "100"]

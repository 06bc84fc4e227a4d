"""The keyword arguments that calls share. They are the REST API's fields, in snake case."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import IO, Literal, NotRequired, TypedDict

CommandLine = str | Sequence[str]
"""A shell string, or a program and its arguments."""

Content = str | bytes | bytearray | IO[bytes] | Iterable[str | bytes] | AsyncIterable[str | bytes]
"""Text is sent as UTF-8."""


class Once(TypedDict, total=False):
    idempotency_key: str
    """Calls with the same key happen once. Each call makes its own unless given one."""


class EgressPolicy(TypedDict, total=False):
    allow: list[str]
    deny: list[str]


class VolumeMount(TypedDict):
    name: str
    path: str
    read_only: NotRequired[bool]


class Limits(TypedDict, total=False):
    active_sandboxes: int | None
    cpu_cores: int | None
    memory_mib: int | None
    stored_bytes: int | None


class SandboxChanges(TypedDict, total=False):
    name: str | None
    labels: Mapping[str, str]
    env: Mapping[str, str]
    auto_suspend_secs: float
    on_idle: Literal["suspend", "retire"]
    timeout_minutes: float | None
    on_timeout: Literal["terminate", "pause"]
    wake_at: date | str | None


class SandboxSpec(SandboxChanges, Once, total=False):
    image: str
    checkpoint_id: str
    snapshot_id: str
    cpu_cores: int
    memory_mib: int
    disk_gib: int
    egress: EgressPolicy
    volumes: Sequence[VolumeMount]


class SandboxFilter(TypedDict, total=False):
    status: str | list[str]
    """All but TERMINATED unless given."""
    labels: Mapping[str, str | None]
    """All must match; None matches any value."""
    account_id: str
    limit: int


class ForkOptions(Once, total=False):
    labels: Mapping[str, str]
    timeout_minutes: float | None


class SaveOptions(Once, total=False):
    name: str | None
    ttl_secs: float | None


class SavedChanges(TypedDict, total=False):
    name: str | None
    ttl_secs: float | None
    keep: Literal[True]


class TerminalSize(TypedDict):
    cols: int
    rows: int


class LaunchOptions(Once, total=False):
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    timeout_secs: float | None
    open_stdin: bool
    pty: TerminalSize | None


class CollectOptions(TypedDict, total=False):
    on_stdout: Callable[[str], object]
    """Called with text as it arrives. With the async client, it may be a coroutine function."""
    on_stderr: Callable[[str], object]
    check: bool
    """Raises CommandError unless the exit code is 0."""
    max_output_bytes: int
    """How much the result keeps, 256 MiB unless given; past that it is `truncated`. The callbacks get everything."""


class ExecOptions(LaunchOptions, CollectOptions):
    pass


class TransferOptions(TypedDict, total=False):
    user: str | None
    on_progress: Callable[[int], object] | None
    """Called with the bytes sent or received so far."""


class UsageFilter(TypedDict, total=False):
    sandbox_id: str
    account_id: str
    from_: date | str
    to: date | str
    group_by: Literal["sandbox", "account", "hour", "day", "month"]

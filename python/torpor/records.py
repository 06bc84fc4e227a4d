"""What the daemon answers. The fields are those of the REST API, in snake case."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from .options import Limits

Status = Literal["PENDING", "RUNNING", "PAUSED", "ERROR", "TERMINATED"]


@dataclass
class MountedVolume:
    name: str
    path: str
    read_only: bool
    copy: bool


@dataclass(eq=False)
class SandboxInfo:
    id: str
    name: str | None
    account_id: str
    image: str
    labels: dict[str, str]
    cpu_cores: int
    memory_mib: int
    disk_gib: int
    status: Status
    transition: Literal["pausing", "resuming"] | None
    paused_by: Literal["user", "idle", "timeout", "drain"] | None
    terminated_by: Literal["user", "timeout", "idle", "retired", "node_lost"] | None
    error_message: str | None
    recovered_from: Literal["disk", "saved"] | None
    auto_suspend_secs: float
    on_idle: Literal["suspend", "retire"]
    timeout_minutes: float | None
    on_timeout: Literal["terminate", "pause"]
    expires_at: datetime | None
    wake_at: datetime | None
    awake_because: list[str]
    volumes: list[MountedVolume]
    parent_id: str | None
    stored_bytes: int
    replicated: bool
    node_id: str
    created_at: datetime
    status_since: datetime


@dataclass(eq=False)
class CommandInfo:
    id: str
    pid: int
    command: str | list[str]
    tag: str | None
    pty: bool
    background: bool
    running: bool
    exit_code: int | None
    signal: str | None
    timed_out: bool
    output_start: int
    output_end: int
    started_at: datetime


@dataclass(eq=False)
class HoldInfo:
    id: str
    expires_at: datetime


@dataclass
class Output:
    """`offset` counts the bytes of both streams."""

    type: Literal["stdout", "stderr"]
    offset: int
    data: bytes


@dataclass
class Gap:
    """Output that is no longer kept."""

    offset: int
    bytes: int


@dataclass
class Exit:
    """`exit_code` is 128 plus the signal's number if the command was killed, and 124 if it timed out."""

    exit_code: int
    signal: str | None
    timed_out: bool


@dataclass
class ExecResult(Exit):
    stdout: str
    stderr: str
    truncated: bool


@dataclass
class FileEntry:
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    modified_at: datetime
    target: str | None


@dataclass
class Transferred:
    """`skipped` has devices, pipes and, in a download, symlinks that lead out of the directory."""

    path: str
    files: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)


@dataclass
class SavedState:
    id: str
    name: str | None
    account_id: str
    image: str
    disk_gib: int
    size_bytes: int
    created_at: datetime
    expires_at: datetime | None


@dataclass
class Snapshot(SavedState):
    source_sandbox_id: str
    kind: Literal["manual", "suspend", "retired", "node_lost"]
    cpu_cores: int
    memory_mib: int


@dataclass
class Checkpoint(SavedState):
    sandbox_id: str
    kind: Literal["manual", "pause", "crash"]


@dataclass
class Image:
    id: str
    name: str
    account_id: str | None
    status: Literal["IMPORTING", "READY", "FAILED"]
    progress: str | None
    error_message: str | None
    source: str
    warm: bool
    size_bytes: int
    created_at: datetime


@dataclass
class VolumeUser:
    sandbox_id: str
    read_only: bool


@dataclass
class Volume:
    id: str
    name: str
    account_id: str
    size_gib: int
    stored_bytes: int
    mounts: list[VolumeUser]
    created_at: datetime


@dataclass
class Port:
    port: int
    public: bool
    url: str
    token: str | None


@dataclass
class Account:
    id: str
    name: str
    admin: bool
    limits: Limits
    created_at: datetime


@dataclass
class NewAccount(Account):
    api_key: str = field(repr=False)


@dataclass
class ApiKey:
    id: str
    hint: str
    created_at: datetime


@dataclass
class NewApiKey(ApiKey):
    api_key: str = field(repr=False)


@dataclass
class Event:
    id: int
    type: str
    account_id: str
    sandbox_id: str
    status: Status | None
    cause: str
    detail: dict[str, str | float]
    at: datetime


@dataclass
class UsageTotals:
    running_secs: float
    paused_secs: float
    cpu_core_secs: float
    memory_gib_secs: float
    disk_gib_secs: float
    checkpoint_gib_secs: float
    cost: float
    saved: float


@dataclass
class UsageGroup(UsageTotals):
    key: str
    name: str | None


@dataclass
class Usage(UsageTotals):
    from_: datetime | None
    to: datetime
    groups: list[UsageGroup]


@dataclass
class Node:
    id: str
    url: str | None
    status: Literal["READY", "DRAINING", "LOST"]
    arch: str
    accel: Literal["kvm", "tcg"]
    memory_mib: int
    free_memory_mib: int
    free_disk_bytes: int
    running: int
    paused: int
    seen_at: datetime


@dataclass
class Health:
    status: Literal["ok"]
    version: str
    accel: Literal["kvm", "tcg"]

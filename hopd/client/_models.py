"""What the SDK returns. The fields are those of the daemon's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

BoxT = TypeVar("BoxT", covariant=True)


@dataclass(frozen=True)
class _Record:
    @classmethod
    def _parse(cls, data: Mapping[str, Any]) -> Self:
        """Makes a record of the daemon's JSON, without the fields that a newer daemon has added."""
        values = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        for name, value in values.items():
            if value and name.endswith("_at"):
                values[name] = datetime.fromisoformat(value)
        return cls(**values)


@dataclass(frozen=True)
class BoxInfo(_Record):
    id: str
    name: str
    image: str
    workspace: str
    size: str
    state: Literal["queued", "starting", "running", "suspended", "off", "archived"]
    status: Literal["idle", "working", "needs-you", "rate-limited", "done", "failed", "cancelled", "timed-out"]
    message: str
    labels: dict[str, str]
    created_at: datetime
    task: str | None
    result: str | None
    exit_code: int | None
    cost_usd: float | None
    parent: str | None = field(default=None, kw_only=True)
    """The name of the box that made this one."""


@dataclass(frozen=True)
class BoxDetail(BoxInfo):
    egress: str
    always_on: bool
    suspend_at: datetime | None
    delete_at: datetime | None
    ports: dict[int, str]
    """The URL of each exposed port."""
    run: dict[str, Any] | None
    """The latest run's receipt, as `show --json` gives it."""
    attempts: list[dict[str, Any]] = field(default_factory=list, kw_only=True)
    """Each attempt at the box's task, oldest first."""

    @classmethod
    def _parse(cls, data: Mapping[str, Any]) -> Self:
        return super()._parse({**data, "ports": {int(port): url for port, url in data["ports"].items()}})


@dataclass(frozen=True)
class Applied(BoxInfo):
    key: str
    created: bool
    """False if the key had been applied before, or a schedule skipped the task."""
    differs: bool = field(default=False, kw_only=True)
    """Whether the key had been applied to a different task, which is the one that this box has."""
    still_at_work: bool = field(default=False, kw_only=True)
    """Whether a schedule skipped the task, because this box is still at work on an earlier run of it."""


@dataclass(frozen=True)
class TrashedBox(_Record):
    id: str
    name: str
    workspace: str
    image: str
    labels: dict[str, str]
    has_disk: bool
    bytes: int
    removed_at: datetime
    purge_at: datetime
    """When the box is deleted for good."""


@dataclass(frozen=True)
class ProjectInfo(_Record):
    name: str
    workspace: str
    options: dict[str, Any]
    """The keys of the project's file, with secrets masked."""
    prepared: dict[str, Any] | None
    """The prepared machine's `commit`, `set_up_at` and `fetched_at`, if there is one."""
    notice: str


@dataclass(frozen=True)
class ImageInfo(_Record):
    name: str
    description: str
    agent: str | None
    built: bool
    shared: bool = True
    workspace: str | None = None
    """The only workspace that may use the image. One that was saved from a box has this."""


@dataclass(frozen=True)
class CapInfo(_Record):
    kind: Literal["user", "project", "token"]
    name: str
    per: Literal["day", "month"]
    dollars: float
    limit_usd: float
    """The cap in the present period. It is above `dollars` if an answer has raised it."""
    spent_usd: float
    reached: bool
    resets_at: datetime
    set_by_admin: bool


@dataclass(frozen=True)
class ScheduleInfo(_Record):
    name: str
    when: str
    tasks: int
    next_at: datetime
    last_at: datetime | None
    failure: str
    """Why the schedule started nothing, the last time."""
    overlap: bool = False
    is_paused: bool = False
    skipped: list[dict[str, str]] = field(default_factory=list)
    """The tasks that the schedule left out the last time, each with its `key` and the `box` that was still at work."""


@dataclass(frozen=True)
class SnapshotInfo(_Record):
    name: str
    box: str
    workspace: str
    image: str
    size: str
    created_at: datetime


@dataclass(frozen=True)
class SecretInfo(_Record):
    name: str
    workspace: str | None
    in_box: bool
    hosts: list[str]
    git_only: bool = False
    query: str | None = None


@dataclass(frozen=True)
class EndpointInfo(_Record):
    name: str
    url: str
    api: str
    model: str | None
    free: bool
    default: bool
    shared: bool
    workspace: str | None


@dataclass(frozen=True)
class ForgeInfo(_Record):
    host: str
    kind: str
    api: str
    workspace: str | None
    account: str | None
    last_failure: dict[str, Any] | None


@dataclass(frozen=True)
class HomeInfo(_Record):
    workspace: str | None
    files: list[str]
    size: int
    updated_at: datetime


@dataclass(frozen=True)
class SessionInfo(_Record):
    session: str
    box: str
    state: str
    reason: str
    model: str | None
    effort: str | None
    turns_waiting: int
    created_at: datetime


@dataclass(frozen=True)
class Ask(_Record):
    id: str
    box: str
    question: str
    kind: Literal["choice", "text", "approve"]
    options: list[str]
    created_at: datetime
    expires_at: datetime | None = None
    default: str | None = None


@dataclass(frozen=True)
class Event(_Record):
    """One line of a transcript. A gap in `seq` means that the transcript's head was dropped."""

    seq: int
    data: str


@dataclass(frozen=True)
class Chunk:
    """Output as it came. It may end in the middle of a line, or of a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    """The exit code, which is 124 after a timeout, and 128 + N after the signal N."""
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """Whether there was more than `max_output`, and the rest was dropped."""

    @property
    def output(self) -> str:
        """Stdout and then stderr, as text."""
        return self.stdout.decode(errors="replace") + self.stderr.decode(errors="replace")


@dataclass(frozen=True)
class Ensured(Generic[BoxT]):
    box: BoxT
    outcome: Literal["created", "reconnected", "woken", "replaced"]

    @property
    def notice(self) -> str | None:
        """What to tell the model, if its earlier files were lost."""
        if self.outcome != "replaced":
            return None
        return (
            "The sandbox used earlier in this conversation no longer exists, and this is a new one. Files, packages"
            " and processes from earlier turns are gone, except for files under /wrk. Make again what you still need."
        )

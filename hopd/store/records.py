"""The rows of the database, but for those of delegated tasks, which are in `task_records.py`.

Text that a user typed is stored masked. Where masking has changed it, a `sealed_` column beside it has what was typed.
"""

import json
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

FROM_JSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
BUILDER = "image-builder"
"""The box in which a user's images are made. They serve every workspace, so no narrower scope reaches it."""
NOBODY = 0
"""The owner of a box in the warm pool."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)
    table: ClassVar[str]


class Quota(BaseModel):
    """None is no limit. Sizes are in bytes."""

    boxes: int | None = None
    memory: int | None = None
    disk: int | None = None
    wrk: int | None = None


class User(Record):
    table = "users"
    id: int
    name: str
    admin: bool
    created_at: float
    removed_at: float | None
    quota: Annotated[Quota, FROM_JSON] = Quota()
    purging: bool = False


class Key(Record):
    table = "keys"
    fingerprint: str
    user_id: int
    public_key: str
    created_at: float


class Secret(Record):
    table = "secrets"
    user_id: int
    workspace: str
    """Empty for the whole account."""
    name: str
    sealed: bytes
    in_box: bool
    hosts: Annotated[list[str], FROM_JSON] = []
    """Those whose requests are given it."""
    git_only: bool = False
    query: str | None = None
    """The parameter of a URL in which its placeholder is replaced too."""
    updated_at: float


class RetiredSecret(Record):
    """A value that has been replaced or removed. A box may still hold it, so it is still masked and looked for."""

    table = "retired_secrets"
    user_id: int
    workspace: str
    name: str
    sealed: bytes
    in_box: bool


class Home(Record):
    """Files for the home folder of each new box. Their content is in a table of its own."""

    table = "homes"
    user_id: int
    workspace: str
    """Empty for the whole account."""
    files: Annotated[list[str], FROM_JSON]
    size: int
    updated_at: float


class UserImage(Record):
    table = "images"
    id: str
    user_id: int
    name: str
    shared: bool
    workspace: str | None = None
    """Set for one that was saved from a box."""
    agent: str
    origin: str
    size: int = 0
    created_at: float = 0


class State(StrEnum):
    """A box's machine."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    OFF = "off"
    ARCHIVED = "archived"


class Status(StrEnum):
    """A box's work."""

    IDLE = "idle"
    WORKING = "working"
    NEEDS_YOU = "needs-you"
    RATE_LIMITED = "rate-limited"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed-out"


class Sandbox(BaseModel):
    """What a box that was made through E2B's API has besides."""

    template: str
    metadata: dict[str, str] = {}
    network: dict[str, Any] = {}
    """The rules as they were given, for showing. The box's `egress` is what applies."""
    timeout: float
    """The latest that was given, in seconds."""
    ends_at: float = 0
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    retention: int | None = None
    """How many seconds it is kept once it is paused. None is for ever."""
    resumes_from_disk: bool = False


Purpose = Literal["check", "base", "push"]


class Box(Record):
    table = "boxes"
    id: str
    user_id: int
    name: str
    workspace: str
    image: str
    build: str
    size: str
    driver: str
    egress: str
    state: State = State.OFF
    reported_status: Status = Status.IDLE
    """What the box last said of itself. Its status is not stored: `status_of` works it out, partly from this."""
    reported_message: str = ""
    reported_at: float = 0
    note: str = ""
    """The daemon's latest remark on the box, such as why it waits."""
    noted_at: float = 0
    note_is_of_an_outage: bool = False
    """The note says that the model's API is failing, and is taken away once the API answers again."""
    created_at: float
    off_reason: str = ""
    labels: Annotated[dict[str, str], FROM_JSON] = {}
    env: Annotated[dict[str, str], FROM_JSON] = {}
    always_on: bool = False
    suspend_at: float | None = None
    delete_at: float | None = None
    max_cost: float | None = None
    wake: bool = False
    """If it is suspended, it has work to go on with."""
    ready: bool = False
    """Until it is, a box holds nobody's work, and a failure removes it."""
    removing: bool = False
    """It is being deleted for good."""
    trashed_at: float | None = None
    """When it went into the trash. Its `name` is then its id, so that another box can have the name."""
    former_name: str = ""
    """The name that it had before it went into the trash."""
    boots_from_disk: bool = False
    """Its saved memory holds runs that were ended while it slept, so the next start must not bring that back."""
    node: str = ""
    """The machine of a cluster that has its disk. Empty for the daemon's own host."""
    node_lost: bool = False
    """If so, `state` is only the last that was known."""
    spawn: int = 0
    """How many children it may have at once."""
    parent_id: str | None = None
    children_spent: float = 0
    """US dollars. Counted here, so that removing a child takes nothing off."""
    sandbox: Annotated[Sandbox | None, FROM_JSON] = None
    serves: str | None = None
    """Set for a clean machine, which no user sees: the id of the box whose task it checks or pushes."""
    purpose: Purpose | None = None
    errand: int | None = None
    """The number of the errand that it was made for."""


class Snapshot(Record):
    table = "snapshots"
    id: str
    user_id: int
    name: str
    box: str
    workspace: str
    image: str
    build: str
    size: str
    driver: str
    egress: str
    env: Annotated[dict[str, str], FROM_JSON]
    labels: Annotated[dict[str, str], FROM_JSON] = {}
    """Its box's, which decide what scoped tokens reach it."""
    created_at: float
    ready: bool = False
    """One that is being made or removed, or that only serves a fork, is cleared away after a crash.

    A task's start is not ready either, and is kept for as long as an errand names it.
    """
    task_id: str | None = None
    attempt: int | None = None
    """With the id of the task's box, if this is the disk that one of its attempts left."""
    has_unsaved_work: bool = False
    """That disk is known to hold work which no save does."""


class Options(BaseModel):
    """What is kept of how an agent was started, for starting it the same way again."""

    cwd: str | None = None
    tools: list[str] | None = None
    model: str | None = None
    effort: str | None = None
    trust_repo: bool = False


Role = Literal[
    "own", "turn", "clone", "setup", "delegated", "prepare", "refresh", "check", "base", "hook", "push", "then"
]
"""In a clean machine, `prepare` is a clone or a first set-up, and `refresh` is the set-up again, on the branch."""


class Run(Record):
    table = "runs"
    id: str
    box_id: str
    number: int
    key: str
    agent: str
    task: str
    out: str | None = None
    started_at: float
    role: Role = "own"
    attempt: int | None = None
    """The number of the attempt that it is a step of, if it belongs to the box's task."""
    session_id: str | None = None
    machine_id: str | None = None
    """The clean machine that it runs in, if that is not its box's own."""
    options: Annotated[Options, FROM_JSON]
    deadline: float | None = None
    paused_at: float | None = None
    """When a stopping daemon suspended its box. The next daemon puts `deadline` off by the time between."""
    conversation: str | None = None
    resets_at: float | None = None
    rate_limited: bool = False
    launched: bool = False
    stopping: bool = False
    reported_ok: bool | None = None
    """What the agent said of itself, which is not yet the outcome."""
    background: Literal["", "commands", "agents"] = ""
    """What the agent has running in the background."""
    denials: Annotated[list[dict[str, str]], FROM_JSON] = []
    """The tool calls that a rule denied."""
    notices: Annotated[list[str], FROM_JSON] = []
    """What weakened the run, such as hooks that were left out."""
    stalled: str = ""
    """Says so while the run has been silent for longer than its --stall."""
    outcome: Status | None = None
    reason: str = ""
    cut_short: bool = False
    """The box's machine ended under the run, so its outcome says nothing of the work."""
    memory_shortage: str = ""
    """If one of its processes was killed for lack of memory, this says so, with the size to try."""
    result: str | None = None
    sealed_result: bytes | None = None
    """Kept only for writing `out`, and for handing the end of a failed check's output to the agent."""
    last_message: str = ""
    """What the box said that it needed its owner for, if that still stood when the run ended."""
    exit_code: int | None = None
    ended_at: float | None = None


class AskState(StrEnum):
    OPEN = "open"
    ANSWERED = "answered"
    """The answer waits for an asker to take it."""
    COLLECTED = "collected"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"


AskKind = Literal["choice", "text", "approve"]


class Ask(Record):
    table = "asks"
    id: str
    box_id: str
    run_id: str | None
    host: str | None = None
    """Set when it is the daemon that asks, about a budget or the host of this digest."""
    kind: AskKind
    question: str
    options: Annotated[list[str], FROM_JSON]
    sealed_options: bytes | None = None
    state: AskState = AskState.OPEN
    blocking: bool = False
    """The box has not called its model since it asked, so its agent waits for the answer rather than working on."""
    answer: str | None = None
    sealed_answer: bytes | None = None
    created_at: float
    expires_at: float | None = None
    unanswered_at: float | None = None
    """When its --answer-within runs out. It is then given `fallback`, or else expires, for the asker's own default."""
    fallback: str | None = None
    default_answer: str | None = None
    """What its asker said that it would take at `expires_at`. It is only for showing."""
    closed_at: float | None = None
    is_closing: bool = False
    """It is the last message of a task that changed nothing. Its answer becomes a follow-up."""

    @property
    def assumed(self) -> str | None:
        """What the box went on with, if its owner did not answer in time."""
        if self.state is AskState.EXPIRED:
            return self.default_answer or "no answer"
        is_late = self.unanswered_at is not None and (self.closed_at or 0) >= self.unanswered_at
        if is_late and self.answer is not None and self.answer == self.fallback:
            return "its own judgement" if self.kind != "approve" and self.host is None else self.answer
        return None


class Contact(Record):
    table = "contacts"
    box_id: str
    host: str
    port: int
    outcome: Literal["contacted", "refused", "failed"]
    reason: str
    last_at: float


class Usage(Record):
    table = "usage"
    box_id: str
    run_id: str
    """Empty for requests outside any run."""
    model: str
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost_usd: float | None
    """None if the model has no known price."""


class Batch(Record):
    table = "batches"
    id: str
    user_id: int
    parallel: int | None
    max_cost: float | None
    spent: float = 0
    """Counted here, so that removing a box takes nothing off."""
    stopped: bool = False


class Timing(BaseModel):
    every: float | None
    at: str | None
    days: list[int]
    """Monday is 0."""
    tz: str | None


class Schedule(Record):
    table = "schedules"
    user_id: int
    name: str
    timing: Annotated[Timing, FROM_JSON]
    sealed: bytes
    """Its task file."""
    tasks: int
    next_at: float
    last_at: float | None = None
    failure: str = ""
    """Why it started nothing, the last time."""


class Session(Record):
    table = "sessions"
    id: str
    box_id: str
    key: str
    state: Literal["active", "stopped", "failed"] = "active"
    paused: bool = False
    """By a rate limit. Its turns wait until the next one is sent."""
    reason: str = ""
    options: Annotated[Options, FROM_JSON]
    created_at: float


class Span(Record):
    """A stretch of a session's events, from `seq` up to the next span: one of hopd's own, or lines of a run."""

    table = "spans"
    session_id: str
    seq: int
    kind: Literal["user", "error", "run"]
    pending: bool = False
    """A user's turn whose run has not ended yet."""
    dropped: bool = False
    """A user's turn that was cancelled while it waited."""
    run_number: int | None = None
    first_line: int = 0
    text: str = ""
    sealed_text: bytes | None = None


class Token(Record):
    table = "tokens"
    digest: str
    user_id: int
    name: str
    box_id: str | None
    """The one box that it opens, if it is not for the whole fleet."""
    created_at: float
    fingerprint: str | None = None
    """The key that it was issued to. The first release did not note it."""
    workspace: str | None = None
    labels: Annotated[dict[str, str], FROM_JSON] = {}
    read_only: bool = False
    expires_at: float | None = None


class SandboxGrant(Record):
    """That a token has been given a sandbox's access tokens. They are derived from this row, and end with it."""

    table = "sandbox_grants"
    box_id: str
    token: str
    """Its digest."""


class WebLogin(Record):
    table = "logins"
    digest: str
    fingerprint: str
    kind: Literal["link", "cookie"]
    expires_at: float


SurfaceKind = Literal["html", "browser"]


class Surface(Record):
    table = "surfaces"
    id: str
    user_id: int
    box_id: str | None
    name: str
    kind: SurfaceKind
    caption: str
    updated_at: float
    version: int = 1
    """Goes up each time that it is published."""


class SurfaceEvent(Record):
    table = "surface_events"
    seq: int
    data: str
    at: float | None
    version: int | None
    """Of the page that sent it. Both are None for an event that an earlier release stored."""


class Port(Record):
    table = "ports"
    label: str
    """The first part of its host name."""
    box_id: str
    port: int


NoticeFormat = Literal["ntfy", "slack", "discord", "json"]


class Webhook(Record):
    table = "webhooks"
    user_id: int
    sealed: bytes
    """Its URL, which is all that guards an ntfy topic."""
    failure: str = ""
    format: NoticeFormat | None = None
    """None is as its host suggests."""
    digest: Annotated[Timing | None, FROM_JSON] = None
    digest_at: float | None = None
    digest_since: float = 0


class Notice(Record):
    table = "notices"
    id: int | None = None
    user_id: int
    box_id: str = ""
    ask_id: str | None = None
    title: str
    urgent: bool = False
    text: str
    created_at: float


class AuditEntry(Record):
    table = "audit"
    at: float
    user: str
    """A name rather than an id, since the record outlasts a purge."""
    key: str | None
    door: str
    action: str
    subject: str
    outcome: str

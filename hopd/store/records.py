"""The rows of the database, except those of delegated tasks, which are in `task_records.py`.

Text that a user typed is stored masked. Where masking has changed it, a `sealed_` column beside it has what was typed.
"""

import json
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from hopd.api.runs import AgentOptions
from hopd.api.vocabulary import AskKind, NoticeFormat, State, Status, SurfaceKind

FROM_JSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
BUILDER = "image-builder"
"""The name of the box in which a user's images are made.

Images serve every workspace, so no narrower scope than the account reaches this box.
"""
NOBODY = 0
"""The id of the user who owns the boxes in the warm pool."""
ABOUT_A_CAP = "cap"
"""The `host` of each question about a spending cap."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)
    table: ClassVar[str]


class Quota(BaseModel):
    """A user's limits. None means no limit, and sizes are in bytes."""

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
    """Whether the user has been removed, and all of their data is to be deleted."""


class Key(Record):
    table = "keys"
    fingerprint: str
    user_id: int
    public_key: str
    created_at: float


FORGE_TOKEN_PREFIX = "forge:"
"""A forge's token is stored as a secret, named by this and the forge's address. No other can have such a name."""


def forge_address(host: str, port: int) -> str:
    """Returns the one spelling of a forge's host and port."""
    name = f"[{host}]" if ":" in host else host
    return name if port == 443 else f"{name}:{port}"


class Secret(Record):
    table = "secrets"
    user_id: int
    workspace: str
    """The workspace that the secret belongs to, or empty if it is for the whole account."""
    name: str
    sealed: bytes
    """The secret's value, sealed."""
    in_box: bool
    """Whether boxes get the real value. If not, they get a placeholder."""
    hosts: Annotated[list[str], FROM_JSON] = []
    """Host patterns. The relay adds this secret to requests for these hosts."""
    git_only: bool = False
    """Whether the secret is added only to git's and LFS's requests, and may push only hopd/* branches."""
    query: str | None = None
    """The name of a URL parameter in which the secret's placeholder is also replaced, if any."""
    updated_at: float

    @property
    def is_set_by_name(self) -> bool:
        """Whether `secret set` stored it. The others are forges' tokens and endpoints' keys."""
        return ":" not in self.name

    @property
    def is_forge_token(self) -> bool:
        return self.name.startswith(FORGE_TOKEN_PREFIX)


class RetiredSecret(Record):
    """A secret's value that has been replaced or removed.

    A box may still hold the value, so hopd still masks it and looks for it.
    """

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
    """The workspace whose boxes get the files, or empty if they are for the whole account."""
    files: Annotated[list[str], FROM_JSON]
    size: int
    updated_at: float


class UserImage(Record):
    table = "images"
    id: str
    user_id: int
    name: str
    shared: bool
    """Whether every user may use the image."""
    workspace: str | None = None
    """The workspace of the box that the image was saved from, or None if it was not saved from a box."""
    agent: str
    origin: str
    size: int = 0
    created_at: float = 0


class Sandbox(BaseModel):
    """The extra settings of a box that was made through E2B's API."""

    template: str
    metadata: dict[str, str] = {}
    network: dict[str, Any] = {}
    """The network rules as the client gave them. They are only shown: the box's `egress` is what applies."""
    timeout: float
    """The timeout that the client gave most recently, in seconds."""
    ends_at: float = 0
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    retention: int | None = None
    """The number of seconds for which the sandbox is kept once it is paused, or None to keep it for ever."""
    resumes_from_disk: bool = False


Purpose = Literal["check", "base", "review", "push"]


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
    """The status that the box last reported for itself.

    The status that users see is not stored: `status_of` works it out, partly from this.
    """
    reported_message: str = ""
    reported_at: float = 0
    note: str = ""
    """The daemon's latest remark about the box, such as why the box is waiting."""
    noted_at: float = 0
    note_is_of_an_outage: bool = False
    """Whether `note` says that the model's API is failing. Such a note is removed once the API answers again."""
    created_at: float
    off_reason: str = ""
    labels: Annotated[dict[str, str], FROM_JSON] = {}
    env: Annotated[dict[str, str], FROM_JSON] = {}
    always_on: bool = False
    """Whether the box is exempt from being suspended when it is idle."""
    suspend_at: float | None = None
    delete_at: float | None = None
    max_cost: float | None = None
    """The box's budget in US dollars, or None if it has none."""
    tokens: Annotated[list[str], FROM_JSON] = []
    """The names of the tokens whose caps the box's spending counts against."""
    wake: bool = False
    """Whether the box, if it is suspended, has work to go on with and so should be woken."""
    ready: bool = False
    """Whether the box has been fully made. Until then it holds nobody's work, and a failure removes it."""
    removing: bool = False
    """Whether the box is being deleted for good."""
    trashed_at: float | None = None
    """The time when the box went into the trash, or None if it is not there.

    While it is there, its `name` is its id, so that another box can have the name.
    """
    former_name: str = ""
    """The name that the box had before it went into the trash."""
    boots_from_disk: bool = False
    """Whether the next start must boot from the disk, and not restore the saved memory.

    It is set when that memory holds runs that were ended while the box was suspended.
    """
    node: str = ""
    """The name of the cluster node that has the box's disk, or empty for the daemon's own host."""
    node_lost: bool = False
    """Whether the box's node is out of reach. If it is, `state` is only the last state that was known."""
    spawn: int = 0
    """The number of child boxes that this box may have at once."""
    parent_id: str | None = None
    children_spent: float = 0
    """The US dollars that the box's children have spent.

    The total is kept here so that removing a child does not lower it.
    """
    sandbox: Annotated[Sandbox | None, FROM_JSON] = None
    serves: str | None = None
    """The id of the box whose task this box checks or pushes.

    It is set only for a clean machine, which no user sees.
    """
    purpose: Purpose | None = None
    """What this clean machine is for, or None for an ordinary box."""
    errand: int | None = None
    """The number of the errand that this clean machine was made for, or None for an ordinary box."""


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
    """The labels of the box that the snapshot was taken from. They decide which scoped tokens reach it."""
    created_at: float
    ready: bool = False
    """Whether the snapshot is complete and available to its owner.

    It is false for one that is being made or removed, or that only serves a fork, and those are cleared away after a
    crash. It is also false for a task's start, which is kept for as long as an errand names it.
    """
    task_id: str | None = None
    """The id of a task's box, if this snapshot is the disk that one of the task's attempts left."""
    attempt: int | None = None
    """The number of the attempt that left this disk, if `task_id` is set."""
    has_unsaved_work: bool = False
    """Whether the disk that the attempt left is known to hold work that is in no save."""
    is_prepared: bool = False
    """Whether this is a project's prepared machine, which has had its clone and its set-up."""
    needs_setup_again: bool = False
    """Whether that set-up left processes running, so that each copy has to run it again."""


AS_STORED = ConfigDict(extra="ignore", str_max_length=None, defer_build=False)
"""Configures a request's model for the store. What is stored must stay readable, even if a limit is lowered later."""


EndpointScope = Literal["workspace", "account", "shared"]


class Options(AgentOptions):
    """The options that an agent was started with, which are kept for starting it the same way again."""

    model_config = AS_STORED
    tools: list[str] | None = None
    endpoint_scope: EndpointScope | None = None
    """Whose endpoint the name meant when the work began. No other of that name takes its place."""


Role = Literal[
    "own",
    "turn",
    "clone",
    "setup",
    "delegated",
    "prepare",
    "refresh",
    "check",
    "base",
    "review",
    "hook",
    "push",
    "then",
]
"""What a run is for.

In a clean machine, `prepare` is a clone or a first set-up, and `refresh` is the set-up again, on the branch.
In a task's own machine, `prepare` is the set-up again, on the earlier work that the attempt builds on.
"""


class Run(Record):
    table = "runs"
    id: str
    box_id: str
    number: int
    key: str
    agent: str
    task: str
    """The prompt or command as it is shown, with secrets masked."""
    out: str | None = None
    started_at: float
    role: Role = "own"
    attempt: int | None = None
    """The number of the attempt that this run is a step of, or None if it is not part of the box's task."""
    session_id: str | None = None
    machine_id: str | None = None
    """The id of the clean machine that the run is in, or None if it is in its box's own machine."""
    options: Annotated[Options, FROM_JSON]
    deadline: float | None = None
    paused_at: float | None = None
    """The time when a stopping daemon suspended the run's box.

    The next daemon postpones `deadline` by the time that has passed since.
    """
    conversation: str | None = None
    resets_at: float | None = None
    """The time when the agent's usage limit is reset, if the agent reported one."""
    rate_limited: bool = False
    launched: bool = False
    stopping: bool = False
    reported_ok: bool | None = None
    """Whether the agent reported success, or None if it has not reported. This is not yet the run's outcome."""
    background: Literal["", "commands", "agents"] = ""
    """The kind of work that the agent has running in the background, or empty if it has none."""
    denials: Annotated[list[dict[str, str]], FROM_JSON] = []
    """The agent's tool calls that a rule denied."""
    notices: Annotated[list[str], FROM_JSON] = []
    """Messages about anything that weakened the run, such as hooks that were left out."""
    stalled: str = ""
    """A message saying that the run has been silent for longer than its --stall, or empty if it has not."""
    outcome: Status | None = None
    reason: str = ""
    cut_short: bool = False
    """Whether the box's machine ended during the run. If it did, the outcome says nothing about the work."""
    lost_connections: bool = False
    """Whether the run is a command that failed after a lost link had cut its network. That may be why it failed."""
    failure_lines: Annotated[list[str], FROM_JSON] = []
    """For a command that ended badly, the lines of its output that say what failed, with secrets masked."""
    is_plain_exit: bool = False
    """Whether the run is a command that failed by exiting, so that `reason` says no more than `exit_code` does.

    The code alone cannot tell, since hopd also gives one to a run that it lost, or that gave up.
    """
    memory_shortage: str = ""
    """A message saying that one of the run's processes was killed for lack of memory, with the box size to try.

    It is empty if none was.
    """
    result: str | None = None
    sealed_result: bytes | None = None
    """The unmasked result, sealed.

    It is kept only for writing `out`, and for handing the end of a failed check's output to the agent.
    """
    last_message: str = ""
    """The message in which the box said that it needed its owner, if that still stood when the run ended."""
    exit_code: int | None = None
    ended_at: float | None = None


class AskState(StrEnum):
    OPEN = "open"
    ANSWERED = "answered"
    """The question has an answer, which no asker has collected yet."""
    COLLECTED = "collected"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"


class Ask(Record):
    """A question for a box's owner, from the box or from the daemon."""

    table = "asks"
    id: str
    box_id: str
    run_id: str | None
    host: str | None = None
    """The subject of a question that the daemon asks, or None if the box is asking.

    It is the SHA-256 digest of a host that the box wants to reach, a key that names a budget, or `ABOUT_A_CAP`.
    """
    kind: AskKind
    question: str
    options: Annotated[list[str], FROM_JSON]
    sealed_options: bytes | None = None
    state: AskState = AskState.OPEN
    blocking: bool = False
    """Whether the agent is taken to be waiting for the answer, and not working on.

    It is true as long as the box has not called its model since it asked.
    """
    answer: str | None = None
    sealed_answer: bytes | None = None
    created_at: float
    expires_at: float | None = None
    """The time when the asker stops waiting for an answer, or None if it has no deadline."""
    unanswered_at: float | None = None
    """The time when the task's --answer-within runs out for this question."""
    fallback: str | None = None
    """The answer that is given at `unanswered_at`. If None, the question expires and the asker uses its default."""
    default_answer: str | None = None
    """The answer that the asker said it would assume at `expires_at`. It is only shown, and never applied."""
    closed_at: float | None = None
    is_closing: bool = False
    """Whether the question is the last message of a task that changed nothing. Its answer becomes a follow-up."""

    @property
    def is_about_a_plan(self) -> bool:
        return self.is_closing and bool(self.options)

    @property
    def assumed(self) -> str | None:
        """Returns the answer that the box went on with if its owner did not answer in time, and otherwise None."""
        if self.state is AskState.EXPIRED:
            return self.default_answer or "no answer"
        is_late = self.unanswered_at is not None and (self.closed_at or 0) >= self.unanswered_at
        if is_late and self.answer is not None and self.answer == self.fallback:
            is_left_to_the_agent = self.kind != "approve" and self.host is None
            return "its own judgement" if is_left_to_the_agent else self.answer
        return None


class Contact(Record):
    """The latest attempt by a box to reach a host and port that had this outcome."""

    table = "contacts"
    box_id: str
    host: str
    port: int
    outcome: Literal["contacted", "refused", "failed"]
    reason: str
    last_at: float


class Usage(Record):
    """The tokens that one run has used of one model, and their cost."""

    table = "usage"
    box_id: str
    run_id: str
    """The id of the run that made the requests, or empty for requests outside any run."""
    model: str
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost_usd: float | None
    """The cost in US dollars, or None if the model has no known price."""


class Batch(Record):
    table = "batches"
    id: str
    user_id: int
    parallel: int | None
    """The most tasks of the batch that may run at once, or None for no limit."""
    max_cost: float | None
    spent: float = 0
    """The US dollars that the batch has spent. The total is kept here so that removing a box does not lower it."""
    stopped: bool = False
    """Whether the batch's budget was used up and not raised."""


class Timing(BaseModel):
    every: float | None
    """The period in seconds, or None if `at` is used instead."""
    at: str | None
    """The time of day, as HH:MM."""
    days: list[int]
    """The days of the week, as numbers. Monday is 0."""
    tz: str | None
    """The name of the time zone, or None for the host's."""


class Skip(BaseModel):
    """A time at which a schedule left out a task, because an earlier run of that task was still at work."""

    key: str
    box: str
    """The name of the box that was still at work."""
    skipped_at: float


class Schedule(Record):
    table = "schedules"
    user_id: int
    name: str
    timing: Annotated[Timing, FROM_JSON]
    sealed: bytes
    """The schedule's task file, sealed."""
    tasks: int
    """The number of tasks in that file."""
    tokens: Annotated[list[str], FROM_JSON] = []
    """The names of the tokens whose caps its tasks count against. They are those of whoever set it."""
    next_at: float
    last_at: float | None = None
    failure: str = ""
    """The reason why the schedule started nothing the last time it was due, or empty if it did not fail."""
    overlap: bool = False
    """Whether a task starts even while an earlier run of it is still at work."""
    skips: Annotated[list[Skip], FROM_JSON] = []
    """The latest skip of each task that has been skipped."""
    is_paused: bool = False


class Session(Record):
    table = "sessions"
    id: str
    box_id: str
    key: str
    state: Literal["active", "stopped", "failed"] = "active"
    paused: bool = False
    """Whether a rate limit has paused the session. Its pending turns then wait until another turn is sent."""
    reason: str = ""
    options: Annotated[Options, FROM_JSON]
    created_at: float
    moved_conversation: str | None = None
    """The id of the conversation that the user brought, which the first turn resumes."""


class Span(Record):
    """A stretch of a session's events, from `seq` up to the next span.

    It is either one event of hopd's own, or lines of a run's transcript.
    """

    table = "spans"
    session_id: str
    seq: int
    kind: Literal["user", "error", "run"]
    pending: bool = False
    """Whether this is a user's turn whose run has not ended yet."""
    dropped: bool = False
    """Whether this is a user's turn that was cancelled while it waited."""
    run_number: int | None = None
    first_line: int = 0
    """The number of the line in the run's transcript at which a span of the kind `run` begins."""
    text: str = ""
    sealed_text: bytes | None = None


class Token(Record):
    table = "tokens"
    digest: str
    user_id: int
    name: str
    box_id: str | None
    """The id of the one box that the token opens, or None if the token is not tied to a box."""
    created_at: float
    fingerprint: str | None = None
    """The fingerprint of the key that the token was issued to.

    It can be None for a token from the first release, which did not record it.
    """
    workspace: str | None = None
    labels: Annotated[dict[str, str], FROM_JSON] = {}
    read_only: bool = False
    expires_at: float | None = None
    made_by: Annotated[list[str], FROM_JSON] = []
    """The names of the token that made this one, and of that one's makers. Their caps cover this token too."""


class SandboxGrant(Record):
    """Records that a token has been given a sandbox's access tokens.

    Those are derived from this row, and end with it.
    """

    table = "sandbox_grants"
    box_id: str
    token: str
    """The digest of the token."""


class WebLogin(Record):
    table = "logins"
    digest: str
    fingerprint: str
    kind: Literal["link", "cookie"]
    expires_at: float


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
    """A number that goes up each time the surface is published."""
    problems: Annotated[list[str], FROM_JSON] = []
    """What this version of the page has tried to do in a viewer, and was not allowed to."""


class SurfaceEvent(Record):
    table = "surface_events"
    seq: int
    data: str
    at: float | None
    """The time of the event, or None if an earlier release stored it."""
    version: int | None
    """The version of the page that sent the event, or None if an earlier release stored it."""


class Port(Record):
    table = "ports"
    label: str
    """The first part of the host name at which the port is served."""
    box_id: str
    port: int


class Webhook(Record):
    table = "webhooks"
    user_id: int
    sealed: bytes
    """The webhook's URL, sealed, because the URL is all that guards an ntfy topic."""
    failure: str = ""
    """The reason why the latest post failed, or empty if it did not."""
    format: NoticeFormat | None = None
    """The format of the posts. If None, the format is chosen from the webhook URL's host name."""
    digest: Annotated[Timing | None, FROM_JSON] = None
    """The timing of the daily digest, or None if the user has not asked for one."""
    digest_at: float | None = None
    """The time when the next digest is due."""
    digest_since: float = 0
    """The start of the period that the next digest covers."""


class Notice(Record):
    """A notification that is waiting to be posted to a user's webhook."""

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
    """The user's name. It is not an id, because the entry outlasts a purge of the user."""
    key: str | None
    door: str
    action: str
    subject: str
    outcome: str

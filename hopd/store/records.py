"""The rows of the database."""

import json
import time
from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_FROM_JSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
NOBODY = 0
"""The owner of a box in the warm pool."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)
    table: ClassVar[str]


class User(Record):
    table = "users"
    id: int
    name: str
    admin: bool
    created_at: float
    removed_at: float | None


class Key(Record):
    table = "keys"
    fingerprint: str
    user_id: int
    public_key: str
    created_at: float = Field(default_factory=time.time)


class Secret(Record):
    table = "secrets"
    user_id: int
    workspace: str
    """Empty for the whole account."""
    name: str
    sealed: bytes
    in_box: bool
    hosts: Annotated[list[str], _FROM_JSON] = []
    """Those whose requests are given it."""
    updated_at: float = Field(default_factory=time.time)


class State(StrEnum):
    """A box's machine."""

    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    OFF = "off"


class Status(StrEnum):
    """A box's work."""

    IDLE = "idle"
    WORKING = "working"
    NEEDS_YOU = "needs-you"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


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
    status: Status = Status.IDLE
    message: str = ""
    created_at: float = Field(default_factory=time.time)
    off_reason: str = ""
    labels: Annotated[dict[str, str], _FROM_JSON] = {}
    env: Annotated[dict[str, str], _FROM_JSON] = {}
    always_on: bool = False
    suspend_at: float | None = None
    delete_at: float | None = None
    wake: bool = False
    """If it is suspended, it has work to go on with."""
    ready: bool = False
    """Until it is, a box holds nobody's work, and a failure removes it."""
    removing: bool = False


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
    env: Annotated[dict[str, str], _FROM_JSON]
    created_at: float = Field(default_factory=time.time)
    ready: bool = False
    """One that is being made or removed, or that only serves a fork, is cleared away after a crash."""


class Run(Record):
    table = "runs"
    id: str
    box_id: str
    number: int
    key: str
    agent: str
    task: str
    out: str | None = None
    started_at: float = Field(default_factory=time.time)
    launched: bool = False
    stopping: bool = False
    reported_ok: bool | None = None
    """What the agent said of itself, which is not yet the outcome."""
    outcome: Status | None = None
    reason: str = ""
    result: str | None = None
    exit_code: int | None = None
    cost_usd: float | None = None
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
    """Set when it is the daemon that asks, whether the box may reach the host of this digest."""
    kind: AskKind
    question: str
    options: Annotated[list[str], _FROM_JSON]
    state: AskState = AskState.OPEN
    answer: str | None = None
    created_at: float = Field(default_factory=time.time)
    expires_at: float | None = None
    closed_at: float | None = None


class Contact(Record):
    table = "contacts"
    box_id: str
    host: str
    port: int
    outcome: Literal["contacted", "refused", "failed"]
    reason: str
    last_at: float = Field(default_factory=time.time)

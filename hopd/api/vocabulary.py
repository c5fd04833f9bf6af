"""The fixed sets of words that replies use, and how they write a time. The store keeps the same words."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import PlainSerializer, WithJsonSchema


class State(StrEnum):
    """The state of a box's machine."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    OFF = "off"
    ARCHIVED = "archived"


class Status(StrEnum):
    """The status of a box's work."""

    IDLE = "idle"
    WORKING = "working"
    NEEDS_YOU = "needs-you"
    RATE_LIMITED = "rate-limited"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed-out"


class AttemptKind(StrEnum):
    """Why an attempt at a task was made."""

    FIRST = "first"
    RETRY = "retry"
    """The task is run again from its beginning, in a new machine and a new conversation."""
    FOLLOW_UP = "follow-up"
    FIX = "fix"
    """A failed check was handed back to the agent, under --retries."""
    RESUME = "resume"
    """A usage limit was waited out, under --wait-for-limit."""
    REWIND = "rewind"
    """The task goes on from one of its steps, in a new machine."""
    COMBINE = "combine"
    """`merge` goes on, with another choice of the branches."""
    BY_HAND = "by-hand"
    """A push found that someone had changed the work in the kept box. Such an attempt has no run of the agent."""


AskKind = Literal["choice", "text", "approve"]
SurfaceKind = Literal["html", "browser"]
NoticeFormat = Literal["ntfy", "slack", "discord", "json"]


def iso_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Moment = Annotated[
    float, PlainSerializer(iso_time), WithJsonSchema({"type": "string", "format": "date-time"}, "serialization")
]
"""A time, in seconds since 1970. JSON shows it in ISO 8601."""

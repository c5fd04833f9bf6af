"""What hopd needs to know about an agent CLI. Adapters do no I/O, so the daemon uses them too."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from box_guest.protocol import HOME_FOLDER

_BRIEF = (Path(__file__).parent / "brief.md").read_text("utf-8")
_FLEET_BRIEF = (Path(__file__).parent / "fleet_brief.md").read_text("utf-8")
FLEET_SERVER = {"command": f"{HOME_FOLDER}/box_guest/bin/box-guest", "args": ["fleet", "mcp"]}
"""The MCP server of a box that may have boxes."""

Event = dict[str, Any]
"""One line of an agent's output. It comes from a box, so any field may be missing or of any type."""


@dataclass(frozen=True)
class Assignment:
    task: str
    cwd: str
    tools: list[str] | None = None
    trust_repo: bool = False
    model: str | None = None
    effort: str | None = None
    conversation: str | None = None
    """An earlier run's, to go on with."""
    gateway: str = ""
    """The URL, in the box, at which this run reaches the model's API."""
    credential: str = ""
    """The name of the secret that pays."""
    egress_is_open: bool = False
    scratch: str = ""
    """Where `box-guest launch` puts what it prepares."""
    spawn: int = 0
    """How many boxes of its own the box may have."""
    stops_at_a_failure: bool = False
    """For a script of several commands, such as a check: any that fails is the end of it."""
    how_it_is_judged: str = ""
    """What becomes of a delegated task's work, for the end of the brief."""

    @property
    def brief(self) -> str:
        return _BRIEF + _FLEET_BRIEF.format(spawn=self.spawn) * bool(self.spawn) + self.how_it_is_judged


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    stdin: str
    env: dict[str, str] = field(default_factory=dict)
    """For the agent alone: the commands that it runs do not get these."""
    files: dict[str, str] = field(default_factory=dict)
    """Written into the run's folder first."""
    fatal_warning: str = ""
    """If the agent prints this on stderr, it is ended and has failed."""


@dataclass(frozen=True)
class Report:
    """What the agent says of its own run. None means that this event does not say."""

    ok: bool | None = None
    """Set by its last word."""
    result: str | None = None
    conversation: str | None = None
    resets_at: float | None = None
    reason: str = ""
    credential_rejected: bool = False
    rate_limited: bool = False
    at_work: bool = False
    """It has begun a turn, so an earlier `ok` was not its last word."""
    used_a_tool: bool = False
    background: Literal["", "commands", "agents"] | None = None
    """What it has running in the background. It begins another turn when that ends."""
    denials: list[dict[str, str]] = field(default_factory=list)
    """The `tool` and `subject` of each call that a rule denied."""


@dataclass(frozen=True)
class Step:
    """One thing to tell a reader."""

    kind: Literal["text", "tool", "output", "problem"]
    text: str
    tool: str = ""
    call: str = ""
    """Pairs a tool's use with its output, or its problem."""
    given: Event = field(default_factory=dict)
    """The rest of the tool's input."""


class Adapter(Protocol):
    credentials: tuple[str, ...]
    """The secrets that can pay for it. The first is the one to recommend."""
    prints_events: bool
    """Whether its lines are JSON events, the last of which says how it went."""

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        """How to start it, given a folder of the run's own. Raises CommandError for an option that it lacks."""

    def conversation_files(self, conversation: str) -> list[str]:
        """Patterns, from the home folder, for the files with which another box could go on with it."""

    def is_heartbeat(self, event: Event) -> bool:
        """Whether it prints this merely because time has passed."""

    def report(self, event: Event) -> Report | None:
        """The report that this event holds, if any. For each field, the last one counts."""

    def steps(self, event: Event) -> Iterator[Step]: ...


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def fields_of(value: object) -> Event:
    return value if isinstance(value, dict) else {}


def items_of(value: object) -> list[Any]:
    return value if isinstance(value, list) else []

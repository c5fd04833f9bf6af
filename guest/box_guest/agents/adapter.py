"""What hopd needs to know about an agent CLI. Adapters do no I/O, so the daemon uses them too."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from box_guest.protocol import BOX_GUEST_FOLDER

_BRIEF = (Path(__file__).parent / "brief.md").read_text("utf-8")
_FLEET_BRIEF = (Path(__file__).parent / "fleet_brief.md").read_text("utf-8")
FLEET_SERVER = {"command": f"{BOX_GUEST_FOLDER}/box_guest/bin/box-guest", "args": ["fleet", "mcp"]}
"""The MCP server of a box that may have boxes."""
USUAL_CONTEXT = 128_000
"""The context that is assumed for a model which the agent does not know."""

Event = dict[str, Any]
"""One line of an agent's output. It comes from a box, so any field may be missing or of any type."""


@dataclass(frozen=True)
class Image:
    """A picture that the model is to see."""

    path: str
    """Where the box has it."""
    media_type: str
    base64: str


@dataclass(frozen=True)
class Assignment:
    """What a run asks of an agent, in terms that are the same for every agent."""

    task: str
    cwd: str
    tools: list[str] | None = None
    trust_repo: bool = False
    model: str | None = None
    effort: str | None = None
    conversation: str | None = None
    """The id of an earlier run's conversation, which this run continues."""
    gateway: str = ""
    """The URL, in the box, at which this run reaches the model's API."""
    credential: str = ""
    """The name of the secret that pays for the model's API. It is empty if the run uses an endpoint."""
    endpoint_api: str = ""
    """The API of the user's endpoint, if the run uses one: "anthropic" or "openai"."""
    small_model: str | None = None
    """The endpoint's model for small jobs, such as a summary."""
    context: int | None = None
    """How many tokens the endpoint's model takes, if the user has said."""
    egress_is_open: bool = False
    scratch: str = ""
    """Where `box-guest launch` puts what it prepares."""
    spawn: int = 0
    """How many boxes of its own the box may have."""
    stops_at_a_failure: bool = False
    """Whether a script of several commands, such as a check, ends at the first command that fails."""
    is_a_set_up: bool = False
    """Whether the script is a task's set-up, whose variables and processes are noted once it has succeeded."""
    how_it_is_judged: str = ""
    """Text for the end of the brief, which tells the agent what becomes of a delegated task's work."""
    images: list[Image] = field(default_factory=list)
    only_plans: bool = False
    """Whether the agent is to write a plan, and change nothing."""
    notes_steps_as: str = ""
    """The run's id, if the work is to be noted after each tool call."""

    @property
    def longest_reply(self) -> int:
        """The tokens that a reply may take. A server refuses a request whose reply might not fit in the context."""
        return min(32_000, (self.context or USUAL_CONTEXT) // 4)

    @property
    def brief(self) -> str:
        """The instructions that hopd gives the agent, besides the task."""
        fleet_brief = _FLEET_BRIEF.format(spawn=self.spawn) if self.spawn else ""
        return _BRIEF + fleet_brief + self.how_it_is_judged


@dataclass(frozen=True)
class Launch:
    """How to start an agent's process."""

    argv: list[str]
    stdin: str
    env: dict[str, str] = field(default_factory=dict)
    """Variables for the agent alone. The commands that it runs do not get them."""
    files: dict[str, str] = field(default_factory=dict)
    """The text of each file, by name, to write into the run's folder before the agent starts."""
    fatal_warning: str = ""
    """Text that ends the run as a failure, if the agent prints it on stderr."""


@dataclass(frozen=True)
class Report:
    """What the agent says of its own run. None means that this event does not say."""

    ok: bool | None = None
    """Whether the agent succeeded. Only an event that ends a turn sets this."""
    result: str | None = None
    conversation: str | None = None
    resets_at: float | None = None
    """The Unix time at which the rate limit that stopped the agent is reset."""
    reason: str = ""
    credential_rejected: bool = False
    rate_limited: bool = False
    at_work: bool = False
    """Whether the agent has begun a turn, in which case an earlier `ok` was not final."""
    used_a_tool: bool = False
    background: Literal["", "commands", "agents"] | None = None
    """What the agent has running in the background. It begins another turn when that ends."""
    denials: list[dict[str, str]] = field(default_factory=list)
    """The `tool` and `subject` of each call that a rule denied."""
    took_message: str = ""
    """The id of a message that the agent has just taken into its conversation."""


@dataclass(frozen=True)
class Step:
    """One item in the narration of a run: the agent's words, a use of a tool, the tool's output, or a problem."""

    kind: Literal["text", "tool", "output", "problem"]
    text: str
    tool: str = ""
    call: str = ""
    """The id of the tool call, which pairs a tool's use with its output or its problem."""
    given: Event = field(default_factory=dict)
    """The tool's input, except for the field that is shown as `text`."""


@dataclass(frozen=True)
class Call:
    """A tool call in a session file."""

    id: str
    tool: str
    subject: str
    end: int
    """Where to cut the file, so that the conversation ends with the call's result."""
    is_noted: bool
    """Whether the work is sure to have been noted after it."""


class Steering(Protocol):
    """What it takes to give an agent messages in mid-run, and to cut or move its conversation."""

    end_of_a_turn: str
    """A pattern for the line of output after which the agent waits for a message, or for the end of its input."""

    def message(self, message_id: str, text: str, images: list[Image], *, interrupts: bool) -> str:
        """Returns what to write to the agent's stdin."""

    def receipt(self, message_id: str) -> str:
        """Returns a pattern for the line of output which says that the message is no longer waiting."""

    def calls_in(self, session: bytes) -> Iterator[Call]:
        """Yields the calls that have a result, but for those of subagents."""

    def cut_after(self, session: bytes, calls: list[Call]) -> bytes:
        """Returns the session file with these first calls of it, and nothing that the agent did after them."""

    def moved(self, session: str, conversation: str) -> tuple[str, bytes]:
        """Returns a user's session file under a new id, and its path from the home. Raises CommandError."""

    def command_to_open(self, conversation: str) -> str:
        """Returns the command that opens the agent's own terminal interface on a conversation."""


class Adapter(Protocol):
    steering: Steering | None
    prints_events: bool
    """Whether the agent's lines of output are JSON events, the last of which says how the run went."""

    def credentials_for(self, model: str | None) -> tuple[str, ...]:
        """Returns the names of the secrets that can pay for the model. The first is the one to recommend."""

    def launch(self, assignment: Assignment, folder: str) -> Launch:
        """Returns how to start the agent, given a folder of the run's own.

        Raises CommandError if the assignment has an option that this agent lacks.
        """

    def conversation_files(self, conversation: str) -> list[str]:
        """Returns glob patterns, from the home, for the files with which another box can resume a conversation."""

    def is_heartbeat(self, event: Event) -> bool:
        """Returns whether the agent prints this event merely because time has passed."""

    def report(self, event: Event) -> Report | None:
        """Returns the report that this event holds, if any. For each field, the last report that sets it counts."""

    def steps(self, event: Event) -> Iterator[Step]:
        """Yields the steps that narrate this event."""


def text_of(value: object) -> str:
    """Returns an untrusted value if it is a string, and an empty string otherwise."""
    return value if isinstance(value, str) else ""


def fields_of(value: object) -> Event:
    """Returns an untrusted value if it is a dict, and an empty dict otherwise."""
    return value if isinstance(value, dict) else {}


def items_of(value: object) -> list[Any]:
    """Returns an untrusted value if it is a list, and an empty list otherwise."""
    return value if isinstance(value, list) else []

"""Runs of an agent: how one is set up, its log, its questions, and conversations."""

from typing import Annotated

from pydantic import Field

from hopd.api.fields import (
    Argument,
    AttemptNumber,
    BoxName,
    CommaList,
    Count,
    FirstEvent,
    Follow,
    Reply,
    Request,
    Selection,
    Text,
)
from hopd.api.steering import WithAConversation
from hopd.api.vocabulary import AskKind, Moment


class AgentOptions(Request):
    """How an agent is started. The store keeps each of these fields as it is, in a run's `options`."""

    cwd: str | None = None
    """Where to work. By default, the box's one repository, or its home."""
    agent_cli: str | None = None
    """The agent: claude-code, codex or opencode. By default, the image's."""
    model: str | None = None
    """A model's name or alias."""
    endpoint: str | None = None
    """The stored model server to use, or none for the model's maker."""
    effort: str | None = None
    """How hard the model thinks."""
    trust_repo: bool = False
    """Run the repository's hooks and MCP servers too."""


class AgentChoices(AgentOptions):
    """Adds the options of an agent that are parsed before they are stored."""

    tools: CommaList = None
    """Allow only these tools, such as Read or Bash(git *), joined by commas."""


class ReadLog(Request):
    """Show a run's transcript"""

    box: BoxName
    run: Count | None = None
    """A run's number. By default, the delegated run or else the latest."""
    attempt: AttemptNumber = None
    start: FirstEvent = 0
    follow: Follow = False


class ReadTrace(Request):
    """Show what the model was sent, and said"""

    box: BoxName
    run: Count | None = None
    """A run's number, or 0 for the requests outside any run."""
    start: FirstEvent = 0
    follow: Follow = False


class Event(Reply):
    seq: int
    data: str


class Events(Reply):
    events: list[Event]
    next: int
    """Where the next page starts."""
    truncated: bool
    """Whether the oldest events were dropped, to keep within the limit of a transcript."""
    run: int | None = Field(None, exclude=True)
    """The number of the run that the events are of. It is sent only in the id of a streamed event."""


class TraceEvents(Events):
    run: int


class Stop(Selection):
    """End a box's run, and all that it started"""


def _is_absent(value: object) -> bool:
    return value is None


class Stopped(Reply):
    stopped: list[int | str]
    """The numbers of the runs, if one box was named. Otherwise, the names of the boxes that were at work."""
    session: str | None = Field(None, exclude_if=_is_absent)
    """The session that goes on, if it has turns waiting."""
    turns_waiting: int | None = Field(None, exclude_if=_is_absent)
    children: list[str] | None = Field(None, exclude_if=_is_absent)
    """The box's own boxes that were stopped with it."""


class ListAsks(Request):
    """List the questions that wait for you"""

    follow: Follow = False


class AskView(Reply):
    id: str
    box: str
    question: str
    kind: AskKind
    options: list[str]
    created_at: Moment
    expires_at: Moment | None
    """When the question stops waiting, by its asker's timeout or by --answer-within."""
    default: str | None
    """The answer that the asker then gets, if that is known."""


class Answer(Request):
    """Answer a question"""

    id: Annotated[str, Argument()]
    """The question's id."""
    answer: Annotated[Text, Argument("TEXT", "the answer", is_free_text=True, may_look_like_an_option=True)]
    """An option or its number, yes or no for an approval, or any text."""


class Answered(Reply):
    id: str
    answer: str | None


SessionId = Annotated[str, Argument("ID"), Field(description="The session's id.")]


class StartSession(WithAConversation, AgentChoices):
    """Start a conversation with a box's agent"""

    box: BoxName
    prompt: Annotated[Text | None, Argument("TEXT", "the prompt", is_free_text=True)] = None
    """The first turn."""


class SendTurn(Request):
    """Give the agent its next turn"""

    session: SessionId
    text: Annotated[Text, Argument("TEXT", "the turn", is_free_text=True, may_look_like_an_option=True)]
    """What to tell the agent. It waits for the turns before it."""


class ListSessions(Request):
    """List your sessions"""


class ReadSession(Request):
    """Show a conversation"""

    session: SessionId
    start: FirstEvent = 0
    follow: Follow = False


class StopSession(Request):
    """End a conversation, and its turn"""

    session: SessionId


class SessionRef(Reply):
    session: str


class SessionView(SessionRef):
    box: str
    state: str
    reason: str
    model: str | None
    effort: str | None
    turns_waiting: int
    created_at: Moment

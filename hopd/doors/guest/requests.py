"""What a box may ask for. Only these fields, within these sizes, are kept of what it sends."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Base64Bytes, BaseModel, BeforeValidator, Field, TypeAdapter

from box_guest.protocol.requests import RecordKind
from box_guest.protocol.text import well_formed
from hopd.api.vocabulary import AskKind, SurfaceKind


def _only_strings(env: dict[Any, Any]) -> dict[Any, Any]:
    """Checks that each value is a string.

    pydantic's own strings cannot be used, since an environment may hold bytes that are not text, which they refuse.
    """
    if not all(isinstance(value, str) for value in env.values()):
        raise ValueError("an environment holds only strings")
    return env


_WELL_FORMED = BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)
Text = Annotated[str, Field(max_length=1024 * 1024), _WELL_FORMED]
Word = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$"), _WELL_FORMED]


class StartAgent(BaseModel):
    op: Literal["agent.start"]
    key: Word
    task: Text
    cwd: Word
    env: Annotated[dict[Any, Any], Field(max_length=10_000), AfterValidator(_only_strings)]
    trust_repo: bool = False
    tools: Annotated[list[Word], Field(max_length=256)] | None
    model: Word | None
    effort: Word | None
    agent_cli: Word | None = None
    endpoint: Word | None = None
    out: Word | None


class FollowAgent(BaseModel):
    op: Literal["agent.follow"]
    run: Word
    raw: bool
    start: int = Field(0, ge=0)


class StopAgent(BaseModel):
    op: Literal["agent.stop"]
    run: Word


class StartSession(BaseModel):
    op: Literal["session.start"]
    key: Word
    prompt: Text | None
    cwd: Word
    model: Word | None
    effort: Word | None
    agent_cli: Word | None = None
    endpoint: Word | None = None
    tools: Annotated[list[Word], Field(max_length=256)] | None = None
    trust_repo: bool = False


class Ask(BaseModel):
    op: Literal["ask"]
    question: Text
    kind: AskKind
    options: list[Text] = Field(max_length=256)
    timeout: float | None = Field(gt=0, lt=1e9)
    run: Word | None
    has_default: bool = False
    default: Text | None = None
    id: Word | None = None
    """The question's id. This and `deadline` are set only when the call is repeated on a new link."""
    deadline: float | None = Field(None, gt=0, lt=1e12)


class Collect(BaseModel):
    """Says that the box has received the answer to a question."""

    op: Literal["ask.collect"]
    id: Word


class SetStatus(BaseModel):
    op: Literal["status"]
    status: Literal["working", "needs-you", "done", "failed", "idle"]
    message: Text


class Info(BaseModel):
    op: Literal["info"]
    as_json: bool


class Publish(BaseModel):
    op: Literal["surface"]
    name: Word
    kind: SurfaceKind
    content: Base64Bytes
    caption: Text = ""


class ReadEvents(BaseModel):
    op: Literal["surface.events"]
    name: Word
    start: int = Field(ge=0, lt=2**62)
    wait: bool
    version: Annotated[int, Field(ge=1, lt=2**62)] | Literal["current"] | None = None


class Explain(BaseModel):
    """Asks what became of the box's latest attempt to reach a host."""

    op: Literal["explain"]
    host: Word


class Connect(BaseModel):
    op: Literal["connect"]
    host: Word
    port: int = Field(gt=0, lt=65536)
    confirm: bool = False
    """Whether the box waits for a message from the daemon before it lets its client connect."""


class Resolve(BaseModel):
    op: Literal["resolve"]
    name: str = Field(max_length=253)
    kind: RecordKind


class Environment(BaseModel):
    """Asks for the variables that the box's services are given."""

    op: Literal["environment"]


class MaySpawn(BaseModel):
    """Asks whether the box may run boxes of its own."""

    op: Literal["fleet"]


class Service(BaseModel):
    """Turns the rest of the stream over to the shared drive's SFTP server, or to the model gateway."""

    op: Literal["drive", "gateway"]


Call = (
    StartAgent
    | FollowAgent
    | StopAgent
    | StartSession
    | Ask
    | Collect
    | SetStatus
    | Info
    | Publish
    | ReadEvents
    | Explain
    | Environment
    | MaySpawn
)
Request = Call | Connect | Resolve | Service
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="op")])

"""The model servers that a user has stored."""

from typing import Annotated, Literal

from pydantic import Field

from hopd.api.account import OneWorkspace
from hopd.api.fields import KIB, Argument, Content, FromStdin, Reply, Request

MAX_KEY = 8 * KIB
NO_ENDPOINT = "none"
"""As an endpoint's name, this means the model's maker, although there is a default endpoint."""

Api = Literal["anthropic", "openai"]
Auth = Literal["bearer", "api-key"]
EndpointName = Annotated[str, Argument(), Field(description="The endpoint's name.")]
ModelName = Annotated[str, Field(min_length=1, max_length=100)]


class SetEndpoint(Request):
    """Store a model server"""

    name: EndpointName
    url: Annotated[str, Argument("URL")]
    """Its base URL, with or without /v1."""
    key: Annotated[Content, FromStdin("its key, which may be empty", MAX_KEY)] = b""
    """The key itself."""
    api: Api
    """The API that it speaks: anthropic or openai."""
    auth: Auth | None = None
    """How the key is sent: bearer or api-key. By default, as that API's maker takes it."""
    model: ModelName | None = None
    """The model for runs that name none."""
    small_model: ModelName | None = None
    """The model for an agent's small jobs. By default, the same."""
    context: Annotated[int, Field(ge=1024, le=100_000_000)] | None = None
    """How many tokens the model takes. If the agent does not know the model, 128000."""
    free: bool = False
    """Count its tokens as costing nothing."""
    default: bool = False
    """Use it for runs that name no endpoint."""
    workspace: OneWorkspace = None
    shared: bool = False
    """Let every user use it. For admins."""


class ListEndpoints(Request):
    """List the model servers that you can use"""


class RemoveEndpoint(Request):
    """Remove a model server"""

    name: EndpointName
    workspace: OneWorkspace = None


class TryEndpoint(Request):
    """Try a model server, and say what to change"""

    name: EndpointName
    model: ModelName | None = None
    """Try this model, and not its own."""
    workspace: OneWorkspace = None


class EndpointView(Reply):
    name: str
    url: str
    api: Api
    auth: Auth
    has_key: bool
    model: str | None
    small_model: str | None
    context: int | None
    free: bool
    default: bool
    workspace: str | None
    shared: bool


class TrialFinding(Reply):
    check: Literal["address", "key", "model", "streaming", "tool calls", "tokens", "context", "price"]
    verdict: Literal["ok", "caution", "fault", "not tried"]
    found: str = ""
    fix: str = ""
    """What to change."""


class EndpointTrial(Reply):
    ok: bool
    """Whether no check found a fault."""
    findings: list[TrialFinding]

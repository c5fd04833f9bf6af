"""What a user keeps for their boxes and their programs: secrets, home files and tokens."""

from typing import Annotated

from pydantic import Field

from hopd.api.fields import (
    KIB,
    Amount,
    Argument,
    BoxName,
    Content,
    Door,
    FromStdin,
    Labels,
    Names,
    Only,
    Reply,
    Request,
    Workspace,
)
from hopd.api.vocabulary import Moment

MAX_SECRET = 64 * KIB
_LINE_ENDING = 2

SecretName = Annotated[str, Argument(), Field(description="The environment variable's name.")]
OneWorkspace = Annotated[Workspace, Field(description="A workspace, instead of the whole account.")]


class SetSecret(Request):
    """Store a secret"""

    name: SecretName
    value: Annotated[Content, FromStdin("a secret's value", MAX_SECRET + _LINE_ENDING)]
    """The secret itself."""
    workspace: OneWorkspace = None
    hosts: Annotated[Names, Field(validation_alias="host")] = []
    """Keep the secret out of boxes, and add it to HTTPS requests to this host."""
    git_only: bool = False
    """Add it only to git's requests, and let it push only hopd/* branches."""
    query: str | None = None
    """Also put it in this parameter of those requests' URLs."""
    in_box: bool = False
    """Put an agent credential's real value in boxes."""


class ListSecrets(Request):
    """List your secrets, and which one pays"""


class RemoveSecret(Request):
    """Remove a secret"""

    name: SecretName
    workspace: OneWorkspace = None


class SecretView(Reply):
    name: str
    in_box: bool
    hosts: list[str]
    git_only: bool
    query: str | None
    workspace: str | None
    pays: bool
    """Whether it is the credential that an agent's requests are sent with."""
    is_credential: bool = Field(exclude=True)


class SetHome(Request):
    """Give new boxes the files of a tar"""

    workspace: OneWorkspace = None


class ListHomes(Request):
    """List the files that new boxes get"""


class RemoveHome(Request):
    """Stop giving new boxes those files"""

    workspace: OneWorkspace = None


class HomeView(Reply):
    workspace: str | None
    files: list[str]
    size: int
    updated_at: Moment


class RemovedHome(Reply):
    removed: list[str | None]
    """The workspace whose files were removed, or null for the account's."""


class ServeMcp(Request):
    """Serve MCP on stdin and stdout"""


class Attach(Request):
    """Give one box to an outside agent, over MCP"""

    box: BoxName
    keep_alive: Annotated[bool, Only(Door.CLI)] = False
    """Stay, and hold the box awake."""


class Attachment(Reply):
    provider: str
    sandboxId: str
    mcpUrl: str
    token: str
    tokenName: str
    authHeaders: dict[str, str]
    allowOrigin: str


class TokenOptions(Request):
    labels: Labels = []
    """Reach only the boxes with this KEY=VALUE, which new ones get."""
    workspace: Workspace = None
    """Reach only this workspace. With a label, that is `default` unless you name another."""
    read_only: bool = False
    """Allow only looking."""
    ttl: Amount = None
    """End the token after this long."""


TokenName = Annotated[str, Argument(), Field(description="The token's name.")]


class NewToken(TokenOptions):
    """Make a token for the HTTP API and MCP"""

    name: TokenName


class IssuedToken(Reply):
    name: str
    token: str
    """The token itself, which cannot be had again."""
    url: str
    """Where MCP is served."""


class ListTokens(Request):
    """List your tokens"""


class TokenView(Reply):
    name: str
    box: str | None
    """The id of the one box that it opens, if `attach` made it."""
    created_at: Moment
    workspace: str | None
    labels: dict[str, str]
    read_only: bool
    expires_at: Moment | None


class RemoveToken(Request):
    """Revoke a token"""

    name: TokenName


class NewE2bKey(TokenOptions):
    """Print the variables that point E2B's SDKs here"""


class E2bVariables(Reply):
    E2B_API_URL: str
    E2B_SANDBOX_URL: str
    E2B_API_KEY: str

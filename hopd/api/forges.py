"""The forges that a user has stored a token for."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from hopd.api.account import OneWorkspace
from hopd.api.fields import KIB, Argument, Content, FromStdin, Reply, Request
from hopd.api.vocabulary import Moment

MAX_TOKEN = 4 * KIB

ForgeKind = Literal["github", "gitlab", "gitea"]
ForgeHost = Annotated[str, Argument(), Field(description="The host in its repositories' URLs, with :PORT if not 443.")]


class Trouble(StrEnum):
    """How a call to a forge failed."""

    DOWN = "down"
    SLOW = "slow"
    RATE_LIMITED = "rate_limited"
    TOKEN_REFUSED = "token_refused"
    NOT_FOUND = "not_found"
    REFUSED = "refused"


class SetForge(Request):
    """Store a token for GitHub, GitLab or Gitea"""

    host: ForgeHost
    token: Annotated[Content, FromStdin("the forge's token", MAX_TOKEN)]
    """The token itself."""
    kind: ForgeKind | None = None
    """One of github, gitlab and gitea. Forgejo is gitea. It is known for github.com and gitlab.com."""
    api: str | None = None
    """The URL of its API, if that is not in the usual place."""
    workspace: OneWorkspace = None


class ListForges(Request):
    """List your forges, and how each last failed"""


class RemoveForge(Request):
    """Remove a forge's token"""

    host: ForgeHost
    workspace: OneWorkspace = None


class ForgeFailure(Reply):
    trouble: Trouble
    message: str
    at: Moment
    until: Moment | None
    """When a rate limit lifts."""
    is_over: bool
    """Whether a call has succeeded since."""


class ForgeView(Reply):
    host: str
    kind: ForgeKind
    api: str
    workspace: str | None
    account: str | None
    """The token's account, or null if the forge has not answered yet."""
    last_failure: ForgeFailure | None

"""Spending caps: what a user, a project or a token may spend in a day or a month."""

from typing import Annotated, Literal

from pydantic import Field

from hopd.api.fields import Amount, Argument, Reply, Request
from hopd.api.vocabulary import Moment

Per = Literal["day", "month"]
CapKind = Literal["user", "project", "token"]


class CapSubject(Request):
    """Says what a cap is on. With none of these fields, it is on the caller."""

    project: str | None = None
    """The cap is on your boxes that have the label project=NAME."""
    token: str | None = None
    """Or on the work that your token of this name starts."""
    user: str | None = None
    """Or on this user, who cannot lift it. For admins."""


class SetCap(CapSubject):
    """Cap the spending of a day or a month. By default, the cap is on all that you spend"""

    dollars: Annotated[Amount, Argument(), Field(description="The most to spend, in US dollars.")]
    per: Per
    """day or month, in UTC."""


class ListCaps(Request):
    """List the caps, and what is spent"""


class RemoveCap(CapSubject):
    """Remove a cap. By default, it is the one on all that you spend"""

    per: Per | None = None
    """day or month. By default, both."""


class CapView(Reply):
    kind: CapKind
    name: str
    """The name of the user, the project or the token."""
    per: Per
    dollars: float
    """The cap as it was set."""
    limit_usd: float
    """The cap in the present period. It is above `dollars` if an answer has raised it."""
    spent_usd: float
    """What has been spent in the present period, without the share of models that have no price."""
    reached: bool
    resets_at: Moment
    set_by_admin: bool
    """Whether it was set with `user`, so that its user cannot lift it."""

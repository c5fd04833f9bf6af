"""The records of users' forges."""

from typing import Annotated

from pydantic import BaseModel

from hopd.api.forges import ForgeKind, Trouble
from hopd.store.records import FROM_JSON, Record


class LastFailure(BaseModel):
    trouble: Trouble
    message: str
    at: float
    until: float | None = None
    """When a rate limit lifts."""
    is_over: bool = False
    """Whether a call has succeeded since."""


class StoredForge(Record):
    """A forge that a user has a token for. The token is a row of `secrets`, and this row goes when that one does."""

    table = "forges"
    user_id: int
    workspace: str
    """The workspace that the forge is for, or empty if it is for the whole account."""
    host: str
    """The host in the URLs of its repositories, with :PORT unless that is 443."""
    kind: ForgeKind
    api: str
    secret_name: str
    account: str | None = None
    last_failure: Annotated[LastFailure | None, FROM_JSON] = None

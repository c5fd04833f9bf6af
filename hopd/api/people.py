"""The daemon and those who use it: their keys, their quotas, and what they did."""

from typing import Annotated

from pydantic import Field

from hopd.api.fields import MIB, Amount, Argument, Content, FromStdin, Names, Reply, Request
from hopd.api.vocabulary import Moment

MAX_KEY_FILE = MIB

PublicKeys = Annotated[
    Content, FromStdin("the public key", MAX_KEY_FILE), Field(description="Public keys, one to a line.")
]
UserName = Annotated[str, Argument(), Field(description="The user's name.")]


class ShowVersion(Request):
    """Show the daemon's version"""


class Version(Reply):
    version: str


class ListDrivers(Request):
    """List the ways of running boxes"""


class DriverView(Reply):
    name: str
    state: str
    isolation: str
    capabilities: dict[str, bool]
    note: str


class WhoAmI(Request):
    """Show your name, keys, limits and use"""


class UserView(Reply):
    name: str
    admin: bool
    keys: list[str]
    """The fingerprints of the user's keys."""


class AccountView(UserView):
    use: dict[str, int | None]
    """Sizes are in bytes. `boxes` counts the archived too, and `live_boxes` is what the quota counts."""
    limits: dict[str, int | None]


class AddKeys(Request):
    """Add public keys to log in with"""

    keys: PublicKeys


class AddedKeys(Reply):
    keys: list[str]


class ListKeys(Request):
    """List your keys"""


class KeyView(Reply):
    fingerprint: str
    comment: str
    current: bool
    """Whether the caller logged in with this key, or holds a token that was issued to it."""
    created_at: Moment


class RemoveKeys(Request):
    """Remove keys, with their connections and tokens"""

    fingerprint: Annotated[Names, Argument()] = []
    """A key's fingerprint, the start of it, or the key's comment."""


class AddUser(Request):
    """Add a user, with their public keys"""

    name: UserName
    keys: PublicKeys
    admin: bool = False
    """Make the user an admin."""


class ListUsers(Request):
    """List the users"""

    removed: bool = False
    """List those whose data awaits a purge."""


class RemoveUser(Request):
    """Cut a user off, and stop their agents"""

    name: UserName
    purge: bool = False
    """Delete all of their data too."""


class RemovedUser(Reply):
    removed: list[str]
    purged: bool


class SetQuota(Request):
    """Show or set a user's quotas"""

    name: UserName
    boxes: Amount = None
    """How many boxes, not counting the archived; or none."""
    memory: str | None = None
    """The memory of their running boxes, such as 8G; or none."""
    disk: str | None = None
    """The disk space of their boxes and snapshots; or none."""
    wrk: str | None = None
    """The size of all their /wrk drives; or none."""


class QuotaView(Reply):
    name: str
    limits: dict[str, int | None]
    use: dict[str, int | None]


class ReadAudit(Request):
    """Show who did what (for admins)"""

    user: str | None = None
    """Show only what this user did."""
    limit: Annotated[int, Field(gt=0, le=100_000)] = 100
    """How many of the latest entries to show."""


class AuditView(Reply):
    at: Moment
    user: str
    key: str | None
    door: str
    action: str
    subject: str
    outcome: str

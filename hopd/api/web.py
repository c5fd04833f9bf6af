"""The dashboard's logins, the pages that boxes publish, and notifications."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hopd.api.fields import MIB, Argument, Count, FirstEvent, Reply, Request, TimeZone
from hopd.api.vocabulary import Moment, NoticeFormat, SurfaceKind

MAX_PAGE = 2 * MIB


class LogIn(Request):
    """Print a one-time link to the dashboard"""


class LoginLink(Reply):
    url: str
    expires_in: int


class LogOut(Request):
    """Log all of your browsers out"""


class LoggedOut(Reply):
    ended: int
    """How many logins and unused links were ended."""


class ListSurfaces(Request):
    """List the pages that your boxes have published"""


class SurfaceRequest(Request):
    name: Annotated[str, Argument()]
    """The surface's name."""
    box: str | None = None
    """The box that the surface belongs to. Give it if several boxes use that name."""


class Publish(SurfaceRequest):
    """Publish a page that only you can open. The same name again updates it, in open viewers too"""

    html: Annotated[str, Field(max_length=MAX_PAGE)]
    """A page that is whole in itself: inline scripts and styles work, and nothing is fetched."""


class Unpublish(SurfaceRequest):
    """Remove a surface"""


class SurfaceView(Reply):
    id: str
    name: str
    box: str | None
    kind: SurfaceKind
    url: str
    caption: str
    updated_at: Moment
    version: int


class ReadSurfaceEvents(SurfaceRequest):
    """Read the clicks and forms that a surface has sent back"""

    start: FirstEvent = 0
    version: Count | Literal["current"] | None = None
    """Take only the events of this version of the page, or of the current one."""


class SurfaceEvents(Reply):
    events: list[dict[str, Any]]
    next: int
    truncated: bool
    """Whether events are missing: earlier ones that are no longer kept, or later ones, which begin at `next`."""
    version: int
    problems: list[str]
    """What the present version of the page has tried to do in a viewer, and was not allowed to."""


class SetWebhook(Request):
    """Post to this URL when a box needs you or ends"""

    url: Annotated[str, Argument(from_stdin_as="the URL")]
    """Such as an ntfy topic's."""
    format: NoticeFormat | None = None
    """ntfy, slack, discord or json. By default, what the URL's host suggests, or else ntfy."""
    digest: str | None = None
    """Post all but questions as one digest a day, at HH:MM."""
    tz: TimeZone = None


class TryWebhook(Request):
    """Post a notice now"""


class Delivered(Reply):
    delivered: bool


class ShowWebhook(Request):
    """Show your webhook's host and latest failure"""


class WebhookView(Reply):
    host: str
    format: NoticeFormat | None
    digest: str | None
    failure: str | None


class RemoveWebhook(Request):
    """Stop posting"""

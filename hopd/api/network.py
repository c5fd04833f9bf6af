"""Where a box may connect, and which of its ports can be reached."""

from typing import Annotated

from hopd.api.fields import Argument, BoxName, Names, Reply, Request
from hopd.api.vocabulary import Moment


class ShowEgress(Request):
    """Show a box's policy, and the hosts it tried"""

    box: BoxName


class SetEgress(Request):
    """Change a box's policy, at once"""

    box: BoxName
    policy: Annotated[Names, Argument()] = []
    """open, none, ask, or hosts with commas: github.com,*.example.org"""


class ContactView(Reply):
    host: str
    port: int
    outcome: str
    reason: str
    last_at: Moment


class EgressPolicy(Reply):
    policy: str


class EgressView(EgressPolicy):
    hosts: list[ContactView]


class PortRequest(Request):
    box: BoxName
    port: Annotated[int, Argument()]
    """The port that the box's HTTP server listens on."""


class Expose(PortRequest):
    """Give a box's HTTP server a URL, for you alone"""


class Unexpose(PortRequest):
    """Take that URL away"""


class BoxPort(Reply):
    box: str
    port: int


class ExposedPort(BoxPort):
    url: str

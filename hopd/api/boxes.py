"""Making, listing, copying, suspending and removing boxes."""

from typing import Annotated, Literal

from pydantic import Field

from hopd.api.fields import (
    NOT_OVER_MCP,
    Amount,
    Argument,
    AttemptNumber,
    BoxName,
    CommaList,
    Door,
    Labels,
    Names,
    Numbers,
    Only,
    Pairs,
    Reply,
    Request,
    Selection,
    ShortFlag,
    Text,
    Workspace,
)
from hopd.api.pull_requests import PullRequestView
from hopd.api.runs import AskView
from hopd.api.vocabulary import Moment, State, Status

MAX_SEARCH = 200


class BoxView(Reply):
    id: str
    name: str
    image: str
    workspace: str
    size: str
    state: State
    status: Status
    message: str
    log: bool
    """Whether the box has had a run, and so has a log."""
    labels: dict[str, str]
    created_at: Moment
    task: str | None
    result: str | None
    exit_code: int | None
    cost_usd: float | None
    node: str
    node_lost: bool
    parent: str | None
    """The name of the box that made this one."""
    pull_request: PullRequestView | None = None


class MachineOptions(Request):
    """What a new box is made of, whether or not it is for a task."""

    image: str | None = None
    """One that images lists. By default base, or claude-code for an agent's task."""
    workspace: Workspace = None
    """The workspace whose /wrk and secrets the box has."""
    size: str | None = None
    """small, medium or large. By default, medium."""
    snapshot: str | None = None
    """Start from a copy of this snapshot."""
    egress: CommaList = None
    """What the box may reach: open, none, ask, or hosts with commas."""
    labels: Labels = []
    """A KEY=VALUE by which to find the box."""
    env: Pairs = []
    """A KEY=VALUE for the environment of every command."""
    spawn: int = 0
    """How many boxes of its own the box may have at once."""


class Deadlines(Request):
    ttl: Amount = None
    """Suspend the box after this long, whatever it is doing."""
    delete_after: Amount = None
    """Remove the box after this long, whatever it is doing; or never."""
    always_on: bool = False
    """Never suspend the box for being idle."""


class NewBox(Deadlines, MachineOptions):
    """Make a box, with more options than a login has"""

    box: Annotated[str, Argument(), Field(validation_alias="name")]
    """The new box's name."""
    project: str | None = None
    """Start from this project's prepared machine, at the newest commit."""
    pip: Names = []
    """A package to install first."""
    ports: Annotated[Numbers, Field(validation_alias="port")] = []
    """An HTTP port to give a URL that only you can open."""
    announce: Annotated[bool, Only(Door.CLI, Door.SDK)] = False
    """First print {"making": NAME}, once the name is yours."""


class Making(Reply):
    """Says that no other box can get the name any more, so that a client which gives up may remove the box."""

    making: str


class ListBoxes(Request):
    """List your boxes and what each is doing. ls does the same"""

    labels: Labels = []
    """List only those with this KEY=VALUE."""
    status: Names = []
    """List only those with this status, such as failed."""
    search: Annotated[str | None, Field(max_length=MAX_SEARCH)] = None
    """List only those whose name, task or result has all these words."""
    all: Annotated[bool, ShortFlag("-a"), Only(Door.CLI)] = False
    """List every archived box, as JSON always does."""


class Top(Request):
    """Watch the fleet live, under ssh -t, and act on it"""

    labels: Labels = []
    """Show only the boxes with this KEY=VALUE."""


class ShowBox(Request):
    """Show one box in full"""

    box: BoxName
    attempt: AttemptNumber = None


class WatchFleet(Request):
    """Follow what changes. A client that reconnects should read the state again after the first event"""


class FleetEvent(Reply):
    type: Literal["ready", "box", "removed", "ask"]
    """The first event is `ready`. No change after it is missed, though several may come as one."""
    id: str | None = None
    """The id of the box that has changed or gone, or of the new question."""
    box: BoxView | None = None
    ask: AskView | None = None


class BashCommand(Request):
    command: Text
    """The command, which starts in the home folder."""
    timeout: Annotated[float, Field(ge=0, lt=1e9)] = 1800
    """Seconds, after which the exit code is 124. 0 waits for ever."""


class Execute(BashCommand):
    """Run a bash command in a box, waking it if need be"""

    box: BoxName


class Executed(Reply):
    output: str
    """Stdout and stderr together."""
    exit_code: int
    truncated: bool


class Suspend(Request):
    """Put a box to sleep, with its memory on disk"""

    box: BoxName


class Resume(Request):
    """Wake a box, as a login would"""

    box: BoxName


class Restart(Request):
    """End a box's processes, and boot it from its disk"""

    box: BoxName


class Move(Request):
    """Take a box and its disk to another node"""

    box: BoxName
    node: Annotated[str, Argument()]
    """A node's name, as ps shows them."""


class Extend(Deadlines):
    """Set a box's deadlines anew, counting from now"""

    box: BoxName


class Remove(Selection):
    """Stop boxes, and move them to the trash"""

    purge: Annotated[bool, NOT_OVER_MCP] = False
    """Delete them for good, at once."""


class ListTrash(Request):
    """List the boxes that can be restored"""


class TrashedBox(Reply):
    id: str
    name: str
    workspace: str
    image: str
    labels: dict[str, str]
    has_disk: bool
    bytes: int
    removed_at: Moment
    purge_at: Moment
    """When the box is deleted for good."""


class RestoreBox(Request):
    """Bring a box back, with its disk and work"""

    box: Annotated[str, Argument()]
    """An id, or a name, which means the box that was removed last."""
    name: Annotated[str | None, Field(validation_alias="as")] = None
    """Give the box this name instead of its own."""


class EmptyTrash(Request):
    """Delete the boxes in the trash for good"""

    box: Annotated[Names, Argument()] = []
    """Delete only these, by name or id."""


class Purged(Reply):
    purged: list[str]

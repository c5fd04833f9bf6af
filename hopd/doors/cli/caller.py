"""What every command is given, and the tree that commands register in."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from cyclopts import Parameter, validators

from box_guest.protocol.text import line
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.usage import make_app
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.exact_text import exact_text
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.fleet import Fleet
from hopd.settings import Address
from hopd.store.records import Box

_FROM_A_BOX = Address("hopd", 22)
_MOST_INPUT = 5 * 1024 * 1024
PROGRAM = "ssh cli@HOST"
app = make_app(PROGRAM, "Manages your boxes.")


class Terminal(Protocol):
    @property
    def print(self) -> Callable[[str], Awaitable[None]]: ...

    @property
    def complain(self) -> Callable[[str], None]: ...

    @property
    def width(self) -> int | None:
        """None unless the client has asked for a pty."""

    async def read_input(self, what: str, limit: int) -> bytes:
        """All of stdin, or somewhat more than `limit` bytes of it."""

    async def read(self) -> bytes:
        """The next bytes of stdin, and none at its end."""

    async def write(self, data: bytes) -> None: ...

    async def interrupted(self) -> None:
        """Returns at Ctrl-C."""


@dataclass(frozen=True)
class Context:
    fleet: Fleet
    who: Principal
    terminal: Terminal
    subject: list[str] = field(default_factory=list)
    """What the audit is to say that the command was about, beyond its arguments."""

    @property
    def width(self) -> int:
        return self.terminal.width or rendering.USUAL_WIDTH

    @property
    def address(self) -> Address:
        """Where this caller reaches the daemon, for hints that can be pasted."""
        return _FROM_A_BOX if self.who.scope.parent_id else self.fleet.info.ssh

    async def show(self, json: bool, value: object, text: str) -> None:
        await self.terminal.print(rendering.as_json(value) if json else text)

    async def show_box(self, json: bool, box: Box, news: str) -> None:
        await self.show(json, await self.fleet.reports.view_one(self.who, box), f"{line(news)}\n")

    async def text(self, given: str, what: str) -> str:
        """As given, or from stdin for a dash."""
        if given != "-":
            return given
        data = await self.terminal.read_input(what, _MOST_INPUT)
        if len(data) > _MOST_INPUT:
            raise UsageError(f"{what} is too long", "keep it under 1 MiB")
        return exact_text(data, what)

    def tell(self, news: str) -> None:
        self.terminal.complain(rendering.news_text(news))

    async def select(self, command: str, references: Sequence[str], labels: list[str] | None) -> list[Box]:
        if not (references or labels):
            raise UsageError(f"{command} needs a box", "name one, or give --label KEY=VALUE; ps lists your boxes")
        return await self.fleet.boxes.select(self.who, references, parse_labels(labels or ()))

    async def find(self, reference: str) -> Box:
        return await self.fleet.boxes.find(self.who, reference)


COUNT = validators.Number(gte=0, lt=2**62)
Caller = Annotated[Context, Parameter(parse=False)]
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
Follow = Annotated[bool, Parameter(name=["--follow", "-f"], help="Keep printing as more comes.", show_default=False)]
BoxName = Annotated[str, Parameter(help="A box's name or id.")]
Labels = Annotated[list[str] | None, Parameter(help="The boxes with this KEY=VALUE. May repeat.")]
Ttl = Annotated[str | None, Parameter(help="Suspend it after this long, whatever it is doing.")]
DeleteAfter = Annotated[str | None, Parameter(help="Remove it after this long, whatever it is doing; or never.")]
AlwaysOn = Annotated[bool, Parameter(help="Never suspend it for being idle.", show_default=False)]
Model = Annotated[str | None, Parameter(help="A model's name or alias.")]
Effort = Annotated[str | None, Parameter(help="How hard the model thinks.")]
Tools = Annotated[str | None, Parameter(help="Only these tools, joined by commas.")]
TrustRepo = Annotated[bool, Parameter(help="Run the repository's hooks and MCP servers too.", show_default=False)]
Cwd = Annotated[str | None, Parameter(help="Where to work. By default, the box's one repository, or its home.")]
Spawn = Annotated[int, Parameter(help="How many boxes of its own it may have at once.")]
AttemptNumber = Annotated[
    int | None, Parameter(help="An earlier attempt's number, as show lists them.", validator=COUNT)
]
Start = Annotated[int, Parameter(name="--from", help="The first event's seq.", validator=COUNT)]
Workspace = Annotated[str | None, Parameter(name=["--workspace", "-w"], help="A workspace, instead of the account.")]

"""The terminal of one command, and the two ways in which a command's text can be made."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from box_guest.protocol.text import block
from hopd.api.fields import Removed, Request
from hopd.doors import rendering
from hopd.doors.cli.terminal import Terminal
from hopd.doors.operations.call import Call, Handler, request_type_of

Presenter = Callable[["Screen", Any, Any], str | bytes | Awaitable[str]]
Narrator = Callable[["Screen", Any], Awaitable[None]]
AnyPresenter = TypeVar("AnyPresenter", bound=Presenter)
AnyNarrator = TypeVar("AnyNarrator", bound=Narrator)
PRESENTERS: dict[type[Request], Presenter] = {}
NARRATORS: dict[type[Request], Narrator] = {}


def presenter(function: AnyPresenter) -> AnyPresenter:
    """Registers a function that returns the text of a reply, for the type of its `request`."""
    PRESENTERS[request_type_of(function)] = function
    return function


def narrator(function: AnyNarrator) -> AnyNarrator:
    """Registers a function that runs in place of a request's handler, since its text needs more than the reply has."""
    NARRATORS[request_type_of(function)] = function
    return function


@dataclass(frozen=True)
class Screen:
    call: Call
    terminal: Terminal

    @property
    def width(self) -> int:
        return self.terminal.width or rendering.USUAL_WIDTH

    def narrator_of(self, request: Request) -> Handler | None:
        narrate = NARRATORS.get(type(request))
        if narrate is None:
            return None
        return lambda _call, request: narrate(self, request)

    async def present(self, request: Request, reply: Any) -> None:
        output = PRESENTERS.get(type(request), _removed)(self, request, reply)
        if inspect.isawaitable(output):
            output = await output
        if isinstance(output, str):
            await self.terminal.print(output)
        elif self.terminal.width:
            # A box's bytes go unchanged into a pipe, but could move the cursor of a terminal.
            await self.terminal.print(block(output.decode(errors="replace")))
        else:
            await self.terminal.write(output)


def _removed(screen: Screen, request: Request, reply: Removed) -> str:
    """Presents the reply of each command that only removes something."""
    return "".join(f"removed {name}\n" for name in reply.removed)

"""Pages that follow the fleet. Each is also served, at its own URL, as a WebSocket of the parts that change."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from markupsafe import Markup
from starlette.requests import HTTPConnection
from starlette.websockets import WebSocket, WebSocketDisconnect

from hopd.core.concurrency import until
from hopd.core.errors import HopdError, UsageError
from hopd.doors.web import gate
from hopd.doors.web.replies import parts
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box

_PAUSE = 0.25
_PULSE = 5
"""The seconds between empty messages, by whose absence a page can tell that the daemon has hung."""
_GONE = 4000
"""The close code at which the browser reloads the page, to show why."""

Region = dict[str, Markup]
"""A stretch of a page, as items of HTML. An item keeps its key from one rendering to the next."""


@dataclass
class Visit:
    """One request by a logged-in user, or one open live page. `visit[name]` is a parameter of its path."""

    fleet: Fleet
    who: Principal
    request: HTTPConnection
    memo: dict[str, Any] = field(default_factory=dict)
    """What a page keeps from one rendering to the next. It lasts as long as the live page is open."""
    subject: list[str] = field(default_factory=list)
    """What an action was done to, for the audit log."""

    def __post_init__(self) -> None:
        self.parts = parts(self.fleet.info.public_url, self.fleet.info.ssh)

    def __getitem__(self, name: str) -> str:
        return str(self.request.path_params[name])

    async def box(self) -> Box:
        return await self.fleet.boxes.find(self.who, self["box"])

    def text(self, name: str) -> str:
        """Returns a parameter of the query, or "" if it is absent."""
        return self.request.query_params.get(name, "")

    def number(self, name: str) -> int | None:
        """Returns a parameter of the query as a whole number, or None if it is absent."""
        value = self.text(name)
        if not value:
            return None
        if not (value.isdecimal() and len(value) < 13):
            raise UsageError(f"{name} in this address is not a number", "correct it")
        return int(value)


@dataclass
class View:
    """What a page shows: a template, the values that are rendered once, and the regions that are kept current."""

    template: str
    values: dict[str, object]
    regions: dict[str, Region]

    def items(self) -> dict[str, list[tuple[str, str, Markup]]]:
        """Returns each region's items, as (key, version, html). An item's version changes when its HTML does."""
        return {
            name: [(key, _version(key, html), html) for key, html in region.items()]
            for name, region in self.regions.items()
        }


def _version(key: str, html: Markup) -> str:
    return hashlib.sha1(f"{key} {html}".encode()).hexdigest()[:12]


Page = Callable[[Visit], Awaitable[View]]


async def follow(fleet: Fleet, page: Page, socket: WebSocket) -> None:
    """Renders the page again whenever the fleet changes, and sends the browser the items that it lacks.

    The browser's first message lists the versions that it already has.
    """

    async def browser_left() -> None:
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass

    async def pulse_until_gone() -> None:
        async with until(browser_left):
            with suppress(HopdError, WebSocketDisconnect, RuntimeError):
                while True:
                    await anyio.sleep(_PULSE)
                    await gate.visitor(fleet, socket)  # This reads the database, which may be what has hung.
                    await socket.send_json({})
            await anyio.sleep_forever()

    try:
        gate.check_origin(socket, fleet.info.public_url)
    except HopdError:
        return await socket.close()
    await socket.accept()
    with suppress(WebSocketDisconnect, RuntimeError):  # Sending just after the browser has left raises RuntimeError.
        try:
            visit = Visit(fleet, await gate.visitor(fleet, socket), socket)
            first_message = await socket.receive()
            known = str(first_message.get("text")).split()
            async with until(pulse_until_gone):
                box = await visit.box() if "box" in socket.path_params else None
                async for _ in fleet.reports.changes(visit.who, box, _PAUSE):
                    visit.who = await gate.visitor(fleet, socket)
                    known = await _send_changes(socket, await page(visit), known)
        except HopdError:
            await socket.close(_GONE)
    return None


async def _send_changes(socket: WebSocket, view: View, known: list[str]) -> list[str]:
    """Sends all the items if any has changed, without the HTML of the `known` versions. Returns the new versions."""
    regions = view.items()
    already_sent = set(known)
    versions = [version for items in regions.values() for _, version, _ in items]
    if versions != known:
        await socket.send_json(
            {
                name: [(key, version, None if version in already_sent else html) for key, version, html in items]
                for name, items in regions.items()
            }
        )
    return versions

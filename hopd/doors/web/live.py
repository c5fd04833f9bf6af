"""Pages that follow the fleet. Each is also served, at its own URL, as a WebSocket of the parts that change."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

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
_GONE = 4000
"""The close code at which the browser reloads the page, to show why."""

Region = dict[str, Markup]
"""A stretch of a page, as items under keys that last."""


@dataclass
class Visit:
    fleet: Fleet
    who: Principal
    request: HTTPConnection
    memo: dict[str, Any] = field(default_factory=dict)
    """Lasts as long as a live page is open."""
    subject: list[str] = field(default_factory=list)
    """What an action was done to, for the audit log."""

    def __post_init__(self) -> None:
        self.parts = parts(self.fleet.info.public_url, self.fleet.info.ssh)

    def __getitem__(self, name: str) -> str:
        return str(self.request.path_params[name])

    async def box(self) -> Box:
        return await self.fleet.boxes.find(self.who, self["box"])

    def text(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def number(self, name: str) -> int | None:
        if (given := self.text(name)) and not (given.isdecimal() and len(given) < 13):
            raise UsageError(f"{name} in this address is not a number", "correct it")
        return int(given) if given else None


@dataclass
class View:
    template: str
    values: dict[str, object]
    regions: dict[str, Region]

    def items(self) -> dict[str, list[tuple[str, str, Markup]]]:
        """Each with its key, and a version that changes with it."""
        return {
            name: [(key, hashlib.sha1(f"{key} {html}".encode()).hexdigest()[:12], html) for key, html in region.items()]
            for name, region in self.regions.items()
        }


Page = Callable[[Visit], Awaitable[View]]


async def follow(fleet: Fleet, page: Page, socket: WebSocket) -> None:
    """The browser first says which versions it has. Only what it lacks is sent."""

    async def left() -> None:
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass

    try:
        gate.check_origin(socket, fleet.info.public_url)
    except HopdError:
        return await socket.close()
    await socket.accept()
    with suppress(WebSocketDisconnect, RuntimeError):  # The second is for sending just after the browser has left.
        try:
            visit = Visit(fleet, await gate.visitor(fleet, socket), socket)
            known = str((await socket.receive()).get("text")).split()
            async with until(left):
                box = await visit.box() if "box" in socket.path_params else None
                async for _ in fleet.reports.changes(visit.who, box, _PAUSE):
                    visit.who = await gate.visitor(fleet, socket)
                    known = await _send_changes(socket, await page(visit), known)
        except HopdError:
            await socket.close(_GONE)
    return None


async def _send_changes(socket: WebSocket, view: View, known: list[str]) -> list[str]:
    regions, has = view.items(), set(known)
    versions = [version for items in regions.values() for _, version, _ in items]
    if versions != known:
        await socket.send_json(
            {
                name: [(key, version, None if version in has else html) for key, version, html in items]
                for name, items in regions.items()
            }
        )
    return versions

"""Boxes' HTTP servers, each under a host name of its own."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import anyio

from box_guest import GATEWAY_PORT
from box_guest.streams import ProtocolError, Stream, StreamClosedError
from hopd.errors import NotFoundError, RefusedError, UnavailableError, UsageError
from hopd.fleet.boxes import Boxes, check_enterable
from hopd.store.records import Box, Port, User

MAX_PER_BOX = 16
MAX_CONNECTIONS = 128
_LABEL = re.compile(r"[a-z0-9-]+-\d+-[0-9a-f]{8}")
_CONNECT_PATIENCE = 60


class NotListeningError(UnavailableError):
    pass


def check_ports(ports: list[int]) -> None:
    for port in ports:
        if not 0 < port < 65536:
            raise UsageError(f"{port} is not a port", "give a number from 1 to 65535")
        if port == GATEWAY_PORT:
            raise RefusedError(f"port {port} is the box's way to the model", "serve on another port")
    if len(set(ports)) > MAX_PER_BOX:
        raise RefusedError(f"a box may expose {MAX_PER_BOX} ports", "close one with unexpose")


@dataclass
class Ports:
    boxes: Boxes
    public_url: str
    domain: str

    def __post_init__(self) -> None:
        self._database = self.boxes.database
        self._allowances: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()

    def url(self, label: str) -> str:
        door = urlsplit(self.public_url)
        return f"{door.scheme}://{label}.{self.domain}{f':{door.port}' if door.port else ''}"

    def label_in(self, host: str) -> str | None:
        """Given a Host header, whether or not there is such an app."""
        label, _, domain = host.lower().partition(":")[0].removesuffix(".").partition(".")
        return label if domain == self.domain and _LABEL.fullmatch(label) else None

    async def of(self, box: Box) -> dict[int, str]:
        return {it.port: self.url(it.label) for it in await self._database.select(Port, "box_id = ?", box.id)}

    async def expose(self, box: Box, port: int) -> str:
        """A host name is never used twice, so no app inherits what a browser has stored for another."""
        check_enterable(box)
        async with self._database.transaction():
            exposed = await self.of(box)
            check_ports([*exposed, port])
            if port in exposed:
                return exposed[port]
            label = f"{re.sub('[_-]+', '-', box.name).rstrip('-')}-{port}-{secrets.token_hex(4)}"
            await self._database.insert(Port(label=label, box_id=box.id, port=port))
        return self.url(label)

    async def unexpose(self, box: Box, port: int) -> None:
        check_ports([port])
        if not await self._database.delete(Port, "box_id = ? AND port = ?", box.id, port):
            raise NotFoundError(f"{box.name} does not expose port {port}", f"show {box.name} lists its ports")

    async def find(self, user: User, label: str, only_box: str | None = None) -> tuple[Box, int]:
        """`only_box` is the one that the caller's token opens."""
        port = await self._database.first(Port, "label = ? AND box_id = coalesce(?, box_id)", label, only_box)
        if port and (box := await self.boxes.look_up(user, port.box_id)):
            return box, port.port
        raise NotFoundError("you have no app at this address", "expose BOX PORT gives a box's server one")

    @asynccontextmanager
    async def connect(self, box: Box, port: int) -> AsyncIterator[Stream]:
        """Wakes the box, and holds it awake."""
        allowance = self._allowances.setdefault(box.id, anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True))
        if allowance.value == 0:
            raise UnavailableError(f"{box.name} is already serving {MAX_CONNECTIONS} requests", "try again")
        async with allowance:
            with self.boxes.activity[box.id].during("client"):
                link = await self.boxes.reach(box)
                with await link.open({"op": "connect", "host": "localhost", "port": port}) as stream:
                    try:
                        with anyio.fail_after(_CONNECT_PATIENCE):
                            connected = await stream.receive(1024) is not None
                    except (TimeoutError, StreamClosedError, ProtocolError):
                        connected = False
                    if not connected:
                        raise NotListeningError(f"nothing in {box.name} listens on port {port}", "start its server")
                    yield stream

"""Boxes' HTTP servers, each under a host name of its own. The first part of that name is called its label."""

import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import anyio

from box_guest.protocol import GATEWAY_PORT
from box_guest.protocol.requests import ConnectToPort, LinkToBox
from box_guest.protocol.streams import ProtocolError, Stream, StreamClosedError
from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError, RefusedError, UnavailableError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import SANDBOX_NAME
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.machines.exec import capture_on
from hopd.fleet.machines.manager import Machines
from hopd.store.queries import Store
from hopd.store.records import Box, Port

MAX_PER_BOX = 16
MAX_CONNECTIONS = 128
_LABEL = re.compile(r"[a-z0-9-]+-\d+-[0-9a-f]{8}")
_SANDBOX_LABEL = re.compile(rf"([1-9]\d{{0,4}})-({SANDBOX_NAME.pattern})")
_CONNECT_TIMEOUT = 60
_TIME_FOR_A_SERVICE = 60
"""How many seconds after a boot a box's services are given to begin listening."""
_PAUSE = 0.25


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


def sandbox_in(label: str) -> str | None:
    """Returns the sandbox's name in a label of the form PORT-ID, or None for any other label.

    Every port of a sandbox has such a host name, without being exposed.
    """
    match = _SANDBOX_LABEL.fullmatch(label)
    return match[2] if match else None


@dataclass(frozen=True)
class AppUrls:
    _public_url: str
    _domain: str

    def url(self, label: str) -> str:
        door = urlsplit(self._public_url)
        port = f":{door.port}" if door.port else ""
        return f"{door.scheme}://{label}.{self._domain}{port}"

    @property
    def sandbox_domain(self) -> str:
        """The domain, with any port, that E2B's SDKs put after PORT-ID."""
        return urlsplit(self.url("")).netloc.removeprefix(".")

    def by_port(self, ports: list[Port]) -> dict[int, str]:
        return {exposed.port: self.url(exposed.label) for exposed in ports}

    def label_in(self, host: str) -> str | None:
        """Returns the label in a Host header that has the form of an app's, whether or not there is such an app."""
        name = host.lower().partition(":")[0].removesuffix(".")
        label, _, domain = name.partition(".")
        if domain == self._domain and (_LABEL.fullmatch(label) or sandbox_in(label)):
            return label
        return None


@dataclass
class Ports(Operations):
    _store: Store
    _lifecycle: BoxLifecycle
    _urls: AppUrls
    _events: Events
    _machines: Machines

    def __post_init__(self) -> None:
        self._connections: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()

    @operation(Action.MANAGE)
    async def expose(self, who: Principal, box: Box, port: int) -> str:
        """Gives the port a host name unless it has one, and returns its URL.

        A host name is never used twice, so no app inherits what a browser has stored for another.
        """
        check_enterable(box)
        async with self._store.transaction():
            exposed = self._urls.by_port(await self._store.ports.of(box.id))
            check_ports([*exposed, port])
            if port in exposed:
                return exposed[port]
            stem = re.sub("[_-]+", "-", box.name).rstrip("-")
            label = f"{stem}-{port}-{secrets.token_hex(4)}"
            await self._store.ports.add(Port(label=label, box_id=box.id, port=port))
        return self._urls.url(label)

    @operation(Action.MANAGE)
    async def unexpose(self, who: Principal, box: Box, port: int) -> None:
        check_ports([port])
        if not await self._store.ports.delete(box.id, port):
            raise NotFoundError(f"{box.name} does not expose port {port}", f"show {box.name} lists its ports")

    @operation(Action.OPEN_APP)
    async def find(self, who: Principal, label: str) -> tuple[Box, int]:
        """Returns the box and the port that a label leads to."""
        if target := await self._with_label(label):
            box, port = target
            if who.reaches(box):
                check_ports([port])
                return box, port
        raise NotFoundError("you have no app at this address", "expose BOX PORT gives a box's server one")

    @operation(Action.OPEN_APP)
    async def urls(self, who: Principal, box: Box) -> dict[int, str]:
        return self._urls.by_port(await self._store.ports.of(box.id))

    @operation(Action.OPEN_APP)
    async def wait_until_unexposed(self, who: Principal, box: Box, label: str) -> None:
        async for _ in self._events.follow(Topic.rows("ports", box.id)):
            if await self._with_label(label) is None:
                return

    async def _with_label(self, label: str) -> tuple[Box, int] | None:
        if name := sandbox_in(label):
            box = await self._store.sandboxes.named(name)
            return (box, int(label.partition("-")[0])) if box else None
        port = await self._store.ports.with_label(label)
        box = await self._store.boxes.get(port.box_id) if port else None
        return (box, port.port) if box and port else None

    @operation(Action.OPEN_APP)
    @asynccontextmanager
    async def connect(self, who: Principal, box: Box, port: int) -> AsyncIterator[Stream]:
        """Yields a stream to a port in the box. The box is woken, and held awake meanwhile."""
        allowance = self._connections.setdefault(box.id, anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True))
        if allowance.value == 0:
            raise UnavailableError(f"{box.name} is already serving {MAX_CONNECTIONS} requests", "try again")
        has_booted = box.state is State.OFF or (box.state is State.SUSPENDED and not self._machines.keeps_memory)
        async with allowance, self._lifecycle.visit(box) as link:
            has_services = None
            while True:
                with await link.open(ConnectToPort(op="connect", host="localhost", port=port)) as stream:
                    if await _has_connected(stream):
                        yield stream
                        return
                if time.monotonic() - self._machines.of(box).created_at > _TIME_FOR_A_SERVICE:
                    break
                has_services = has_services or await _has_services(link)
                if not has_services:
                    break
                await anyio.sleep(_PAUSE)
        cause = f": its server ended when the box stopped ({box.off_reason})" if has_booted else ""
        raise NotListeningError(
            f"nothing in {box.name} listens on port {port}{cause}",
            "start its server; box-guest service add starts one again after each suspend or restart",
        )


async def _has_services(link: LinkToBox) -> bool:
    listed = await capture_on(link, ["box-guest", "service", "ls", "--json"], timeout=_CONNECT_TIMEOUT)
    return b"{" in listed.output


async def _has_connected(stream: Stream) -> bool:
    try:
        with anyio.fail_after(_CONNECT_TIMEOUT):
            return await stream.receive(1024) is not None
    except (TimeoutError, StreamClosedError, ProtocolError):
        return False

"""Looks after one running machine: keeps it linked, and readies its guest for a save."""

import asyncio
import secrets
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import anyio
from pydantic import BaseModel, ValidationError

from box_guest.protocol.streams import Link, LinkLostError, Message, Stream
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, UnavailableError
from hopd.drivers import Machine
from hopd.drivers.guest_package import guest_files, guest_release
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.link.connection import GuestTooOldError, open_link, paused_link
from hopd.link.drive import DriveUse
from hopd.store.records import Box

_GUEST_TIMEOUT = 45
_MEASURE_TIMEOUT = 5
_REASON_TIMEOUT = 3
# A box that breaks each link as it is made must not keep the daemon busy.
_RELINK_PAUSE = 0.25


class BoxDownError(UnavailableError):
    """The box's machine has ended. The message says why."""


class Ending(Enum):
    """What ends a machine."""

    SUSPENSION = auto()
    REMOVAL = auto()
    OTHER = auto()


class Load(BaseModel):
    cpu: float
    """Seconds in all, so far."""
    processes: int


@dataclass
class RunningMachine:
    box: Box
    _machine: Machine
    _events: Events
    _clock: Clock
    _on_stream: Callable[[Box, Stream], None]
    _on_link: Callable[[Box], Awaitable[None]]
    _identity: Callable[[Box], Awaitable[Message]]
    drive: DriveUse
    link: Link | None = None
    reason: str = ""
    """Why it ended, or is being ended."""
    ending: Ending = Ending.OTHER
    has_been_up: bool = False
    """Such a machine may hold work, so it is not killed for being silent: it may be busy, or paused on a full disk."""
    suspending: bool = False
    quiescing: bool = False
    """The guest has been told to end its processes."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self._linking = anyio.Lock()
        self._linked = anyio.CancelScope()

    async def supervise(self) -> None:
        """Returns when the machine has ended."""
        async with task_group() as group:
            group.start_soon(self._keep_linked)
            reason = await self._machine.wait()
            group.cancel_scope.cancel()
        self.reason = self.reason or reason

    async def wait_for_link(self) -> Link:
        while True:
            changed = self._events.watch(Topic.machine(self.box.id))
            if self.ended.is_set():
                raise BoxDownError(self.reason)
            if self.link and not self.link.lost.is_set() and not self.quiescing:
                return self.link
            await changed.wait()

    async def _keep_linked(self) -> None:
        while True:
            try:
                async with self._linking:
                    with anyio.CancelScope() as self._linked:
                        await self._hold_one_link()
            except GuestTooOldError:
                self.reason = "its box-guest was from a release too far from this one"
                await self._machine.kill()
            except (OSError, UnavailableError, sqlite3.Error):
                pass  # If the machine has ended, this task is about to be cancelled.
            await anyio.sleep(_RELINK_PAUSE)

    async def _hold_one_link(self) -> None:
        async with open_link(await self._machine.connect(), lambda stream: self._on_stream(self.box, stream)) as link:
            await self.introduce(link)
            await self._on_link(self.box)
            self.link, self.has_been_up = link, True
            self._events.publish(Topic.machine(self.box.id))
            await link.lost.wait()

    async def introduce(self, link: Link) -> None:
        request = await self._identity(self.box) | {"op": "introduce", "entropy": secrets.token_hex(64)}
        if (await link.call(request | {"time": self._clock()})).get("release") != guest_release():
            await link.call({"op": "refresh", "files": {name: data.decode() for name, data in guest_files().items()}})

    async def _request(self, request: Message, timeout: float = _GUEST_TIMEOUT) -> Message:
        """Returns {} if the guest does not answer. That harms only its own saved copy, so callers carry on."""
        with anyio.move_on_after(timeout), suppress(LinkLostError):
            if self.link:
                return await self.link.call(request)
        return {}

    async def explain_loss(self) -> HopdError:
        """For a client whose link has dropped. Usually the machine has ended, and the reason follows in a moment."""
        with anyio.move_on_after(0 if self.reason else _REASON_TIMEOUT):
            await self.ended.wait()
        reason = self.reason or "the link to the box was lost"
        if self.ending is Ending.SUSPENSION:
            return UnavailableError(f"{self.box.name} was {reason}", "logging in wakes it")
        return UnavailableError(reason, "" if self.ending is Ending.REMOVAL else "logging in starts it again")

    async def console(self) -> str:
        return await self._machine.console()

    async def release(self) -> None:
        await self._machine.release()

    async def measure(self) -> Load | None:
        try:
            return Load.model_validate(await self._request({"op": "measure"}, _MEASURE_TIMEOUT))
        except ValidationError:
            return None

    async def stop(self, reason: str, *, gently: bool, ending: Ending = Ending.OTHER) -> None:
        if not self.reason:
            self.reason, self.ending = reason, ending
        if gently:
            self.quiescing = True
            await self._request({"op": "quiesce"})
        await self._machine.kill()
        await self.ended.wait()

    async def suspend(self, reason: str, *, keeps_memory: bool) -> None:
        if not keeps_memory:
            self.reason, self.ending, self.quiescing = reason, Ending.SUSPENSION, True
        await self._request({"op": "hold", "freeze": False} if keeps_memory else {"op": "quiesce"})
        self.reason, self.ending, self.suspending = reason, Ending.SUSPENSION, True
        self._linked.cancel()
        async with self._linking:
            try:
                await self._machine.suspend()
            except BaseException:
                self.reason, self.ending = "", Ending.OTHER
                self.suspending = self.quiescing = False
                raise
        await self.ended.wait()

    async def save(self, target: Path, *, durable: bool) -> None:
        @asynccontextmanager
        async def still() -> AsyncIterator[None]:
            try:
                await self._request({"op": "hold", "freeze": True})
                with anyio.fail_after(_GUEST_TIMEOUT):
                    link = await self.wait_for_link()
                async with paused_link(link):
                    yield
            except (TimeoutError, LinkLostError):
                raise UnavailableError(f"{self.box.name} did not hold still", "try again") from None
            finally:
                with anyio.CancelScope(shield=True):  # A save that is given up must not leave the box's jobs frozen.
                    await self._request({"op": "release"})

        await self._machine.save(target, still, durable)

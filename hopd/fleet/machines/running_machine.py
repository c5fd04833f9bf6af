"""Looks after one running machine: keeps it linked, and readies its guest for a save."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import anyio
from pydantic import BaseModel, ValidationError

from box_guest.protocol.requests import (
    Hold,
    Identity,
    Introduce,
    LinkToBox,
    Measure,
    Quiesce,
    Refresh,
    Release,
    RequestToBox,
)
from box_guest.protocol.streams import LinkLostError, Message, Stream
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
    """What a guest reports of its own activity."""

    cpu: float
    """The seconds of CPU time that the box has used so far."""
    processes: int


@dataclass
class RunningMachine:
    box: Box
    _machine: Machine
    _events: Events
    _clock: Clock
    _on_stream: Callable[[Box, Stream], None]
    _on_link: Callable[[Box], Awaitable[None]]
    _identity: Callable[[Box], Awaitable[Identity]]
    drive: DriveUse
    link: LinkToBox | None = None
    reason: str = ""
    """Why the machine ended, or is being ended."""
    ending: Ending = Ending.OTHER
    has_been_up: bool = False
    """Whether the machine has answered before, and so may hold work.

    Such a machine is not killed for being silent: it may be busy, or paused on a full disk.
    """
    suspending: bool = False
    quiescing: bool = False
    """Whether the guest has been told to end its processes."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.created_at = time.monotonic()
        self._linking = anyio.Lock()
        self._linked = anyio.CancelScope()

    async def supervise(self) -> None:
        """Keeps the machine linked, and returns when it has ended."""
        async with task_group() as group:
            group.start_soon(self._keep_linked)
            reason = await self._machine.wait()
            group.cancel_scope.cancel()
        self.reason = self.reason or reason

    async def wait_for_link(self) -> LinkToBox:
        """Waits until the machine has a usable link. Raises BoxDownError if it ends first."""
        while True:
            changed = self._events.watch(Topic.machine(self.box.id))
            if self.ended.is_set():
                raise BoxDownError(self.reason, "ps lists your boxes" if self.ending is Ending.REMOVAL else "try again")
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
                pass  # If the machine has ended, this asyncio task is about to be cancelled.
            await anyio.sleep(_RELINK_PAUSE)

    async def _hold_one_link(self) -> None:
        """Makes a link to the machine, and returns when that link is lost."""
        connection = await self._machine.connect()
        async with open_link(connection, lambda stream: self._on_stream(self.box, stream)) as link:
            await self.introduce(link)
            await self._on_link(self.box)
            self.link = link
            self.has_been_up = True
            self._events.publish(Topic.machine(self.box.id))
            await link.lost.wait()

    async def introduce(self, link: LinkToBox) -> None:
        """Gives the guest its identity, fresh entropy and the time, and this release's box-guest if it has another."""
        identity = await self._identity(self.box)
        request: Introduce = {**identity, "op": "introduce", "entropy": secrets.token_hex(64), "time": self._clock()}
        reply = await link.call(request)
        if reply.get("release") != guest_release():
            files = {name: data.decode() for name, data in guest_files().items()}
            await link.call(Refresh(op="refresh", files=files))

    async def _request(self, request: RequestToBox, timeout: float = _GUEST_TIMEOUT) -> Message:
        """Calls the guest, and returns its reply, or {} if it does not answer.

        A guest that does not answer harms only its own saved copy, so callers carry on.
        """
        with anyio.move_on_after(timeout), suppress(LinkLostError):
            if self.link:
                return await self.link.call(request)
        return {}

    async def explain_loss(self) -> HopdError:
        """Returns the error to show a client whose link has dropped.

        Usually the machine has ended and the reason follows in a moment, so this waits briefly for it.
        """
        with anyio.move_on_after(0 if self.reason else _REASON_TIMEOUT):
            await self.ended.wait()
        reason = self.reason or "the link to the box was lost"
        if self.ending is Ending.SUSPENSION:
            return UnavailableError(f"{self.box.name} was {reason}", "logging in wakes it")
        hint = "" if self.ending is Ending.REMOVAL else "logging in starts it again"
        return UnavailableError(reason, hint)

    async def console(self) -> str:
        return await self._machine.console()

    async def release(self) -> None:
        await self._machine.release()

    async def measure(self) -> Load | None:
        """Returns the guest's load, or None if it gives no valid answer in time."""
        try:
            return Load.model_validate(await self._request(Measure(op="measure"), _MEASURE_TIMEOUT))
        except ValidationError:
            return None

    async def stop(self, reason: str, *, gently: bool, ending: Ending = Ending.OTHER) -> None:
        """Kills the machine, and waits for its end. With `gently`, the guest is first told to end its processes."""
        if not self.reason:
            self.reason = reason
            self.ending = ending
        if gently:
            self.quiescing = True
            await self._request(Quiesce(op="quiesce"))
        await self._machine.kill()
        await self.ended.wait()

    async def suspend(self, reason: str, *, keeps_memory: bool) -> None:
        """Suspends the machine, and waits for its end. If the driver fails, the machine runs on."""
        if keeps_memory:
            await self._request(Hold(op="hold", freeze=False))
        else:
            self.reason = reason
            self.ending = Ending.SUSPENSION
            self.quiescing = True
            await self._request(Quiesce(op="quiesce"))
        self.reason = reason
        self.ending = Ending.SUSPENSION
        self.suspending = True
        self._linked.cancel()
        async with self._linking:
            try:
                await self._machine.suspend()
            except BaseException:
                self.reason = ""
                self.ending = Ending.OTHER
                self.suspending = False
                self.quiescing = False
                raise
        await self.ended.wait()

    async def save(self, target: Path, *, durable: bool) -> None:
        """Copies the machine into `target`. The guest's jobs and its link are held still when the driver asks."""

        @asynccontextmanager
        async def still() -> AsyncIterator[None]:
            try:
                await self._request(Hold(op="hold", freeze=True))
                with anyio.fail_after(_GUEST_TIMEOUT):
                    link = await self.wait_for_link()
                async with paused_link(link):
                    yield
            except (TimeoutError, LinkLostError):
                raise UnavailableError(f"{self.box.name} did not hold still", "try again") from None
            finally:
                with anyio.CancelScope(shield=True):  # A save that is given up must not leave the box's jobs frozen.
                    await self._request(Release(op="release"))

        await self._machine.save(target, still, durable)

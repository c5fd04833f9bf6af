"""Attends the running boxes: starts them, keeps each one linked, and records how each one ends."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import structlog

from box_guest.streams import Link, LinkLostError, Message, Stream
from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec, Driver, Machine
from hopd.errors import HopdError, UnavailableError
from hopd.fleet.changes import Changes
from hopd.fleet.lifecycle import states_before
from hopd.fleet.names import SIZES
from hopd.link.connection import GuestTooOldError, open_link
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box, State, User
from hopd.tasks import Background, task_group

log = structlog.get_logger()

_CONSOLE_LINES = 15
_QUIESCE_PATIENCE = 30
# A box that breaks each link as it is made must not keep the daemon busy.
_RELINK_PAUSE = 0.25


class BoxDownError(UnavailableError):
    """The box's machine has ended. The message says why."""


@dataclass
class Attended:
    box: Box
    machine: Machine
    link: Link | None = None
    reason: str = ""
    """Why it ended, or is being ended."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Machines:
    """The caller holds the box's lock while it starts or stops one."""

    serve_stream: Callable[[Box, Stream], Awaitable[None]]
    """Handles a stream that a box opens. The host sets it."""
    authorities: str
    """The certificates that boxes are to trust. The host sets it."""

    def __init__(
        self,
        database: Database,
        layout: Layout,
        catalog: Catalog,
        driver: Driver,
        changes: Changes,
        background: Background,
        boot_timeout: float,
    ) -> None:
        self._db = database
        self._layout = layout
        self._catalog = catalog
        self._driver = driver
        self._changes = changes
        self._background = background
        self._boot_timeout = boot_timeout
        self._attended: dict[str, Attended] = {}

    def running(self) -> list[Box]:
        return [attended.box for attended in self._attended.values()]

    def spec(self, box: Box) -> BoxSpec:
        size, image = SIZES[box.size], self._catalog.image(box.image, box.build)
        return BoxSpec(folder=self._layout.box(box.id), image=image, cpus=size.cpus, memory_mb=size.memory_mb)

    async def start(self, box: Box) -> Link:
        """Boots the box unless it is running, and waits until it answers."""
        attended = self._attended.get(box.id) or await self._boot(box)
        try:
            with anyio.fail_after(self._boot_timeout):
                return await self._link_of(attended)
        except TimeoutError:
            cause = f"it did not answer within {self._boot_timeout:g}s"
            hint = "try again; on a slow or busy host, raise the daemon's --boot-timeout"
        except BoxDownError as error:
            cause, hint = error.message, "the end of its console follows"
        console = "\n".join((await attended.machine.console()).strip().splitlines()[-_CONSOLE_LINES:])
        await self.stop(box, f"it would not start: {cause}")
        raise UnavailableError(f"{box.name} would not start: {cause}", hint, detail=console[-4000:])

    async def _boot(self, box: Box) -> Attended:
        spec = self.spec(box)
        if not spec.image.disk.exists():
            raise UnavailableError(
                f"the build of {box.image} that {box.name} stands on is gone", f"put back {spec.image.folder}"
            )
        await self._move(box, State.STARTING, off_reason="")
        try:
            spec.folder.mkdir(exist_ok=True)
            return self._attend(box, await self._driver.start(spec))
        except (HopdError, OSError) as error:
            failure = error if isinstance(error, HopdError) else _host_fault(box, error)
            await self._move(box, State.OFF, off_reason=failure.message)
            raise failure from failure.__cause__

    async def adopt(self, box: Box) -> None:
        """Brings the record of a box that was up under an earlier daemon in line with what is there now."""
        if machine := await self._driver.adopt(self.spec(box)):
            self._attend(box, machine)
        else:
            await self._move(box, State.OFF, off_reason="the box ended while the daemon was down")

    async def stop(self, box: Box, reason: str, *, gently: bool = False) -> None:
        attended = self._attended.get(box.id)
        if attended is None:
            return
        attended.reason = attended.reason or reason
        link, attended.link = attended.link, None
        if gently and link:
            with anyio.move_on_after(_QUIESCE_PATIENCE), suppress(LinkLostError):
                await link.call({"op": "quiesce"})
        await attended.machine.kill()
        await attended.ended.wait()

    async def destroy(self, box: Box) -> None:
        await self.stop(box, f"{box.name} was removed")
        await self._driver.destroy(self.spec(box))

    async def link(self, box: Box) -> Link:
        """The box's link, once it has one. It starts nothing, and raises BoxDownError if the box is not running."""
        if attended := self._attended.get(box.id):
            return await self._link_of(attended)
        current = await self._db.first(Box, "id = ? AND NOT removing", box.id)
        raise BoxDownError(current.off_reason if current else f"{box.name} was removed")

    def ending(self, box: Box) -> str:
        """Why the daemon is stopping this box, if it is."""
        attended = self._attended.get(box.id)
        return attended.reason if attended else ""

    async def _link_of(self, attended: Attended) -> Link:
        while True:
            changed = self._changes.watch(attended.box.id)
            if attended.ended.is_set():
                raise BoxDownError(attended.reason)
            if attended.link and not attended.link.lost.is_set():
                return attended.link
            await changed.wait()

    def _attend(self, box: Box, machine: Machine) -> Attended:
        attended = self._attended[box.id] = Attended(box, machine)
        self._background.start(partial(self._watch, attended))
        return attended

    async def _watch(self, attended: Attended) -> None:
        box = attended.box
        try:
            async with task_group() as group:
                group.start_soon(self._keep_linked, attended)
                reason = await attended.machine.wait()
                group.cancel_scope.cancel()
            attended.reason = attended.reason or reason
            log.info("box ended", box=box.id, name=box.name, reason=attended.reason)
            await self._move(box, State.OFF, off_reason=attended.reason)
        finally:
            with anyio.CancelScope(shield=True):
                await attended.machine.release()
            del self._attended[box.id]
            attended.ended.set()
            self._changes.announce(box.id)

    async def _keep_linked(self, attended: Attended) -> None:
        box = attended.box

        def on_stream(stream: Stream) -> None:
            self._background.start(partial(self.serve_stream, box, stream))

        while True:
            try:
                async with open_link(await attended.machine.connect(), on_stream) as link:
                    await link.call(await self._introduction(box))
                    await self._move(box, State.RUNNING, booted=True)
                    attended.link = link
                    self._changes.announce(box.id)
                    await link.lost.wait()
            except GuestTooOldError:
                attended.reason = "its box-guest was from another release; it will boot from its disk"
                await attended.machine.kill()
            except (OSError, UnavailableError):
                pass  # If the machine has ended, this task is about to be cancelled.
            await anyio.sleep(_RELINK_PAUSE)

    async def _introduction(self, box: Box) -> Message:
        return {
            "op": "introduce",
            "hostname": box.name,
            "machine_id": hashlib.sha256(box.id.encode()).hexdigest()[:32],
            "owner": (await self._db.select(User, "id = ?", box.user_id))[0].name,
            "authorities": self.authorities,
            "time": time.time(),
        }

    async def _move(self, box: Box, state: State, **changes: object) -> None:
        where = "id = ? AND state IN (SELECT value FROM json_each(?))"
        await self._db.update(Box, where, box.id, states_before(state), state=state, **changes)


def _host_fault(box: Box, error: OSError) -> HopdError:
    return UnavailableError(
        f"{box.name} could not be started: {error.strerror}", "check the daemon's host and its disk"
    )

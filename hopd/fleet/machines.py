"""The running machines: starting, suspending and stopping them, and keeping each box's state true."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import structlog

from box_guest.durations import parse_duration
from box_guest.streams import Link, Message, Stream
from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec, Cluster, Driver, Machine, OutOfReachError
from hopd.errors import DiskFullError, HopdError, UnavailableError, host_faults
from hopd.files import remove_tree
from hopd.fleet.attendant import Attendant, BoxDownError
from hopd.fleet.capacity import Capacity
from hopd.fleet.changes import SCHEDULE, Changes
from hopd.fleet.lifecycle import states_before
from hopd.fleet.names import SIZES
from hopd.fleet.quotas import Quotas
from hopd.settings import Settings
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import NOBODY, Box, State, User
from hopd.tasks import Background, until

log = structlog.get_logger()

Say = Callable[[str], None]
"""Tells whoever is waiting."""
NODES = "nodes"
"""The topic for a node being lost, or coming back."""
_CONSOLE_LINES = 15


def unheard(_: str) -> None:
    pass


def _lost(box: Box) -> OutOfReachError:
    return OutOfReachError(f"{box.name} is on the node {box.node}, which is lost", "it is kept for when that is back")


@dataclass
class Machines:
    """The caller holds the box's lock while it starts, suspends or stops one."""

    settings: Settings
    database: Database
    catalog: Catalog
    driver: Driver
    capacity: Capacity
    changes: Changes
    background: Background
    authorities: str
    """The certificates that boxes are to trust."""
    serve_stream: Callable[[Box, Stream], Awaitable[None]]
    """Handles a stream that a box opens."""

    def __post_init__(self) -> None:
        self.attendants: dict[str, Attendant] = {}
        self.quotas = Quotas(self.database, Layout(self.settings.state_dir))
        self.keeps_memory = self.driver.capabilities.keeps_memory
        self.cluster = self.driver if isinstance(self.driver, Cluster) else None
        self.capacity.nodes = {} if self.cluster else None
        self._unrecorded: dict[str, tuple[State, str]] = {}
        self._boot_timeout = parse_duration(self.settings.boot_timeout)

    def spec(self, box: Box) -> BoxSpec:
        size, image = SIZES[box.size], self.catalog.image(box.image, box.build)
        folder = Layout(self.settings.state_dir).box(box.id)
        return BoxSpec(folder=folder, image=image, cpus=size.cpus, memory_mb=size.memory_mb)

    def attendant(self, box: Box) -> Attendant:
        if box.id not in self.attendants:
            raise BoxDownError(f"{box.name} has ended", "try again")
        return self.attendants[box.id]

    async def reserve(self, box: Box, saved: Path | None = None) -> None:
        """Holds room for the box, beside what it is to be a copy of. Raises NoRoomError."""
        if not self.cluster:
            return await self.capacity.reserve(box)
        spec = self.spec(box)
        with host_faults(f"{box.name} could not be placed"):
            spec.folder.mkdir(exist_ok=True)
            node = self.cluster.node_of(saved or spec.folder)
            return await self.capacity.place(box, node, partial(self.cluster.place, spec, saved))

    async def furnish(self, box: Box, saved: Path | None) -> None:
        """Gives a box that has never run its folder, and in it a copy of what was saved."""
        spec = self.spec(box)
        with host_faults(f"{box.name} could not be made"):
            if self.cluster:  # Its folder may already speak of the room that is held for it.
                await self.reserve(box, saved)
            else:
                await remove_tree(spec.folder)
                spec.folder.mkdir()
            if saved:
                await self.driver.clone(saved, spec)

    async def note_node(self, box: Box) -> Box:
        """Returns its record, with the node that has its files by now."""
        node = self.cluster.node_of(self.spec(box).folder) if self.cluster else ""
        if node and node != box.node:
            changed = await self.database.update(
                Box, "id = ?", box.id, node=node, node_lost=self.capacity.is_lost(node)
            )
            return changed[0] if changed else box
        return box

    def check_node(self, box: Box) -> None:
        if self.capacity.is_lost(box.node):
            raise _lost(box)

    async def start(self, box: Box, say: Say = unheard, *, from_disk: bool = False) -> Link:
        """Wakes or boots the box unless it is running, and waits until it answers."""
        if attendant := self.attendants.get(box.id):
            try:
                return await self._answered(attendant)
            except UnavailableError:
                if not (attendant.has_been_up and attendant.ended.is_set()) or await self._is_condemned(box):
                    raise
            say(f"starting {box.name} again ({attendant.reason})")  # It was on its way down.
        spec = self.spec(box)
        if box.driver != self.settings.driver:
            raise UnavailableError(
                f"{box.name} was made by the {box.driver} driver", f"serve with --driver {box.driver}"
            )
        if not spec.image.disk.exists():
            raise UnavailableError(
                f"the build of {box.image} that {box.name} stands on is gone", f"put back {spec.image.folder}"
            )
        if self.cluster and box.node and not self.cluster.node_of(spec.folder):
            raise UnavailableError(f"the record of {box.name}'s files on {box.node} is gone", f"put back {spec.folder}")
        if box.ready and (stray := await self.driver.adopt(spec)):  # It did not answer when the daemon started.
            self.capacity.count(box)
            await self.move(box, State.STARTING, off_reason="")
            return await self._answered(self._attend(box, stray))
        if self.driver.has_memory(spec) and not from_disk:
            if attendant := await self._launch(box, partial(self.driver.restore, spec)):
                # With the host's disk full, QEMU pauses a guest that is perfectly good.
                attendant.has_been_up = self.capacity.disk_is_full()
                try:
                    return await self._answered(attendant)
                except UnavailableError as error:
                    if not attendant.ended.is_set() or await self._is_condemned(box):
                        raise
                    log.warning("a restored box did not answer", box=box.id, cause=error.message)
            news = "its saved memory could not be loaded, so it boots from its disk and its processes are lost"
            await self.database.update(Box, "id = ?", box.id, message=news)
            say(f"{box.name}: {news}")
        attendant = await self._launch(box, partial(self.driver.start, spec))
        assert attendant
        return await self._answered(attendant)

    async def _is_condemned(self, box: Box) -> bool:
        return bool(await self.database.first(Box, "id = ? AND removing", box.id))

    async def _check_quota(self, box: Box) -> None:
        if box.state is not State.QUEUED:  # The queue has counted that one.
            await self.quotas.check_memory(box)

    async def _launch(self, box: Box, launch: Callable[[], Awaitable[Machine | None]]) -> Attendant | None:
        await self._check_quota(box)  # Before anyone's idle box is suspended for it.
        await self.reserve(box)
        reason = "its saved memory could not be loaded"
        try:
            with host_faults(f"{box.name} could not be started"):
                async with self.database.transaction():
                    await self._check_quota(box)
                    await self.move(box, State.STARTING, off_reason="")
                self.spec(box).folder.mkdir(exist_ok=True)
                if machine := await launch():
                    attendant = self._attend(box, machine)
                    attendant.box = await self.note_node(box)
                    if await self._is_condemned(box):  # rm came while there was no machine for it to stop.
                        await attendant.stop(f"{box.name} was removed", gently=False)
                    return attendant
        except HopdError as error:
            reason = error.message
            if self.cluster:
                self.cluster.unplace(self.spec(box))
            raise
        finally:
            if box.id not in self.attendants:
                self.capacity.release(box)
                await self._come_to_rest(box, reason)
        return None

    async def _answered(self, attendant: Attendant) -> Link:
        try:
            with anyio.fail_after(self._boot_timeout):
                return await self._link_unless_lost(attendant)
        except TimeoutError:
            cause = f"it did not answer within {self._boot_timeout:g}s"
            if attendant.has_been_up:
                raise UnavailableError(cause, f"try again, or use restart {attendant.box.name}") from None
            hint = "try again; on a slow or busy host, raise the daemon's --boot-timeout"
        except BoxDownError as error:
            cause, hint = error.message, "the end of its console follows"
        console = "\n".join((await attendant.machine.console()).strip().splitlines()[-_CONSOLE_LINES:])
        await attendant.stop(f"it would not start: {cause}", gently=False)
        raise UnavailableError(f"the box would not start: {cause}", hint, detail=console[-4000:])

    async def _link_unless_lost(self, attendant: Attendant) -> Link:
        async def lost() -> None:
            while not self.capacity.is_lost(attendant.box.node):
                await self.changes.watch(NODES).wait()

        if not self.cluster:
            return await attendant.wait_for_link()
        async with until(lost):
            return await attendant.wait_for_link()
        raise _lost(attendant.box)

    async def adopt(self, box: Box) -> None:
        """Brings the record of a box that was up under an earlier daemon in line with what is there now."""
        if machine := await self.driver.adopt(self.spec(box)):
            self.capacity.count(box)
            self._attend(box, machine).has_been_up = box.state is State.RUNNING
        else:
            await self._come_to_rest(box, "the box ended while the daemon was down")

    async def stop(self, box: Box, reason: str, *, gently: bool = False) -> None:
        if attendant := self.attendants.get(box.id):
            await attendant.stop(reason, gently=gently)

    async def suspend(self, box: Box, why: str) -> None:
        if attendant := self.attendants.get(box.id):
            loss = "" if self.keeps_memory else ", which ends its processes"
            with host_faults(f"{box.name} could not be suspended"):
                await attendant.suspend(f"suspended {why}{loss}", keeps_memory=self.keeps_memory)

    async def link(self, box: Box) -> Link:
        """Waits, through any sleep, until the box has a link. Raises BoxDownError once its processes are gone."""
        while True:
            changed = self.changes.watch(box.id)
            if attendant := self.attendants.get(box.id):
                try:
                    return await attendant.wait_for_link()
                except BoxDownError:
                    # A node may suspend a box unasked.
                    if not (self.keeps_memory and (attendant.suspending or self.driver.has_memory(self.spec(box)))):
                        raise
                    continue
            current = await self.database.first(Box, "id = ? AND NOT removing", box.id)
            if current is None or current.state in (State.OFF, State.ARCHIVED) or not self.keeps_memory:
                raise BoxDownError(current.off_reason if current else f"{box.name} was removed")
            await changed.wait()

    def _attend(self, box: Box, machine: Machine) -> Attendant:
        on_link = partial(self.move, state=State.RUNNING, wake=False)
        attendant = Attendant(box, machine, self.changes, self._on_stream, on_link, self._identity)
        self.attendants[box.id] = attendant
        self.background.start(partial(self._watch, attendant))
        self.changes.announce(box.id, SCHEDULE)
        return attendant

    def _on_stream(self, box: Box, stream: Stream) -> None:
        if box.user_id == NOBODY:
            stream.close()
        else:
            self.background.start(partial(self.serve_stream, box, stream))

    async def _identity(self, box: Box) -> Message:
        return {
            "hostname": "box" if box.user_id == NOBODY else box.name,
            "machine_id": hashlib.sha256(box.id.encode()).hexdigest()[:32],
            "owner": (await self.database.select(User, "id = ?", box.user_id))[0].name,
            "authorities": self.authorities,
        }

    async def _watch(self, attendant: Attendant) -> None:
        try:
            await attendant.attend()
            log.info("box ended", box=attendant.box.id, name=attendant.box.name, reason=attendant.reason)
            await self._come_to_rest(attendant.box, attendant.reason, suspended=attendant.suspending)
        finally:
            with anyio.CancelScope(shield=True):
                await attendant.machine.release()
            del self.attendants[attendant.box.id]
            self.capacity.release(attendant.box)
            attendant.ended.set()
            self.changes.announce(attendant.box.id, SCHEDULE)

    async def _come_to_rest(self, box: Box, reason: str, *, suspended: bool = False) -> None:
        asleep = suspended or self.driver.has_memory(self.spec(box))
        self._unrecorded[box.id] = State.SUSPENDED if asleep else State.OFF, reason
        try:
            await self._record_rest(box)
        except DiskFullError:
            self.background.keep_going(partial(self._record_rest, box))

    async def _record_rest(self, box: Box) -> None:
        """A machine ends whether or not there is room to write that down."""
        async with self.database.transaction():
            if rest := self._unrecorded.get(box.id):
                await self._write(box, rest[0], off_reason=rest[1])
        self._unrecorded.pop(box.id, None)
        self.changes.announce(box.id, SCHEDULE)

    async def move(self, box: Box, state: State, **changes: object) -> None:
        if box.id in self._unrecorded:
            await self._record_rest(box)
        await self._write(box, state, **changes)

    async def _write(self, box: Box, state: State, **changes: object) -> None:
        where = "id = ? AND state IN (SELECT value FROM json_each(?))"
        await self.database.update(Box, where, box.id, states_before(state), state=state, **changes)

"""The running machines: starting, suspending and stopping them, and keeping each box's state true."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import structlog

from box_guest.protocol.requests import Identity, LinkToBox
from box_guest.protocol.streams import Stream
from hopd.api.vocabulary import State
from hopd.catalog.builds import Catalog
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, UnavailableError, host_faults
from hopd.drivers import BoxSpec, Driver, Machine
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.deadlines import Deadlines, Step, StepTimedOutError
from hopd.fleet.machines.placement import Placement
from hopd.fleet.machines.running_machine import BoxDownError, Ending, RunningMachine
from hopd.fleet.machines.specs import box_spec
from hopd.fleet.machines.states import BoxStates
from hopd.link.drive import DriveUse
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box
from hopd.system.files import remove_tree

log = structlog.get_logger()

StreamHandler = Callable[[Box, Stream], Awaitable[None]]
_CONSOLE_LINES = 15
_RELINK_TIMEOUT = 10
_MEMORY_LOST = "its saved memory could not be loaded"


@dataclass
class Machines:
    """Starts, suspends and stops boxes' machines. The caller holds the box's lock during each of these."""

    _settings: Settings
    _store: Store
    _catalog: Catalog
    _driver: Driver
    _capacity: Capacity
    _placement: Placement
    _quotas: Quotas
    _events: Events
    _background: Background
    _clock: Clock
    _authorities: str
    """The certificates that boxes are to trust."""

    def __post_init__(self) -> None:
        self.running: dict[str, RunningMachine] = {}
        """The running machines by box id, in the order in which they started."""
        self.driver_name = self._settings.driver
        self.keeps_memory = self._driver.capabilities.keeps_memory
        self._states = BoxStates(self._store, self._background)
        self.deadlines = Deadlines(self._settings)
        self._accepting = anyio.Event()

    def accept_streams(self, handler: StreamHandler) -> None:
        """Starts serving the streams that boxes open.

        They wait until this is called, since a box's call may be about a run that has not been rejoined yet.
        """
        self._handle_stream = handler
        self._accepting.set()

    def spec(self, box: Box) -> BoxSpec:
        return box_spec(self._catalog, Layout(self._settings.state_dir), box)

    def of(self, box: Box) -> RunningMachine:
        """Returns the box's running machine. Raises BoxDownError if it has none."""
        if box.id not in self.running:
            raise BoxDownError(f"{box.name} has ended", "try again")
        return self.running[box.id]

    def users_boxes(self) -> list[Box]:
        """Returns the running boxes, without the pool's spares."""
        return [running.box for running in self.running.values() if running.box.user_id != NOBODY]

    async def create_folder(self, box: Box, saved: Path | None) -> None:
        """Gives a box that has never run its folder, and in it a copy of what was saved."""
        spec = self.spec(box)
        with host_faults(f"{box.name} could not be made"):
            await self._placement.prepare_folder(box, saved)
            if saved:
                with self.deadlines.limit(Step.COPY):
                    await self._driver.clone(saved, spec)

    async def start(self, box: Box, progress: Progress = ignore_progress, *, from_disk: bool = False) -> LinkToBox:
        """Wakes or boots the box unless it is running, and waits until it answers."""
        if running := self.running.get(box.id):
            try:
                return await self._wait_until_up(running)
            except UnavailableError:
                was_just_ending = running.has_been_up and running.ended.is_set()
                if not was_just_ending or await self._is_being_removed(box):
                    raise
            progress(f"starting {box.name} again ({running.reason})")
        spec = self.spec(box)
        self._check_can_start(box, spec)
        # The box may have a machine that was not found when the daemon started.
        stray = await self._find(box) if box.ready else None
        if stray:
            self._capacity.reserve_unchecked(box)
            await self._states.move(box, State.STARTING)
            return await self._wait_until_up(self._supervise(box, stray))
        if self._driver.has_memory(spec) and not (from_disk or box.boots_from_disk):
            link = await self._restore(box, spec, progress)
            if link is not None:
                return link
        running = await self._launch(box, partial(self._driver.start, spec))
        assert running
        if box.boots_from_disk:
            await self._store.boxes.mark_booted(box.id)
        return await self._wait_until_up(running)

    def _check_can_start(self, box: Box, spec: BoxSpec) -> None:
        if box.driver != self._settings.driver:
            raise UnavailableError(
                f"{box.name} was made by the {box.driver} driver", f"serve with --driver {box.driver}"
            )
        if not (spec.image.disk.exists() or spec.image.tar.exists()):
            raise UnavailableError(
                f"the build of {box.image} that {box.name} stands on is gone", f"put back {spec.image.folder}"
            )
        self._placement.check_files_are_known(box)

    async def _restore(self, box: Box, spec: BoxSpec, progress: Progress) -> LinkToBox | None:
        """Wakes the box from its saved memory. If it must boot from its disk instead, says why and returns None."""
        cause = _MEMORY_LOST
        if running := await self._launch(box, partial(self._driver.restore, spec)):
            # On a full disk QEMU pauses a healthy guest, so its silence must not cost it its memory.
            running.has_been_up = self._capacity.disk_is_full()
            try:
                return await self._wait_until_up(running)
            except UnavailableError as error:
                if not running.ended.is_set() or await self._is_being_removed(box):
                    raise
                log.warning("a restored box did not answer", box=box.id, cause=error.message)
                cause = f"it did not wake from its saved memory ({error.message})"
        note = f"{cause}, so it boots from its disk and its processes are lost"
        await self._store.boxes.set_note(box.id, note, self._clock())
        progress(f"{box.name}: {note}")
        return None

    async def _is_being_removed(self, box: Box) -> bool:
        return await self._store.boxes.get(box.id) is None

    async def _check_quota(self, box: Box) -> None:
        if box.state is not State.QUEUED:  # The queue has already checked a queued box's quota.
            await self._quotas.check_memory(box)

    async def _launch(self, box: Box, launch: Callable[[], Awaitable[Machine | None]]) -> RunningMachine | None:
        """Reserves room, calls `launch`, and supervises its machine. Returns None if saved memory would not load."""
        await self._check_quota(box)  # Checked first too, so that no idle box is evicted for one that will be refused.
        await self._placement.reserve(box)
        reason = _MEMORY_LOST
        try:
            with host_faults(f"{box.name} could not be started"):
                async with self._store.transaction():
                    await self._check_quota(box)
                    await self._states.move(box, State.STARTING)
                self.spec(box).folder.mkdir(exist_ok=True)
                if machine := await self._launch_in_time(box, launch):
                    running = self._supervise(box, machine)
                    running.box = await self._placement.record_node(box)
                    if await self._is_being_removed(box):  # rm came while there was no machine for it to stop.
                        await self.stop_for_removal(box)
                    return running
        except HopdError as error:
            reason = error.message
            self._placement.cancel_start(box)
            raise
        finally:
            if box.id not in self.running:
                self._capacity.release(box)
                await self._record_end(box, reason)
        return None

    async def _launch_in_time(self, box: Box, launch: Callable[[], Awaitable[Machine | None]]) -> Machine | None:
        try:
            with self.deadlines.limit(Step.LAUNCH):
                return await launch()
        except StepTimedOutError:
            # The machine may have started all the same, and must not be left running with nobody to look after it.
            if machine := await self._find(box):
                return machine
            raise

    async def _find(self, box: Box) -> Machine | None:
        """Asks the driver for a machine of this box that is already running."""
        with self.deadlines.limit(Step.FIND):
            return await self._driver.adopt(self.spec(box))

    async def _wait_until_up(self, running: RunningMachine) -> LinkToBox:
        """Waits for the machine's link. A machine that has never answered is killed if it misses --boot-timeout."""
        try:
            with anyio.fail_after(self.deadlines.boot_timeout):
                return await self._placement.wait_for_link(running)
        except TimeoutError:
            silence = f"did not answer within {self.deadlines.boot_timeout:g}s"
            if running.has_been_up:
                name = running.box.name
                raise UnavailableError(f"{name} {silence}", f"try again, or use restart {name}") from None
            cause = f"it {silence}"
            hint = "try again; on a slow or busy host, raise the daemon's --boot-timeout"
        except BoxDownError as error:
            cause = error.message
            hint = "the end of its console follows"
        console = await running.console()
        last_lines = "\n".join(console.strip().splitlines()[-_CONSOLE_LINES:])
        await running.stop(f"it would not start: {cause}", gently=False)
        raise UnavailableError(f"the box would not start: {cause}", hint, detail=last_lines[-4000:])

    async def adopt(self, box: Box) -> None:
        """Brings the record of a box that was up under an earlier daemon in line with what is there now."""
        if machine := await self._driver.adopt(self.spec(box)):
            self._capacity.reserve_unchecked(box)
            running = self._supervise(box, machine)
            running.has_been_up = box.state is State.RUNNING
        else:
            await self._record_end(box, "the box ended while the daemon was down")

    async def stop(self, box: Box, reason: str, *, gently: bool = False) -> None:
        if running := self.running.get(box.id):
            await running.stop(reason, gently=gently)

    async def stop_for_removal(self, box: Box, *, keeps_disk: bool = False) -> None:
        """Stops the machine of a box that is being removed, if it has one.

        With `keeps_disk`, the guest first writes out what its processes have written.
        """
        running = self.running.get(box.id)
        if running is None:
            return
        if keeps_disk:
            await self._give_it_time_to_relink(running)
        await running.stop(f"{box.name} was removed", gently=keeps_disk, ending=Ending.REMOVAL)

    async def _give_it_time_to_relink(self, running: RunningMachine) -> None:
        """A daemon that has just started has no link to the box yet, over which to have its work written out."""
        if running.has_been_up and not running.quiescing:
            with anyio.move_on_after(_RELINK_TIMEOUT), suppress(BoxDownError):
                await running.wait_for_link()

    async def suspend(self, box: Box, why: str) -> None:
        if running := self.running.get(box.id):
            await self._give_it_time_to_relink(running)
        if running := self.running.get(box.id):
            loss = "" if self.keeps_memory else ", which ends its processes"
            with host_faults(f"{box.name} could not be suspended"):
                await running.suspend(f"suspended {why}{loss}", keeps_memory=self.keeps_memory)

    async def save(self, box: Box, target: Path, *, durable: bool) -> None:
        """Copies the running machine into an empty folder."""
        with self.deadlines.limit(Step.SAVE):
            await self.of(box).save(target, durable=durable)

    async def archive(self, box: Box) -> None:
        """Frees the machine and its disk, and keeps the box's records. Safe to repeat."""
        await self.stop(box, f"{box.name} was archived")
        await self._states.move(box, State.ARCHIVED)
        await self.delete_folder(box)

    async def requeue(self, box: Box, **made_of: object) -> None:
        """Queues an archived box again, and records what it is to be made of.

        Call this in the transaction that queues the box's rebuild.
        """
        await self._store.boxes.set_made_of(box.id, **made_of)
        await self._states.move(box, State.QUEUED)

    async def delete_folder(self, box: Box) -> None:
        spec = self.spec(box)
        await self._driver.destroy(spec)
        await remove_tree(spec.folder)

    async def link(self, box: Box) -> LinkToBox:
        """Waits, through any sleep, until the box has a link. Raises BoxDownError once its processes are gone."""
        while True:
            changed = self._events.watch(Topic.machine(box.id), Topic.schedule(box.id))
            if running := self.running.get(box.id):
                try:
                    return await running.wait_for_link()
                except BoxDownError:
                    if not self._is_only_asleep(box, running):
                        raise
                    continue
            current = await self._store.boxes.get(box.id)
            if current is None or current.state in (State.OFF, State.ARCHIVED) or not self.keeps_memory:
                if current is None:
                    raise BoxDownError(f"{box.name} was removed", "ps lists your boxes")
                raise BoxDownError(current.off_reason, "try again")
            await changed.wait()

    def _is_only_asleep(self, box: Box, ended: RunningMachine) -> bool:
        """Returns whether the box's processes have outlived its machine, in saved memory."""
        # The driver is asked too, since a node may suspend a box unasked.
        return self.keeps_memory and (ended.suspending or self._driver.has_memory(self.spec(box)))

    def _supervise(self, box: Box, machine: Machine) -> RunningMachine:
        """Adds the machine to the running ones, and watches it in the background until it ends."""
        on_link = partial(self._states.move, state=State.RUNNING)
        drive = DriveUse(Layout(self._settings.state_dir).all_drives)
        running = RunningMachine(
            box, machine, self._events, self._clock, self._on_stream, on_link, self._identity, drive
        )
        self.running[box.id] = running
        self._background.start(partial(self._watch, running))
        self._events.publish(Topic.machine(box.id))
        return running

    def _on_stream(self, box: Box, stream: Stream) -> None:
        async def handle() -> None:
            await self._accepting.wait()
            await self._handle_stream(box, stream)

        if box.user_id == NOBODY:
            stream.close()
        else:
            self._background.start(handle)

    async def _identity(self, box: Box) -> Identity:
        """Returns what the guest is told about itself on each new link."""
        owner = await self._store.users.get(box.user_id)
        return {
            "hostname": "box" if box.user_id == NOBODY else box.name,
            "machine_id": hashlib.sha256(box.id.encode()).hexdigest()[:32],
            "owner": owner.name if owner else None,
            "authorities": self._authorities,
        }

    async def _watch(self, running: RunningMachine) -> None:
        """Waits for the machine's end, records it, and frees the machine's room."""
        try:
            await running.supervise()
            log.info("box ended", box=running.box.id, name=running.box.name, reason=running.reason)
            await self._record_end(running.box, running.reason, suspended=running.suspending)
        finally:
            with anyio.CancelScope(shield=True):
                await running.release()
            del self.running[running.box.id]
            self._capacity.release(running.box)
            running.ended.set()
            self._events.publish(Topic.machine(running.box.id), Topic.schedule())

    async def _record_end(self, box: Box, reason: str, *, suspended: bool = False) -> None:
        has_memory = suspended or self._driver.has_memory(self.spec(box))
        await self._states.machine_ended(box, State.SUSPENDED if has_memory else State.OFF, reason)

"""When boxes sleep, wake and expire. Sleep follows the work, not the clock alone."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from box_guest.durations import parse_duration
from hopd.drivers import OutOfReachError
from hopd.errors import HopdError, NotFoundError
from hopd.fleet.boxes import Boxes
from hopd.fleet.changes import SCHEDULE
from hopd.fleet.locks import key_of
from hopd.store.records import NOBODY, Box, State
from hopd.tasks import task_group

log = structlog.get_logger()

BUSY_CPU = 0.05
"""The share of one core above which a box is working."""
_LONGEST_LOOK = 30
_QUICK_LOOK = 0.5
_RETRY = 5
_NO_CHORE = "id NOT IN (SELECT box_id FROM delegations WHERE phase != 'finished' AND phase != 'running')"


@dataclass
class Sleep:
    boxes: Boxes

    def __post_init__(self) -> None:
        self._machines = self.boxes.machines
        self._database = self.boxes.database
        self._idle_after = parse_duration(self._machines.settings.idle_suspend)
        self._in_hand: set[tuple[str, str]] = set()

    async def keep_schedule(self) -> None:
        """The deadlines are in the records, so they hold whatever becomes of a client or a daemon."""
        while True:
            changed, now = self.boxes.changes.watch(SCHEDULE), time.time()
            for box in await self._database.select(Box, "delete_at <= ?", now):
                self._see_to(box, "delete", self.boxes.remove)
            for box in await self._database.select(Box, "suspend_at <= ? AND NOT removing", now):
                self._see_to(box, "suspend", partial(self.boxes.with_lock, work=self._meet_deadline))
            for box in await self._database.select(Box, "wake AND state = ? AND NOT removing", State.SUSPENDED):
                self._see_to(box, "wake", partial(self.boxes.with_lock, work=self._wake))
            sql = " UNION ".join(
                f"SELECT min({due}) FROM boxes WHERE {due} > ?1" for due in ("suspend_at", "delete_at")
            )
            soonest = min((moment for (moment,) in await self._database.rows(sql, now) if moment), default=None)
            # The host may itself sleep, and this timer with it.
            with anyio.move_on_after(soonest and min(soonest - time.time(), _LONGEST_LOOK)):
                await changed.wait()

    def _see_to(self, box: Box, what: str, work: Callable[[Box], Awaitable[None]]) -> None:
        async def attempt() -> None:
            try:
                with suppress(NotFoundError):
                    await work(box)
            except OutOfReachError:  # That is in the log once, and may last for days.
                await anyio.sleep(_RETRY)
            except HopdError as error:
                log.warning(f"could not {what} a box; trying again", box=box.id, cause=str(error))
                await anyio.sleep(_RETRY)
            finally:
                self._in_hand.remove((box.id, what))
            if work != self._look_at:
                self.boxes.changes.announce(SCHEDULE)

        if (box.id, what) not in self._in_hand and not self._machines.capacity.closed:
            self._in_hand.add((box.id, what))
            self._machines.background.start(attempt)

    async def _wake(self, box: Box) -> None:
        if box.wake:  # A deadline may have come first.
            await self.boxes.run_held(box)

    async def _meet_deadline(self, box: Box) -> None:
        if box.suspend_at is not None and box.suspend_at <= time.time():
            await self.boxes.suspend_held(box, "at the end of its --ttl")
            await self._database.update(Box, "id = ? AND suspend_at = ?", box.id, box.suspend_at, suspend_at=None)

    async def suspend_idle_boxes(self) -> None:
        """CPU load can only be sampled, so this alone looks on a timer."""
        while self._idle_after:
            await anyio.sleep(min(self._idle_after / 4, _LONGEST_LOOK))
            for box in self._running():
                self._see_to(box, "look at", self._look_at)

    async def _look_at(self, box: Box) -> None:
        activity = self.boxes.activity[box.id]
        if await self._is_idle(box) and time.monotonic() - activity.last_active >= self._idle_after:
            await self._suspend_if_still_idle(box, "while idle")

    def _running(self) -> list[Box]:
        return [it.box for it in self._machines.attendants.values() if it.box.user_id != NOBODY]

    async def _is_engaged(self, box: Box) -> bool:
        """By all but its CPU."""
        activity = self.boxes.activity[box.id]
        if activity.engaged or not await self._database.first(
            Box, f"id = ? AND ready AND NOT always_on AND {_NO_CHORE}", box.id
        ):
            return True
        asking = "SELECT 1 FROM asks WHERE asks.box_id = runs.box_id AND run_id = runs.id AND state = 'open'"
        runs = await self._database.rows(
            f"SELECT EXISTS ({asking}) FROM runs WHERE box_id = ? AND outcome IS NULL", box.id
        )
        return bool(runs) and not (activity.only_waiting and all(waits for (waits,) in runs))

    async def _is_idle(self, box: Box) -> bool:
        """Judges the CPU by the time since the last call, so the first of a quiet spell says no."""
        activity, attendant = self.boxes.activity[box.id], self._machines.attendants.get(box.id)
        load = None if await self._is_engaged(box) or attendant is None else await attendant.measure()
        # Where a suspend ends processes, any process is work that would be lost.
        if load is None or (load.processes and not self._machines.keeps_memory):
            activity.touch()
            return False
        before, now = activity.cpu_sample, time.monotonic()
        busy = before is not None and abs(load.cpu - before[1]) > BUSY_CPU * (now - before[0])
        if busy:
            activity.touch()
        activity.cpu_sample = (now, load.cpu)
        return before is not None and not busy

    async def _suspend_if_still_idle(self, box: Box, why: str) -> bool:
        lock, activity = self.boxes.locks.lock(key_of(box)), self.boxes.activity[box.id]
        if lock.locked():
            return False
        async with lock:
            # An answer from here on sets it again, and so cannot be slept through.
            await self._database.update(Box, "id = ?", box.id, wake=False)
            if await self._is_engaged(box) or activity.cpu_sample is None:
                return False
            await self._machines.suspend(box, why)
            return True

    async def make_room(self, node: str) -> bool:
        """Suspends the box that has been idle for longest, if any is idle at all."""
        idle = [box for box in await self._idle_now() if node in ("", box.node)]
        for box in sorted(idle, key=lambda box: self.boxes.activity[box.id].last_active):
            with suppress(OutOfReachError):
                if await self._suspend_if_still_idle(box, "while idle, to make room"):
                    return True
        return False

    async def _idle_now(self) -> list[Box]:
        idle = []

        async def look(box: Box) -> None:
            await self._is_idle(box)
            if self.boxes.activity[box.id].cpu_sample:
                await anyio.sleep(_QUICK_LOOK)
                if await self._is_idle(box):
                    idle.append(box)

        async with task_group() as group:
            for box in self._running():
                group.start_soon(look, box)
        return idle

    async def suspend_all(self) -> None:
        """For a daemon that is stopping. The next one wakes those that were working."""
        self._machines.capacity.closed = True
        resting = {box.id for box in await self._idle_now()}

        async def suspend(box: Box) -> None:
            # A box that was idle a moment ago may since have had its answer.
            working = self._machines.keeps_memory and (
                box.id not in resting or await self._is_engaged(box) or not self.boxes.activity[box.id].cpu_sample
            )
            await self._database.update(Box, "id = ?", box.id, wake=box.always_on or working)
            try:
                await self._machines.suspend(box, "when the daemon stopped")
            except HopdError as error:
                log.error("could not suspend a box, so it is left running", box=box.id, cause=str(error))

        async def put_away(box: Box) -> None:
            if box.user_id == NOBODY or not await self._database.first(Box, "id = ? AND ready", box.id):
                await self.boxes.remove(box)
                return
            with suppress(NotFoundError):
                await self.boxes.with_lock(box, suspend)

        async with task_group() as group:
            for box in await self._database.select(Box, "state IN (?, ?)", State.STARTING, State.RUNNING):
                group.start_soon(put_away, box)

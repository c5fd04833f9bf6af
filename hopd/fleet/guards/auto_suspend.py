"""Suspends the boxes that are idle: after --idle-suspend, or sooner to make room. At shutdown it suspends them all."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from hopd.core.concurrency import Background, task_group
from hopd.core.errors import HopdError, NotFoundError
from hopd.drivers import OutOfReachError
from hopd.fleet.base.locks import Locks, box_key
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box

log = structlog.get_logger()

BUSY_CPU = 0.05
"""The share of one core above which a box is working."""
_LONGEST_SAMPLE_INTERVAL = 30
_QUICK_SAMPLE_INTERVAL = 0.5


@dataclass
class AutoSuspend:
    _store: Store
    _machines: Machines
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _activity: Activities
    _locks: Locks
    _background: Background
    _idle_after: float
    """Seconds. With 0, a box is suspended for being idle only to make room."""

    def __post_init__(self) -> None:
        self._sampling: set[str] = set()

    async def run_forever(self) -> None:
        """This polls, because CPU load can only be sampled."""
        while self._idle_after:
            await anyio.sleep(min(self._idle_after / 4, _LONGEST_SAMPLE_INTERVAL))
            for box in self._machines.users_boxes():
                if box.id not in self._sampling and not self._capacity.closed:
                    self._sampling.add(box.id)
                    self._background.start(partial(self._suspend_if_long_idle, box))

    async def _suspend_if_long_idle(self, box: Box) -> None:
        activity = self._activity[box.id]
        try:
            if await self._is_idle(box) and anyio.current_time() - activity.last_active >= self._idle_after:
                await self._suspend_if_still_idle(box, "while idle")
        except OutOfReachError:  # A lost node is logged once, elsewhere.
            pass
        except HopdError as error:
            log.warning("could not suspend an idle box; trying again", box=box.id, cause=str(error))
        finally:
            self._sampling.remove(box.id)

    async def _must_stay_awake(self, box: Box) -> bool:
        """For any reason but its CPU load."""
        activity, current = self._activity[box.id], await self._store.boxes.get(box.id)
        if activity.in_use or current is None or not current.ready or current.always_on:
            return True
        if not await self._store.work.is_busy(box.id) or await self._store.work.is_parked(box.id):
            return False
        return not (activity.under_way["asker"] and await self._store.work.only_awaits_answers(box.id))

    async def _is_idle(self, box: Box) -> bool:
        """CPU load is measured from the previous call to this one, so the first call of a quiet spell says no."""
        activity, running = self._activity[box.id], self._machines.running.get(box.id)
        load = None if await self._must_stay_awake(box) or running is None else await running.measure()
        # On a driver whose suspend ends processes, any process is work that would be lost.
        if load is None or (load.processes and not self._machines.keeps_memory):
            activity.touch()
            return False
        before, now = activity.cpu_sample, anyio.current_time()
        loaded = before is not None and abs(load.cpu - before[1]) > BUSY_CPU * (now - before[0])
        if loaded:
            activity.touch()
        activity.cpu_sample = (now, load.cpu)
        return before is not None and not loaded

    async def _is_still_idle(self, box: Box) -> bool:
        """Any activity since `_is_idle` has cleared the CPU sample."""
        activity = self._activity[box.id]
        return not await self._must_stay_awake(box) and not activity.in_use and activity.cpu_sample is not None

    async def _suspend_if_still_idle(self, box: Box, why: str) -> bool:
        lock = self._locks.lock(box_key(box))
        if lock.locked():
            return False
        async with lock:
            # `wake` is cleared before the last check, so an answer that comes after it still wakes the box.
            await self._store.boxes.set_wake(box.id, False)
            if not await self._is_still_idle(box):
                return False
            await self._machines.suspend(box, why)
            return True

    async def evict_idle_box(self, node: str) -> bool:
        """Suspends the box that has been idle for longest, and returns whether there was one."""
        idle = [box for box in await self._idle_now() if node in ("", box.node)]
        for box in sorted(idle, key=lambda box: self._activity[box.id].last_active):
            with suppress(OutOfReachError):
                if await self._suspend_if_still_idle(box, "while idle, to make room"):
                    return True
        return False

    async def _idle_now(self) -> list[Box]:
        idle = []

        async def sample_twice(box: Box) -> None:
            await self._is_idle(box)
            if self._activity[box.id].cpu_sample:
                await anyio.sleep(_QUICK_SAMPLE_INTERVAL)
                if await self._is_idle(box):
                    idle.append(box)

        async with task_group() as group:
            for box in self._machines.users_boxes():
                group.start_soon(sample_twice, box)
        return idle

    async def suspend_all(self) -> None:
        """For a daemon that is stopping. The next one wakes the boxes that were working."""
        self._capacity.closed = True
        idle = {box.id for box in await self._idle_now()}

        async def suspend(box: Box) -> None:
            # A box that was idle a moment ago may since have had its answer.
            working = self._machines.keeps_memory and not (box.id in idle and await self._is_still_idle(box))
            try:
                await self._lifecycle.suspend_locked(box, "when the daemon stopped", wake=box.always_on or working)
            except HopdError as error:
                log.error("could not suspend a box, so it is left running", box=box.id, cause=str(error))

        async def suspend_or_remove(box: Box) -> None:
            if await self._store.trash.get(box.id):
                await self._machines.stop_for_removal(box, keeps_disk=True)
                return
            current = await self._store.boxes.get_even_if_removed(box.id)
            if current is None or current.removing or current.user_id == NOBODY or not current.ready:
                await self._lifecycle.remove(box)
                return
            with suppress(NotFoundError):
                await self._lifecycle.with_lock(box, suspend)

        async with task_group() as group:
            for box in await self._store.boxes.up():
                group.start_soon(suspend_or_remove, box)

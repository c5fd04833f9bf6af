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
    """The seconds after which an idle box is suspended. With 0, it is suspended only to make room."""

    def __post_init__(self) -> None:
        self._sampling: set[str] = set()
        """The ids of the boxes that are being checked for idleness."""

    async def run_forever(self) -> None:
        """Suspends each box that has been idle for long enough. This polls, because CPU load can only be sampled."""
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
        """Returns whether anything other than its CPU load keeps the box from being suspended."""
        activity = self._activity[box.id]
        current = await self._store.boxes.get(box.id)
        if activity.in_use or current is None or not current.ready or current.always_on:
            return True
        if not await self._store.work.is_busy(box.id) or await self._store.work.is_parked(box.id):
            return False
        # A busy box may still sleep if all that it does is wait for answers.
        if not activity.under_way["asker"]:
            return True
        return not await self._store.work.only_awaits_answers(box.id)

    async def _is_idle(self, box: Box) -> bool:
        """Samples the box's CPU, and returns whether the box has been idle since the previous sample.

        The first call of a quiet spell has no sample to compare with, and so returns False.
        """
        activity = self._activity[box.id]
        running = self._machines.running.get(box.id)
        must_stay_awake = await self._must_stay_awake(box)
        load = None if must_stay_awake or running is None else await running.measure()
        # On a driver whose suspend ends processes, any process is work that would be lost.
        if load is None or (load.processes and not self._machines.keeps_memory):
            activity.touch()
            return False
        now = anyio.current_time()
        if activity.cpu_sample is None:
            activity.cpu_sample = (now, load.cpu)
            return False
        sampled_at, cpu_before = activity.cpu_sample
        is_working = abs(load.cpu - cpu_before) > BUSY_CPU * (now - sampled_at)
        if is_working:
            activity.touch()
        activity.cpu_sample = (now, load.cpu)
        return not is_working

    async def _is_still_idle(self, box: Box) -> bool:
        """Returns whether a box that `_is_idle` found idle has stayed so. Any activity clears the CPU sample."""
        activity = self._activity[box.id]
        if await self._must_stay_awake(box):
            return False
        return not activity.in_use and activity.cpu_sample is not None

    async def _suspend_if_still_idle(self, box: Box, why: str) -> bool:
        """Suspends the box unless it is locked or has become active, and returns whether it did."""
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
        """Returns the boxes that are idle, judged by two CPU samples taken a moment apart."""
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
        """Suspends every box, because the daemon is stopping. The next daemon wakes the boxes that were working."""
        self._capacity.closed = True
        idle_ids = {box.id for box in await self._idle_now()}

        async def is_idle(box: Box) -> bool:
            # A box that was idle a moment ago may since have had its answer.
            return box.id in idle_ids and await self._is_still_idle(box)

        async def suspend(box: Box) -> None:
            working = self._machines.keeps_memory and not await is_idle(box)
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

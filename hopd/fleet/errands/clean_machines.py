"""The machines in which a task's work is checked and pushed. Each is new, and no run of the task has touched it.

Such a machine is a box that no user sees. It acts for the task's box, and lasts no longer than its errand.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import anyio

from hopd.core.errors import HopdError
from hopd.drivers import NoRoomError
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import new_box_id
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.pool import Kind, Pool
from hopd.fleet.errands.errand import ROOM_RETRY, ErrandUnderWay, is_in_use
from hopd.fleet.errands.preparation import Preparation
from hopd.fleet.errands.starts import Starts
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Purpose, Snapshot, State

T = TypeVar("T")
_LONGEST_STEM = 24


@dataclass
class CleanMachines:
    _store: Store
    _layout: Layout
    _machines: Machines
    _capacity: Capacity
    _placement: Placement
    _lifecycle: BoxLifecycle
    _pool: Pool
    _activity: Activities
    _starts: Starts
    _preparation: Preparation
    _boot_slots: anyio.Semaphore
    _clock: Clock

    async def get(self, errand: ErrandUnderWay, purpose: Purpose) -> Box:
        """The errand's machine for that, running. A new one is as the task's own was just before the work began."""
        for machine in await self._store.boxes.serving(errand.box.id, purpose):
            is_whole = machine.ready and machine.state not in (State.OFF, State.ARCHIVED)
            if is_whole and machine.errand == errand.record.number:
                await self.wake(errand, machine)
                return machine
            await self._remove(machine)
        return await self._make(errand, purpose, self._with_room)

    async def make_ahead(self, errand: ErrandUnderWay) -> None:
        """Makes the check's machine if that takes nothing from anyone. Otherwise `get` makes it, or says why not."""

        async def if_there_is_room(_: ErrandUnderWay, machine: Box, start: Callable[[Box], Awaitable[object]]) -> None:
            await self._lifecycle.with_lock(machine, start)

        _, is_prepared = await self._starts.for_a_clean_machine(errand.record, errand.task.plan)
        has_room = self._placement.has_spare_room(errand.box.size)
        if is_prepared and has_room and not await self._store.boxes.serving(errand.box.id):
            with suppress(HopdError):
                await self._make(errand, "check", if_there_is_room)

    async def _make(
        self,
        errand: ErrandUnderWay,
        purpose: Purpose,
        with_room: Callable[[ErrandUnderWay, Box, Callable[[Box], Awaitable[object]]], Awaitable[None]],
    ) -> Box:
        start, is_prepared = await self._starts.for_a_clean_machine(errand.record, errand.task.plan)
        await self._store.boxes.add(machine := self._draft(errand, purpose, start))

        async def create(machine: Box) -> None:
            async with self._boot_slots:
                saved = self._layout.snapshot(start.id) if start else await self._pool.template(Kind.of(machine))
                await self._machines.create_folder(machine, saved)
                await self._machines.start(machine)

        await with_room(errand, machine, create)
        if not (start and is_prepared):
            await self._preparation.prepare_clean_machine(errand, machine, is_a_copy=start is not None)
        if (ready := await self._store.boxes.mark_ready(machine.id)) is None:
            raise BoxDownError(f"{errand.box.name} was removed")
        return ready

    def _draft(self, errand: ErrandUnderWay, purpose: Purpose, start: Snapshot | None) -> Box:
        box = errand.box
        return Box(
            **box.model_dump(include={"user_id", "workspace", "env"}),
            **(start or box).model_dump(include={"image", "build", "size", "driver"}),
            id=new_box_id(),
            name=f"{box.name[:_LONGEST_STEM]}-{purpose}-{secrets.token_hex(4)}",
            egress="none",  # Its connections are the task's box's, under that one's policy.
            always_on=True,
            created_at=self._clock(),
            serves=box.id,
            purpose=purpose,
            errand=errand.record.number,
        )

    async def wake(self, errand: ErrandUnderWay, machine: Box) -> None:
        await self._with_room(errand, machine, self._lifecycle.start_locked)

    async def _with_room(self, errand: ErrandUnderWay, machine: Box, start: Callable[[Box], Awaitable[object]]) -> None:
        while True:
            try:
                await self._lifecycle.with_lock(machine, start)
                return
            except NoRoomError:
                await errand.refresh()
                if errand.record.cancelled:
                    raise
            if not await self._take_room_from_the_task(errand.box, machine):
                await anyio.sleep(ROOM_RETRY)

    async def _take_room_from_the_task(self, box: Box, machine: Box) -> bool:
        """Suspends another of the task's machines. Its room is held meanwhile, so that no queued task gets it."""

        async def suspend(other: Box) -> bool:
            if other.id not in self._machines.running or await is_in_use(self._store, self._activity, other):
                return False
            self._capacity.count(machine)
            await self._lifecycle.suspend_locked(other, "to make room for a clean machine")
            return True

        for other in [box, *await self._store.boxes.serving(box.id)]:
            if other.id != machine.id and await self._lifecycle.with_lock(other, suspend):
                return True
        return False

    async def again_if_one_fails(self, errand: ErrandUnderWay, work: Callable[[], Awaitable[T]]) -> T:
        """For work that can be repeated. If a machine ends under it, that says nothing of the task."""
        try:
            return await work()
        except BoxDownError:
            await self.discard(errand.box)
            await errand.refresh()
            return await work()

    async def discard(self, box: Box, purpose: Purpose | None = None) -> None:
        """All of the box's clean machines, or that one."""
        for machine in await self._store.boxes.serving(box.id, purpose):
            await self._remove(machine)

    async def discard_for(self, box: Box, errand_number: int) -> None:
        """Those of an errand that is over. The next may have begun already."""
        for machine in await self._store.boxes.serving(box.id):
            if machine.errand == errand_number:
                await self._remove(machine)

    async def discard_and_return_the_room(self, box: Box) -> None:
        """For an errand that may go on in the task's own machine. The queue frees that room when the errand ends."""
        if any(machine.id in self._machines.running for machine in await self._store.boxes.serving(box.id)):
            self._capacity.count(box)
        await self.discard(box)

    async def _remove(self, machine: Box) -> None:
        await self._lifecycle.remove(machine)
        self._capacity.release(machine)

    async def recover(self) -> None:
        """Those that an errand may still be using are left to it."""
        for machine in await self._store.boxes.clean_machines_left_over():
            with suppress(HopdError):
                await self._remove(machine)

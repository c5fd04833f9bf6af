"""The machines in which a task's work is checked and pushed. Each is new, and no run of the task has touched it.

Such a machine is a box that no user sees. It acts for the task's box, and lasts no longer than its errand.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import anyio

from hopd.api.vocabulary import State
from hopd.core.errors import HopdError
from hopd.drivers import NoRoomError
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import new_box_id
from hopd.fleet.base.turns import Slots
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
from hopd.store.records import Box, Purpose, Snapshot

T = TypeVar("T")
_Start = Callable[[Box], Awaitable[object]]
"""Starts a machine, under its lock. Raises NoRoomError."""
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
    _boot_slots: Slots
    _clock: Clock

    async def get(self, errand: ErrandUnderWay, purpose: Purpose) -> Box:
        """Returns the errand's running machine for that purpose, and makes one if there is none.

        A new machine is in the state that the task's own machine was in just before the work began.
        """
        for machine in await self._store.boxes.serving(errand.box.id, purpose):
            is_whole = machine.ready and machine.state not in (State.OFF, State.ARCHIVED)
            if is_whole and machine.errand == errand.record.number:
                await self.wake(errand, machine)
                return machine
            await self._remove(machine)
        return await self._make(errand, purpose, self._with_room)

    async def make_ahead(self, errand: ErrandUnderWay) -> None:
        """Makes the check's machine early, if that takes no room from anyone.

        Errors are ignored, since `get` later makes the machine or says why it cannot.
        """

        async def if_there_is_room(_: ErrandUnderWay, machine: Box, start: _Start) -> None:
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
        with_room: Callable[[ErrandUnderWay, Box, _Start], Awaitable[None]],
    ) -> Box:
        """Makes and prepares a clean machine. `with_room` starts it, and decides what to do if there is no room."""
        start, is_prepared = await self._starts.for_a_clean_machine(errand.record, errand.task.plan)
        machine = self._draft(errand, purpose, start)
        await self._store.boxes.add(machine)

        async def create(machine: Box) -> None:
            async with self._boot_slots.one_for(machine.user_id):
                saved = self._layout.snapshot(start.id) if start else await self._pool.template(Kind.of(machine))
                await self._machines.create_folder(machine, saved)
                await self._machines.start(machine)

        await with_room(errand, machine, create)
        if not (start and is_prepared):
            await self._preparation.prepare_clean_machine(errand, machine, is_a_copy=start is not None)
        ready = await self._store.boxes.mark_ready(machine.id)
        if ready is None:
            raise BoxDownError(f"{errand.box.name} was removed")
        return ready

    def _draft(self, errand: ErrandUnderWay, purpose: Purpose, start: Snapshot | None) -> Box:
        box = errand.box
        return Box(
            **box.model_dump(include={"user_id", "workspace", "env"}),
            **(start or box).model_dump(include={"image", "build", "size", "driver"}),
            id=new_box_id(),
            name=f"{box.name[:_LONGEST_STEM]}-{purpose}-{secrets.token_hex(4)}",
            egress="none",  # Its connections count as those of the task's box, whose policy applies.
            always_on=True,
            created_at=self._clock(),
            serves=box.id,
            purpose=purpose,
            errand=errand.record.number,
        )

    async def wake(self, errand: ErrandUnderWay, machine: Box) -> None:
        await self._with_room(errand, machine, self._lifecycle.start_locked)

    async def _with_room(self, errand: ErrandUnderWay, machine: Box, start: _Start) -> None:
        """Starts the machine, and tries again until there is room or the errand is cancelled."""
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
        """Suspends another of the task's machines, and returns whether there was one.

        The room is held for `machine` meanwhile, so that no queued task gets it.
        """

        async def suspend(other: Box) -> bool:
            if other.id not in self._machines.running or await is_in_use(self._store, self._activity, other):
                return False
            self._capacity.reserve_unchecked(machine)
            await self._lifecycle.suspend_locked(other, "to make room for a clean machine")
            return True

        for other in [box, *await self._store.boxes.serving(box.id)]:
            if other.id != machine.id and await self._lifecycle.with_lock(other, suspend):
                return True
        return False

    async def again_if_one_fails(self, errand: ErrandUnderWay, work: Callable[[], Awaitable[T]]) -> T:
        """Runs work that is safe to repeat, and runs it once more on new machines if a machine ends under it.

        A machine's ending says nothing about the task.
        """
        try:
            return await work()
        except BoxDownError:
            await self.discard(errand.box)
            await errand.refresh()
            return await work()

    async def discard(self, box: Box, purpose: Purpose | None = None) -> None:
        """Removes the box's clean machine for that purpose, or all of them if no purpose is given."""
        for machine in await self._store.boxes.serving(box.id, purpose):
            await self._remove(machine)

    async def discard_for(self, box: Box, errand_number: int) -> None:
        """Removes the clean machines of one errand that is over. The box's next errand may have begun already."""
        for machine in await self._store.boxes.serving(box.id):
            if machine.errand == errand_number:
                await self._remove(machine)

    async def discard_and_return_the_room(self, box: Box) -> None:
        """Removes the box's clean machines, and holds their room for the box, in which the errand may go on.

        The queue frees that room when the errand ends.
        """
        clean_machines = await self._store.boxes.serving(box.id)
        if any(machine.id in self._machines.running for machine in clean_machines):
            self._capacity.reserve_unchecked(box)
        await self.discard(box)

    async def _remove(self, machine: Box) -> None:
        await self._lifecycle.remove(machine)
        self._capacity.release(machine)

    async def recover(self) -> None:
        """Removes the clean machines that an earlier daemon left, except those that an errand may still be using."""
        for machine in await self._store.boxes.clean_machines_left_over():
            with suppress(HopdError):
                await self._remove(machine)

"""Starts delegated tasks as there is room for their boxes. Users take turns, and each one's tasks keep their order."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from hopd.api.vocabulary import State
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, UnavailableError
from hopd.drivers import NoRoomError
from hopd.fleet.accounts.quotas import OverQuotaError, Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.turns import Rota
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.pool import Kind, Pool
from hopd.fleet.errands.delegation_runner import DelegationRunner
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.fleet.projects.starts import ProjectStarts
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Errand, Phase

_RETRY_DELAY = 2
_PAUSE = 0.05


@dataclass
class DelegationQueue:
    _store: Store
    _layout: Layout
    _machines: Machines
    _capacity: Capacity
    _quotas: Quotas
    _lifecycle: BoxLifecycle
    _placement: Placement
    _pool: Pool
    _projects: ProjectStarts
    _new_runner: Callable[[Box, Errand, Path | None], DelegationRunner]
    _events: Events
    _background: Background
    _clock: Clock

    def __post_init__(self) -> None:
        self._started: set[str] = set()
        """The ids of the boxes whose delegations have a runner."""
        self._over_quota: dict[int, float] = {}
        """For each user who is over quota, until when their tasks are passed over so as to hold up nobody else's."""
        self._rota = Rota()
        self.holders: list[Callable[[Box], Awaitable[bool]]] = []
        """Each may put a hold on a queued box, and returns whether it did. The box is passed over while that lasts."""

    async def run_forever(self) -> None:
        """Admits errands one by one. Room is reserved strictly in turn, and boxes start side by side."""
        while not self._capacity.closed:
            changed = self._events.watch(*map(Topic.rows, ("errands", "batches", "holds")), Topic.schedule())
            self._over_quota = {user: end for user, end in self._over_quota.items() if end > anyio.current_time()}
            waiting = self._projects.waiting_ids()
            errand = await self._store.delegations.next_to_run(
                self._started, self._over_quota, waiting, self._rota.users
            )
            box = await self._store.boxes.get(errand.box_id) if errand else None
            if errand and box and await self._admit(box, errand):
                continue
            timeout = _RETRY_DELAY if errand or self._over_quota else None
            with anyio.move_on_after(timeout):
                await changed.wait()
            await anyio.sleep(_PAUSE)

    async def _admit(self, box: Box, errand: Errand) -> bool:
        """Starts the delegation's runner, unless it has to wait. Returns whether the queue can go on to the next."""
        if box.state is not State.QUEUED or errand.is_abandoned:
            return await self._start_if_there_is_room(box, errand)
        for hold in self.holders:
            if await hold(box):
                return True
        try:
            chosen = await self._projects.choose(box, errand)
        except HopdError as error:
            await self._store.delegations.update_errand(errand, failure=error.message)
            return True
        try:
            return chosen is None or await self._start_if_there_is_room(*chosen)
        finally:
            if box.id not in self._started:
                self._projects.let_go(box)

    async def _start_if_there_is_room(self, box: Box, errand: Errand) -> bool:
        source = self._layout.snapshot(errand.start_id) if errand.start_id else None
        if box.state is State.QUEUED and not errand.is_abandoned:
            if not await self._reserve(box, source):
                return box.user_id in self._over_quota
            # Building the template boots a VM, which needs this memory. Reserve it again afterwards.
            self._capacity.release(box)
            try:
                source = source or await self._pool.template(Kind.of(box))
                self._capacity.reserve_unchecked(box)
            except HopdError as error:
                if self._capacity.closed or isinstance(error, NoRoomError):
                    return False
                await self._store.delegations.update_errand(errand, failure=error.message)
        if box.id in self._started:  # `cancel` has started its runner meanwhile.
            self._capacity.release(box)
        else:
            self._started.add(box.id)
            self._rota.note_turn(box.user_id)
            self._background.start(partial(self._run, box, errand, source))
        return True

    async def _reserve(self, box: Box, source: Path | None) -> bool:
        """Holds room for a queued box, and returns whether there was any. If not, the box's note says why."""
        try:
            await self._capacity.check_disk(box.user_id)
            await self._quotas.check_memory(box, self._started)
            await self._placement.reserve_queued(box, source, self._lifecycle.with_lock)
        except UnavailableError as error:
            if box.note != error.message:
                await self._store.boxes.set_note(box.id, error.message, self._clock())
            if isinstance(error, OverQuotaError):
                self._over_quota[box.user_id] = anyio.current_time() + _RETRY_DELAY
            return False
        if box.note:
            await self._store.boxes.set_note(box.id, "", 0)
        return True

    async def _run(self, box: Box, errand: Errand, source: Path | None) -> None:
        try:
            await self._new_runner(box, errand, source).run()
            await self._projects.task_ended(box)
        except Exception:
            await anyio.sleep(_RETRY_DELAY)  # The queue then starts another runner, from the stored phase.
            raise
        finally:
            if box.id not in self._machines.running:
                self._capacity.release(box)
            self._projects.let_go(box)
            self._started.discard(box.id)
            self._events.publish(Topic.rows("errands"))

    async def cancel(self, box: Box) -> bool:
        """Cancels the box's delegation, and returns whether it had one under way. The caller stops its runs."""
        async with self._store.transaction():
            cancelled = await self._store.delegations.cancel(box.id)
            if cancelled and cancelled.phase is not Phase.PARKED and not cancelled.reviewer:
                # If the box was suspended between two steps, it has to be awake for the rest.
                await self._store.boxes.set_wake(box.id, True)
        if cancelled and box.id not in self._started:
            await self._admit(box, cancelled)
        return cancelled is not None

"""A task's start: the snapshot that its machine was copied from, kept so that a later attempt begins the same way.

A task with a clone or a set-up also has a prepared start, which is taken after those steps and kept for as long as the
task has that machine. No save depends on a start. So an idle start is dropped after a week, and also before anything
is refused for lack of disk.
"""

from contextlib import suppress
from dataclasses import dataclass

import anyio

from hopd.core.errors import UnavailableError
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.fleet.projects.prepared_machines import PreparedMachines
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.task_records import Errand, Plan

KEPT_FOR = 7 * 86400
_LOOK_EVERY = 3600


@dataclass
class Starts:
    _store: Store
    _layout: Layout
    _machines: Machines
    _placement: Placement
    _files: SnapshotFiles
    _prepared: PreparedMachines
    _clock: Clock

    async def of(self, errand: Errand) -> Snapshot | None:
        """Returns the errand's start, or None if it has none or no machine can be made of it now.

        Use the result in the same transaction.
        """
        return await self._usable(errand.start_id)

    async def for_a_clean_machine(self, errand: Errand, plan: Plan) -> tuple[Snapshot | None, bool]:
        """Returns the snapshot to copy a clean machine from, and whether the copy can skip the clone and the set-up.

        If the snapshot is None, the machine is made from the box's image.
        """
        if prepared := await self._usable(errand.prepared_id):
            return prepared, True
        start = await self._usable(errand.start_id)
        return start, not plan.has_steps or bool(start and start.is_prepared)

    async def take_prepared(self, errand: ErrandUnderWay) -> None:
        """Takes the prepared start. If there is no room for it, each clean machine is cloned and set up by itself."""
        with suppress(UnavailableError):
            snapshot = await self._files.take(
                errand.box, None, ignore_progress, check_quota=False, even_half_built=True
            )
            try:
                await errand.update(prepared_id=snapshot.id)
            finally:
                await self._files.delete_if_unneeded(snapshot.id)

    async def _usable(self, snapshot_id: str | None) -> Snapshot | None:
        """Returns the snapshot if it exists, was made by this driver, and is not on a lost node."""
        start = await self._store.snapshots.get(snapshot_id) if snapshot_id else None
        if start is None or start.driver != self._machines.driver_name:
            return None
        if self._placement.is_out_of_reach(self._layout.snapshot(start.id)):
            return None
        return start

    async def release(self, box: Box) -> None:
        """Lets go of both starts of a box that is being deleted."""
        for start_id in await self._store.delegations.release_starts(box.id, "start_id", "prepared_id"):
            await self._files.delete_if_unneeded(start_id)

    async def release_prepared(self, box: Box) -> None:
        """Lets go of the prepared start of a box that has been archived. Its next machine is prepared anew."""
        for start_id in await self._store.delegations.release_starts(box.id, "prepared_id"):
            await self._files.delete_if_unneeded(start_id)

    async def reclaim(self, user_id: int | None) -> None:
        """Drops all the idle starts of one user, or of everyone if `user_id` is None."""
        await self._drop(self._clock(), user_id)

    async def drop_old_forever(self) -> None:
        while True:
            await self._drop(self._clock() - KEPT_FOR, None)
            await anyio.sleep(_LOOK_EVERY)

    async def _drop(self, idle_since: float, user_id: int | None) -> None:
        await self._prepared.drop_idle(idle_since, user_id)
        for start_id in await self._store.delegations.release_idle_starts(idle_since, user_id):
            await self._files.delete_if_unneeded(start_id)

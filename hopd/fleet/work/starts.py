"""A task's start: the snapshot that its machine was a copy of, which is kept so that a later attempt begins the same.

No save depends on a start. So an idle one is dropped after a week, and before anything is refused for lack of disk.
"""

from dataclasses import dataclass

import anyio

from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.task_records import Errand

KEPT_FOR = 7 * 86400
_LOOK_EVERY = 3600


@dataclass
class Starts:
    _store: Store
    _layout: Layout
    _machines: Machines
    _capacity: Capacity
    _files: SnapshotFiles
    _clock: Clock

    async def of(self, errand: Errand) -> Snapshot | None:
        """None if it has none, or no machine can be made of it now. Use it in the same transaction."""
        start = await self._store.snapshots.get(errand.start_id) if errand.start_id else None
        if start is None or start.driver != self._machines.driver_name:
            return None
        cluster = self._machines.cluster
        return None if cluster and self._capacity.is_lost(cluster.node_of(self._layout.snapshot(start.id))) else start

    async def release(self, box: Box) -> None:
        """For a box that is being deleted."""
        await self._files.delete_if_unneeded(await self._store.delegations.release_start(box.id))

    async def reclaim(self, user_id: int | None) -> None:
        """Drops all that are idle: one user's, or everyone's."""
        await self._drop(self._clock(), user_id)

    async def drop_old_forever(self) -> None:
        while True:
            await self._drop(self._clock() - KEPT_FOR, None)
            await anyio.sleep(_LOOK_EVERY)

    async def _drop(self, idle_since: float, user_id: int | None) -> None:
        for start_id in await self._store.delegations.release_idle_starts(idle_since, user_id):
            await self._files.delete_if_unneeded(start_id)

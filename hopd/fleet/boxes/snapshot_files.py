"""Saves a running box into a snapshot's folder, and deletes such folders. Forks and backups use these too."""

from dataclasses import dataclass

from hopd.core.errors import host_faults
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import new_box_id
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.create import INHERITED
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.system.files import make_folder, remove_tree


@dataclass
class SnapshotFiles:
    _store: Store
    _layout: Layout
    _machines: Machines
    _capacity: Capacity
    _quotas: Quotas
    _lifecycle: BoxLifecycle
    _placement: Placement
    _clock: Clock

    async def take(self, box: Box, name: str | None, progress: Progress, **options: bool) -> Snapshot:
        """Saves the box as a snapshot, under the box's lock. The options are those of `take_locked`.

        The snapshot is not marked ready, so the next daemon deletes it unless the caller marks it.
        """
        return await self._lifecycle.with_lock(
            box, lambda current: self.take_locked(current, name, progress, **options)
        )

    async def take_locked(
        self,
        box: Box,
        name: str | None,
        progress: Progress,
        *,
        durable: bool = True,
        check_quota: bool = True,
        even_half_built: bool = False,
    ) -> Snapshot:
        """Wakes the box and saves it as a snapshot. The caller holds the box's lock.

        Unless `durable`, the saved memory need not survive a power cut. `even_half_built` allows a box that is being
        rebuilt.
        """
        check_enterable(box)
        if not even_half_built:
            await self._lifecycle.check_not_half_built(box)
        await self._capacity.check_disk(box.user_id)
        if check_quota:
            await self._quotas.check_disk(box.user_id)
        await self._lifecycle.start_locked(box, progress)
        new_id = new_box_id()
        inherited = box.model_dump(include=INHERITED | {"user_id", "labels"})
        snapshot = Snapshot(id=new_id, name=name or new_id, box=box.name, created_at=self._clock(), **inherited)
        await self._store.snapshots.add(snapshot)
        try:
            with host_faults(f"{box.name} could not be copied"):
                folder = self._layout.snapshot(snapshot.id)
                make_folder(folder)
                await self._machines.save(box, folder, durable=durable)
        except Exception:
            await self.delete(snapshot)
            raise
        return snapshot

    async def delete(self, snapshot: Snapshot) -> None:
        if snapshot.ready:
            await self._store.snapshots.set_ready(snapshot.id, False)
        folder = self._layout.snapshot(snapshot.id)
        await self._placement.discard_saved(folder)
        await remove_tree(folder)
        await self._store.snapshots.delete(snapshot.id)

    async def delete_if_unneeded(self, snapshot_id: str | None) -> None:
        """Deletes the snapshot unless a user has named it or it is still a task's start. Tasks may share a start."""
        if not snapshot_id:
            return
        for snapshot in await self._store.snapshots.unneeded(snapshot_id):
            await self.delete(snapshot)

    async def recover(self) -> None:
        """Deletes the snapshots that an earlier daemon left, and that nothing needs."""
        for snapshot in await self._store.snapshots.unneeded():
            await self.delete(snapshot)

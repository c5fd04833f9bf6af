"""Snapshots of the disks that attempts left, for work that no save holds. They last until their box is purged."""

import secrets
from dataclasses import dataclass

from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.store.queries import Store
from hopd.store.records import Box

_LONGEST_STEM = 24


@dataclass
class KeptDisks:
    _store: Store
    _files: SnapshotFiles

    async def keep_locked(self, box: Box, attempt: int, progress: Progress, *, has_unsaved_work: bool) -> None:
        """Keeps the box's disk as a snapshot that is named after the attempt. The caller must hold the box's lock."""
        snapshot = await self._files.take_locked(box, None, progress)
        name = f"{box.name[:_LONGEST_STEM]}-attempt-{attempt}"
        async with self._store.transaction():
            if await self._store.snapshots.name_is_taken(box.user_id, name):
                name = f"{name}-{secrets.token_hex(2)}"
            owner = {"task_id": box.id, "attempt": attempt, "has_unsaved_work": has_unsaved_work}
            await self._store.snapshots.publish(snapshot.id, name, **owner)
        progress(f"the disk of {box.name} is kept as the snapshot {name}; snapshot rm deletes that")

    async def has(self, box: Box, attempt: int) -> bool:
        return any(snapshot.attempt == attempt for snapshot in await self._store.snapshots.of_task(box.id))

    async def delete_all(self, box: Box) -> None:
        for snapshot in await self._store.snapshots.of_task(box.id):
            await self._store.snapshots.disown(snapshot.id)
            await self._files.delete_if_unneeded(snapshot.id)

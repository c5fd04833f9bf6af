"""Snapshots and forks. A fork is a snapshot that is used at once and then deleted."""

import os
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import anyio

from hopd.core.concurrency import Background, task_group
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UsageError
from hopd.fleet.accounts.child_limits import check_new_children
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.locks import Locks, box_key
from hopd.fleet.base.names import Login, check_box_name, check_name
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.lookup import find_snapshot, find_source, visible_snapshots
from hopd.fleet.boxes.options import BoxOptions
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.manager import Machines
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot


def _lock_key(who: Principal, name: str) -> Hashable:
    return "snapshot", who.user_id, name.lower()


@dataclass
class Snapshots(Operations):
    _store: Store
    _layout: Layout
    _machines: Machines
    _lifecycle: BoxLifecycle
    _creator: BoxCreator
    _files: SnapshotFiles
    _locks: Locks
    _background: Background

    def __post_init__(self) -> None:
        self._readers: dict[anyio.Event, str] = {}
        """An event for each box that is being made from a snapshot, with that snapshot's id.

        The event is set when the making is over. A snapshot's removal waits for its events.
        """

    @operation(Action.READ)
    async def all(self, who: Principal) -> list[Snapshot]:
        return list((await visible_snapshots(self._store, who)).values())

    @operation(Action.SNAPSHOT)
    async def save(
        self, who: Principal, box: Box, name: str, progress: Progress, replacing: Snapshot | None = None
    ) -> Snapshot:
        """Saves the box as a snapshot of that name.

        `replacing` is the snapshot that has the name at present. It is removed only once the new one is whole.
        """
        name = check_name(name, "snapshot")
        snapshots = self._store.snapshots

        async def save() -> Snapshot:
            is_replaced = replacing in await self.all(who)
            if not is_replaced and await snapshots.name_is_taken(who.user_id, name):
                raise RefusedError(f"there is already a snapshot {name}", f"choose another name, or snapshot rm {name}")
            taken = await self._files.take(box, None, progress)
            if not (replacing and is_replaced):
                return await snapshots.publish(taken.id, name)
            await self._wait_for_readers(replacing)
            async with self._store.transaction():
                await snapshots.disown(replacing.id)
                saved = await snapshots.publish(taken.id, name)
            await self._files.delete_if_unneeded(replacing.id)
            return saved

        return await self._locks.run_locked(_lock_key(who, name), save)

    async def _wait_for_readers(self, snapshot: Snapshot) -> None:
        readers = [done for done, snapshot_id in self._readers.items() if snapshot_id == snapshot.id]
        for done in readers:
            await done.wait()

    @operation(Action.CREATE, Action.SNAPSHOT)
    async def create_box(self, who: Principal, name: str, options: BoxOptions, progress: Progress) -> Box:
        async def create() -> Box:
            async with self._locks.lock(_lock_key(who, name)):
                snapshot = await find_snapshot(self._store, who, name)
                done = anyio.Event()
                self._readers[done] = snapshot.id
            try:
                return await self._creator.create(who, options, progress, snapshot)
            finally:
                del self._readers[done]
                done.set()

        return await self._background.run_to_completion(create)

    @operation(Action.CREATE)
    async def fork(
        self, who: Principal, source: str, names: list[str], progress: Progress, like: BoxOptions | None = None
    ) -> list[Box]:
        """Makes a copy of the source for each name, all as of one instant. If one fails, none is kept.

        The copies get the options in `like`, or else only the source's labels.
        """
        box = await find_source(self._store, who, source)
        names = [check_box_name(name) for name in names]
        like = like or BoxOptions(Login(box.name), labels=box.labels)
        if not names or len(set(names)) < len(names):
            raise UsageError("each copy needs a name of its own", f"as in: fork {box.name} try1 try2")
        for name in names:
            await self._creator.check_free(who, name)
        draft = await self._creator.draft(who, like, box)
        await check_new_children(self._store, draft, len(names))

        async def fork() -> list[Box]:
            snapshot = await self._files.take(box, None, progress, durable=False)
            made: dict[str, Box] = {}
            errors: list[HopdError] = []
            starting = anyio.Semaphore(os.cpu_count() or 1)

            async def make(name: str) -> None:
                async with starting:
                    try:
                        if not errors:
                            options = replace(like, login=Login(name))
                            made[name] = await self._creator.create(who, options, progress, snapshot)
                    except HopdError as error:  # The others are left to finish, so that each can be removed whole.
                        errors.append(error)

            try:
                async with task_group() as group:
                    for name in names:
                        group.start_soon(make, name)
                if errors:
                    for copy in made.values():
                        await self._lifecycle.remove(copy)
                    raise errors[0]
            finally:
                await self._files.delete(snapshot)
            return [made[name] for name in names]

        return await self._background.run_to_completion(fork)

    @operation(Action.SNAPSHOT)
    async def remove(self, who: Principal, name: str) -> None:
        async def remove() -> None:
            snapshot = await find_snapshot(self._store, who, name)
            await self._wait_for_readers(snapshot)
            await self._store.snapshots.disown(snapshot.id)  # Tasks that have not ended may still need it.
            await self._files.delete_if_unneeded(snapshot.id)

        await self._locks.run_locked(_lock_key(who, name), remove)

    @operation(Action.BACK_UP)
    @asynccontextmanager
    async def lend_disk(self, who: Principal, box_id: str) -> AsyncIterator[Path]:
        """Yields a folder that has the box's disk, and that does not change during the block.

        For a stopped box this is its own folder, held under its lock. For a running box it is a snapshot's.
        """
        boxes = self._store.boxes
        while True:
            box = await boxes.get_even_if_removed(box_id)
            if box is None or box.removing:
                raise NotFoundError("the box was removed")
            async with self._locks.lock(box_key(box)):
                current = await boxes.get_even_if_removed(box_id)
                if current is None or current.name != box.name:  # The box has gone into the trash, or come out.
                    continue
                if box_id in self._machines.running:
                    break
                yield self._layout.box(box_id)
                return
        if await self._store.delegations.is_rebuilding(box_id):
            raise NotFoundError("the box was removed")
        snapshot = await self._files.take(box, None, ignore_progress, durable=False, check_quota=False)
        try:
            yield self._layout.snapshot(snapshot.id)
        finally:
            with anyio.CancelScope(shield=True):
                await self._files.delete(snapshot)

"""Snapshots and forks. A fork is a snapshot that is used at once and then dropped."""

from collections.abc import Hashable
from dataclasses import dataclass

import anyio

from hopd.errors import HopdError, NotFoundError, RefusedError, UsageError, host_faults, suggest
from hopd.files import remove_tree
from hopd.fleet.boxes import Boxes
from hopd.fleet.machines import Say
from hopd.fleet.making import INHERITED, Making
from hopd.fleet.names import Login, check_box_name, check_name, new_box_id
from hopd.fleet.orders import Order
from hopd.store.records import Box, Snapshot, User

AWAITED = "SELECT snapshot_id FROM delegations WHERE phase = 'queued' AND snapshot_id IS NOT NULL"
"""The snapshots that queued delegations will start from."""


def _key(user: User, name: str) -> Hashable:
    return "snapshot", user.id, name.lower()


@dataclass
class Copies:
    boxes: Boxes
    making: Making

    def __post_init__(self) -> None:
        self._database = self.boxes.database
        self._locks = self.boxes.locks
        self._readers: dict[anyio.Event, str] = {}
        """The snapshot of each box that is being made from one. They are made side by side, and its rm waits."""

    async def of(self, user: User) -> list[Snapshot]:
        return await self._database.select(Snapshot, "user_id = ? AND ready ORDER BY created_at", user.id)

    async def _find(self, user: User, name: str) -> Snapshot:
        snapshots = {snapshot.name: snapshot for snapshot in await self.of(user)}
        if name.lower() not in snapshots:
            raise NotFoundError(f"there is no snapshot {name!r}", suggest(name, snapshots, "snapshot ls lists them"))
        return snapshots[name.lower()]

    async def save(self, user: User, box: Box, name: str, say: Say) -> Snapshot:
        name = check_name(name, "snapshot")

        async def save() -> Snapshot:
            if await self._database.first(Snapshot, "user_id = ? AND name = ?", user.id, name):
                raise RefusedError(f"there is already a snapshot {name}", f"choose another name, or snapshot rm {name}")
            snapshot = await self.take(box, name, say)
            return (await self._database.update(Snapshot, "id = ?", snapshot.id, ready=True))[0]

        return await self._locks.holding(_key(user, name), save)

    async def take(
        self, box: Box, name: str | None, say: Say, *, durable: bool = True, charged: bool = True
    ) -> Snapshot:
        machines = self.boxes.machines

        async def take(box: Box) -> Snapshot:
            machines.capacity.check_disk()
            if charged:
                await machines.quotas.check_disk(box.user_id)
            await self.boxes.run_held(box, say)
            own_id, inherited = new_box_id(), box.model_dump(include=INHERITED)
            snapshot = Snapshot(id=own_id, user_id=box.user_id, name=name or own_id, box=box.name, **inherited)
            await self._database.insert(snapshot)
            try:
                with host_faults(f"{box.name} could not be copied"):
                    (folder := self.boxes.layout.snapshot(snapshot.id)).mkdir()
                    await machines.attendant(box).save(folder, durable=durable)
            except Exception:
                await self.drop(snapshot)
                raise
            return snapshot

        return await self.boxes.with_lock(box, take)

    async def create(self, user: User, order: Order, name: str | None, say: Say) -> Box:
        """A new box: fresh, or from the snapshot of that name."""
        if name is None:
            return await self.making.create(user, order, say)

        async def create() -> Box:
            async with self._locks.lock(_key(user, name)):
                snapshot, done = await self._find(user, name), anyio.Event()
                self._readers[done] = snapshot.id
            try:
                return await self.making.create(user, order, say, snapshot)
            finally:
                del self._readers[done]
                done.set()

        return await self.boxes.machines.background.finish(create)

    async def fork(self, user: User, box: Box, names: list[str], say: Say) -> list[Box]:
        """All the copies are of one instant."""
        names = [check_box_name(name) for name in names]
        if not names or len(set(names)) < len(names):
            raise UsageError("each copy needs a name of its own", f"as in: fork {box.name} try1 try2")
        for name in names:
            await self.making.check_free(user, name)

        async def fork() -> list[Box]:
            snapshot = await self.take(box, None, say, durable=False)
            made: list[Box] = []
            try:
                for name in names:
                    made.append(await self.making.create(user, Order(Login(name), labels=box.labels), say, snapshot))
            except HopdError:
                for copy in made:
                    await self.boxes.remove(copy)
                raise
            finally:
                await self.drop(snapshot)
            return made

        return await self.boxes.machines.background.finish(fork)

    async def remove(self, user: User, name: str) -> None:
        async def remove() -> None:
            snapshot = await self._find(user, name)
            for done in [done for done, read in self._readers.items() if read == snapshot.id]:
                await done.wait()
            await self.drop(snapshot)

        await self._locks.holding(_key(user, name), remove)

    async def drop(self, snapshot: Snapshot) -> None:
        if snapshot.ready:
            await self._database.update(Snapshot, "id = ?", snapshot.id, ready=False)
        folder = self.boxes.layout.snapshot(snapshot.id)
        if cluster := self.boxes.machines.cluster:
            await cluster.discard(folder)
        await remove_tree(folder)
        await self._database.delete(Snapshot, "id = ?", snapshot.id)

    async def recover(self) -> None:
        for snapshot in await self._database.select(Snapshot, f"NOT ready AND id NOT IN ({AWAITED})"):
            await self.drop(snapshot)

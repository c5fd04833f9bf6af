"""A user's boxes: finding, starting, suspending and removing them."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio
import structlog

from box_guest.streams import Link
from hopd.drivers import NoRoomError
from hopd.errors import HopdError, NotFoundError, RefusedError, UnavailableError, suggest
from hopd.files import remove_tree
from hopd.fleet.activity import Activity
from hopd.fleet.changes import SCHEDULE, Changes
from hopd.fleet.locks import Locks, key_of
from hopd.fleet.machines import Machines, Say, unheard
from hopd.fleet.names import is_box_id
from hopd.fleet.orders import Lifetime
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box, State, User
from hopd.tasks import task_group

log = structlog.get_logger()
_ROOM_RETRY = 2
T = TypeVar("T")


def check_enterable(box: Box) -> None:
    if box.state is State.QUEUED:
        raise UnavailableError(f"{box.name} is queued", "it starts when there is room")
    if box.state is State.ARCHIVED:
        raise RefusedError(f"{box.name} is archived", "its work is in show, log and diff; rm frees the name")


@dataclass
class Boxes:
    database: Database
    layout: Layout
    machines: Machines
    locks: Locks
    changes: Changes
    before_removal: Callable[[Box], Awaitable[None]]
    """Waits for what still depends on a box whose machine is gone."""
    activity: defaultdict[str, Activity] = field(default_factory=lambda: defaultdict(Activity))

    async def of(self, user: User) -> list[Box]:
        return await self.database.select(Box, "user_id = ? AND NOT removing ORDER BY created_at", user.id)

    async def look_up(self, user: User, reference: str) -> Box | None:
        column = "id" if is_box_id(reference) else "name"
        return await self.database.first(Box, f"user_id = ? AND {column} = ?", user.id, reference.lower())

    async def find(self, user: User, reference: str) -> Box:
        """By id, name, or NAME.WORKSPACE as `ps` shows it. Another user's box is not found."""
        name, _, workspace = reference.lower().partition(".")
        if (box := await self.look_up(user, name)) and workspace in ("", box.workspace):
            return box
        names = [box.name for box in await self.of(user)]
        raise NotFoundError(f"there is no box {reference!r}", suggest(reference, names, "ps lists your boxes"))

    async def with_lock(self, box: Box, work: Callable[[Box], Awaitable[T]]) -> T:
        """The work is given the box's record as it is by then."""

        async def fresh() -> T:
            if current := await self.database.first(Box, "id = ? AND NOT removing", box.id):
                return await work(current)
            raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")

        return await self.locks.holding(key_of(box), fresh)

    async def run_held(self, box: Box, say: Say = unheard) -> Link:
        """Has the box running. The caller holds its lock."""
        check_enterable(box)
        if box.state is State.OFF:
            say(f"starting {box.name} from its disk ({box.off_reason})")
        elif box.state is State.SUSPENDED and not self.machines.keeps_memory:
            say(f"starting {box.name} from its disk (it was {box.off_reason})")
        link = await self.machines.start(box, say)
        self.activity[box.id].touch()
        return link

    async def resume(self, box: Box, say: Say = unheard) -> None:
        await self.with_lock(box, partial(self.run_held, say=say))

    async def reach(self, box: Box) -> Link:
        """Wakes the box if need be. One that is running, with nothing happening to it, costs no wait."""
        attendant = self.machines.attendants.get(box.id)
        if attendant and attendant.link and not (attendant.link.lost.is_set() or self.locks.lock(key_of(box)).locked()):
            return attendant.link
        return await self.with_lock(box, self.run_held)

    async def resume_when_there_is_room(self, box: Box) -> None:
        while True:
            try:
                return await self.resume(box)
            except NoRoomError:
                await anyio.sleep(_ROOM_RETRY)

    async def suspend(self, box: Box, why: str = "on request") -> None:
        await self.with_lock(box, partial(self.suspend_held, why=why))

    async def suspend_held(self, box: Box, why: str) -> None:
        """It sleeps until it is entered, or until one of its questions is next answered."""
        await self.database.update(Box, "id = ?", box.id, wake=False)
        await self.machines.suspend(box, why)

    async def restart(self, box: Box) -> None:
        async def restart(box: Box) -> None:
            check_enterable(box)
            self.machines.check_node(box)
            await self.machines.stop(box, "the box was restarted", gently=True)
            await self.machines.start(box, from_disk=True)
            self.activity[box.id].touch()

        await self.with_lock(box, restart)

    async def extend(self, box: Box, lifetime: Lifetime) -> None:
        await self.database.update(Box, "id = ?", box.id, **lifetime.as_fields())
        self.changes.announce(SCHEDULE)

    async def archive_held(self, box: Box) -> None:
        """Frees the machine and its disk, and keeps the records. Safe to repeat."""
        await self.machines.stop(box, f"{box.name} was archived")
        await self.machines.move(box, State.ARCHIVED, off_reason="")
        await self.machines.driver.destroy(self.machines.spec(box))
        await remove_tree(self.layout.box(box.id))

    async def remove_all(self, user: User, references: Iterable[str]) -> list[str]:
        """Returns their names. All are found first, so that one typo removes nothing."""
        found = {box.id: box for box in [await self.find(user, reference) for reference in references]}
        for box in found.values():
            await self.remove(box)
        return [box.name for box in found.values()]

    async def remove(self, box: Box) -> None:
        async def remove() -> None:
            await self._condemn(box)  # Ahead of the lock, so that whatever holds it gives up.
            async with self.locks.lock(key_of(box)):
                await self.remove_held(box)

        await self.machines.background.finish(remove)

    async def _condemn(self, box: Box) -> None:
        with suppress(UnavailableError):  # On a full disk, removing a box is how room is made.
            await self.database.update(Box, "id = ?", box.id, removing=True)
        self.changes.announce(box.id)
        await self.machines.stop(box, f"{box.name} was removed")

    async def remove_held(self, box: Box) -> None:
        await self._condemn(box)
        await self.machines.driver.destroy(self.machines.spec(box))
        await remove_tree(self.layout.box(box.id))
        await self._condemn(box)  # There is room for the record now.
        await self.before_removal(box)
        await remove_tree(self.layout.runs(box.id))
        await self.database.delete(Box, "id = ?", box.id)
        self.activity.pop(box.id, None)
        log.info("removed a box", box=box.id, name=box.name)

    async def recover(self) -> None:
        """Adopts the machines that an earlier daemon left, and finishes what it had begun."""
        up = [State.STARTING, State.RUNNING]
        boxes = await self.database.select(Box, "state IN (?, ?) OR removing OR NOT ready", *up)
        for box in boxes:
            if box.driver != self.machines.settings.driver and box.state in up:
                raise UnavailableError(
                    f"boxes of the {box.driver} driver may still be running",
                    f"serve with --driver {box.driver} and stop that daemon, before changing drivers",
                )

        async def recover(box: Box) -> None:
            await self.machines.adopt(box)
            if box.removing or not box.ready:
                try:
                    await self.remove_held(box)
                except HopdError as error:  # One box must not keep the daemon from all the others.
                    log.error("could not remove a box", box=box.id, cause=str(error))

        async with task_group() as group:
            for box in boxes:
                group.start_soon(recover, box)

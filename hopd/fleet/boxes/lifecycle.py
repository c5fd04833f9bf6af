"""Starting, suspending and deleting a box, one step at a time under its lock. `trash.py` has what `rm` does.

A method whose name ends in `_locked` is for a caller that holds the box's lock.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import structlog

from box_guest.protocol.requests import LinkToBox
from hopd.api.vocabulary import State
from hopd.core.concurrency import Background, task_group
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError
from hopd.fleet.base.locks import Locks, box_key
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.system.files import remove_tree

log = structlog.get_logger()
T = TypeVar("T")


def check_enterable(box: Box) -> None:
    """Raises if the box is queued or archived, and so has no disk to start from."""
    if box.state is State.QUEUED:
        raise UnavailableError(f"{box.name} is queued", "it starts when there is room")
    if box.state is State.ARCHIVED:
        raise RefusedError(
            f"{box.name} is archived",
            "git fetch, diff, log and output have its work, continue goes on, and rm frees the name",
        )


@dataclass
class BoxLifecycle:
    _store: Store
    _layout: Layout
    _machines: Machines
    _placement: Placement
    _activity: Activities
    _locks: Locks
    _background: Background

    def __post_init__(self) -> None:
        self.removal_hooks: list[Callable[[Box], Awaitable[None]]] = []
        """The hooks that are awaited once a deleted box's machine is gone, and before its records are."""

    async def with_lock(self, box: Box, work: Callable[[Box], Awaitable[T]]) -> T:
        """Runs the work under the box's lock, and gives it the box's record as it is once the lock is held."""

        async def work_on_current_record() -> T:
            current = await self._store.boxes.get(box.id)
            # The lock is by name, and a box that comes back from the trash may have another name.
            if current and current.name == box.name:
                return await work(current)
            raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")

        return await self._locks.run_locked(box_key(box), work_on_current_record)

    async def start_locked(self, box: Box, progress: Progress = ignore_progress) -> LinkToBox:
        """Wakes or boots the box, unless it is running."""
        check_enterable(box)
        if box.state is State.OFF:
            progress(f"starting {box.name} from its disk ({box.off_reason})")
        elif box.state is State.SUSPENDED and not self._machines.keeps_memory:
            progress(f"starting {box.name} from its disk (it was {box.off_reason})")
        link = await self._machines.start(box, progress)
        self._activity[box.id].touch()
        return link

    async def resume(self, box: Box, progress: Progress = ignore_progress) -> LinkToBox:
        return await self.with_lock(box, partial(self.start_locked, progress=progress))

    async def check_not_half_built(self, box: Box) -> None:
        """Raises if the box is being rebuilt.

        If a rebuild does not get as far as its work, its machine is thrown away, with whatever was written in it.
        """
        if await self._store.delegations.is_rebuilding(box.id):
            raise UnavailableError(f"{box.name} is being rebuilt", "try again once its run has begun")

    @asynccontextmanager
    async def visit(
        self, box: Box, progress: Progress = ignore_progress, *, only_reads: bool = False
    ) -> AsyncIterator[LinkToBox]:
        """Wakes the box and yields its link. Meanwhile the box is neither suspended as idle nor archived.

        Every client gets into a box this way. The visit is recorded before the client has the link, so that no later
        daemon frees a disk that the client wrote to.
        """
        with self._activity[box.id].during("client"):
            running = self._machines.running.get(box.id)
            link = running.link if running else None
            if link is None or link.lost.is_set() or self._locks.lock(box_key(box)).locked():
                link = await self.resume(box, progress)
            await self.check_not_half_built(box)
            if not only_reads:
                if await self._store.delegations.is_combining(box.id):
                    # Each of its attempts replaces the files of the last.
                    raise UnavailableError(f"{box.name} is combining branches", f"wait {box.name}, and then try again")
                await self._store.delegations.mark_visited(box.id)
            yield link

    async def suspend(self, box: Box, why: str) -> None:
        await self.with_lock(box, partial(self.suspend_locked, why=why))

    async def suspend_locked(self, box: Box, why: str, *, wake: bool = False) -> None:
        """Suspends the box.

        With `wake`, it is woken as soon as it can be. Otherwise it sleeps until it is entered, or gets an answer.
        """
        await self._store.boxes.set_wake(box.id, wake)
        await self._machines.suspend(box, why)

    async def restart_locked(self, box: Box) -> None:
        check_enterable(box)
        self._placement.check_node(box)
        await self._machines.stop(box, "the box was restarted", gently=True)
        await self._machines.start(box, from_disk=True)
        self._activity[box.id].touch()

    async def remove(self, box: Box) -> None:
        """Deletes the box for good."""

        async def remove() -> None:
            # The machine is stopped before the lock is taken, so that whatever holds the lock fails and lets go.
            await self._begin_removal(box)
            async with self._locks.lock(box_key(box)):
                await self.remove_locked(box)

        await self._background.run_to_completion(remove)

    async def _begin_removal(self, box: Box) -> None:
        """Marks the box as being removed, and stops its machine."""
        with suppress(UnavailableError):  # The mark may not fit on a full disk, and removal is how room is made.
            await self._store.boxes.mark_removing(box.id)
        await self._machines.stop_for_removal(box)

    async def remove_locked(self, box: Box) -> None:
        await self._begin_removal(box)
        await self._machines.delete_folder(box)
        await self._begin_removal(box)  # If the disk was full, there is room for the mark now.
        for hook in self.removal_hooks:
            await hook(box)
        await remove_tree(self._layout.runs(box.id))
        await self._store.boxes.delete(box.id)
        self._activity.pop(box.id, None)
        log.info("removed a box", box=box.id, name=box.name)

    async def recover(self, driver: str) -> None:
        """Adopts the machines that an earlier daemon left, and removes the boxes that it was making or removing."""
        for box in await self._store.boxes.up():
            if box.driver != driver:
                raise UnavailableError(
                    f"boxes of the {box.driver} driver may still be running",
                    f"serve with --driver {box.driver} and stop that daemon, before changing drivers",
                )

        async def remove(box: Box) -> None:
            try:
                async with self._locks.lock(box_key(box)):
                    await self.remove_locked(box)
            except HopdError as error:  # One box that cannot be removed must not keep the daemon from starting.
                log.error("could not remove a box", box=box.id, cause=str(error))

        unsettled = await self._store.boxes.left_unsettled()
        async with task_group() as group:
            for box in unsettled:
                group.start_soon(self._machines.adopt, box)
        # Removals wait until every machine is adopted, since a box's removal takes its clean machines with it.
        async with task_group() as group:
            for box in unsettled:
                if box.removing or not box.ready:
                    group.start_soon(remove, box)

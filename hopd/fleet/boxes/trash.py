"""The trash. A box there has no name and no machine, and keeps its disk, its record and its saves for some days.

Moving a box there is one transaction. Its machine is stopped afterwards, by this daemon or the next.
"""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from hopd.api.vocabulary import State
from hopd.core.concurrency import Background, task_group
from hopd.core.errors import HopdError, NameTakenError, NotFoundError
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks, box_key
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.machines.manager import Machines
from hopd.store.queries import Store
from hopd.store.records import Box

log = structlog.get_logger()

Hook = Callable[[Box], Awaitable[None]]
_RETRY_DELAY = 60


def _trash_key(box: Box) -> Hashable:
    """Returns the key of a box's lock while it is in the trash, where its name is its id."""
    return box.user_id, box.id


@dataclass
class Trash:
    """Moves boxes into and out of the trash. Each method takes a box under the name that it had before its removal."""

    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _quotas: Quotas
    _locks: Locks
    _events: Events
    _background: Background
    _clock: Clock
    kept_for: float
    """How many seconds a box stays in the trash."""

    def __post_init__(self) -> None:
        self.on_entry: list[Hook] = []
        """The hooks that are awaited in the transaction that moves a box to the trash, just before the move."""
        self.on_stop: list[Hook] = []
        """The hooks that are awaited once the box's machine has ended. Each must be safe to repeat."""
        self.on_restore: list[Hook] = []
        """The hooks that are awaited in the transaction that restores a box, just after it is restored."""

    async def put(self, boxes: list[Box]) -> None:
        """Moves the boxes to the trash, all at one instant, so that no queued one starts in the place of another."""

        async def put() -> None:
            to_delete = []
            async with self._store.transaction():
                for box in boxes:
                    current = await self._store.boxes.get_even_if_removed(box.id)
                    if current and (current.removing or not current.ready):
                        to_delete.append(current)  # This box is half deleted, or holds nobody's work yet.
                    elif current and current.trashed_at is None:
                        await self._record_entry(current)
            async with task_group() as group:
                for box in to_delete:
                    group.start_soon(self._lifecycle.remove, box)
                for box in boxes:
                    group.start_soon(self._put_away, box)

        await self._background.run_to_completion(put)

    async def _record_entry(self, box: Box) -> None:
        store = self._store
        now = self._clock()
        for hook in self.on_entry:
            await hook(box)
        await store.asks.withdraw_of_box(box.id, now, only_the_daemons=False)
        if await store.runs.under_way(box.id):
            await store.boxes.forget_saved_memory(box.id)
        await store.trash.put(box.id, now)

    async def _put_away(self, box: Box) -> None:
        async with self._locks.lock(_trash_key(box)):
            await self._put_away_locked(box)

    async def _put_away_locked(self, box: Box) -> None:
        """Stops the machine of a box in the trash, and archives the box if it was queued. Safe to repeat."""
        if await self._store.trash.get(box.id) is None:
            return
        # The machine is stopped before the lock of the box's name is taken, so that its holder fails and lets go.
        await self._machines.stop_for_removal(box, keeps_disk=True)
        async with self._locks.lock(box_key(box)):
            await self._machines.stop_for_removal(box, keeps_disk=True)
            for hook in self.on_stop:
                await hook(box)
            current = await self._store.trash.get(box.id)
            if current and current.state is State.QUEUED:
                await self._machines.archive(box)

    async def restore(self, box: Box, name: str) -> Box:
        """Takes the box out of the trash under this name, and returns its record."""

        async def restore() -> Box:
            await self._put_away_locked(box)
            async with self._locks.lock((box.user_id, name)), self._store.transaction():
                current = await self._store.trash.get(box.id)
                if current is None:
                    raise NotFoundError(f"{box.name} is no longer in the trash", "trash ls lists what is there")
                if await self._store.boxes.by_name_or_id(box.user_id, name):
                    hint = f"give it another name: trash restore {box.name} --as NAME"
                    raise NameTakenError(f"there is already a box {name}", hint)
                if current.state is not State.ARCHIVED:
                    await self._quotas.check_new(current)
                restored = await self._store.trash.take_out(box.id, name, self._clock())
                for hook in self.on_restore:
                    await hook(restored)
            return restored

        return await self._locks.run_locked(_trash_key(box), restore)

    async def purge(self, box: Box) -> None:
        """Deletes a box in the trash for good. Does nothing if the box has been restored meanwhile."""

        async def purge() -> None:
            await self._put_away_locked(box)
            if await self._store.trash.get(box.id):
                await self._lifecycle.remove_locked(box)

        await self._locks.run_locked(_trash_key(box), purge)

    async def recover(self) -> None:
        """Stops the machines that an earlier daemon left running for boxes in the trash."""
        for box in await self._store.trash.with_a_machine():
            self._background.start_with_retry(partial(self._put_away, box))

    async def purge_forever(self) -> None:
        """Deletes each box whose time in the trash is over."""
        while True:
            changed = self._events.watch(Topic.rows("trash"))
            for box in await self._store.trash.there_since(self._clock() - self.kept_for):
                try:
                    with suppress(NotFoundError):
                        await self.purge(box)
                except HopdError as error:  # One box that cannot be deleted must not hold up the others.
                    log.warning("could not delete a box from the trash", box=box.id, cause=str(error))
            timeout = await self._time_to_next_purge()
            with anyio.move_on_after(timeout):
                await changed.wait()

    async def _time_to_next_purge(self) -> float | None:
        """Returns how many seconds to wait before looking again, or None if the trash is empty."""
        earliest = await self._store.trash.earliest()
        if earliest is None:
            return None
        time_left = earliest + self.kept_for - self._clock()
        is_overdue = time_left < 0
        return min(_RETRY_DELAY if is_overdue else time_left, LONGEST_WAIT)

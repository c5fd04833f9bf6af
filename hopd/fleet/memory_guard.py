"""Suspends VMs when the host runs out of memory, before its kernel kills one.

Boxes' sizes may add up to more than the host has (--overcommit), so this happens when many fill theirs at once.
"""

from contextlib import suppress
from dataclasses import dataclass

import anyio
import structlog

from hopd.errors import NotFoundError
from hopd.fleet.boxes import Boxes
from hopd.fleet.changes import SCHEDULE
from hopd.host_memory import spare_memory
from hopd.store.records import NOBODY, Box

log = structlog.get_logger()

_POLL_INTERVAL = 0.5
_WHY = "until the host has memory for it"


@dataclass
class MemoryGuard:
    boxes: Boxes

    async def watch_forever(self) -> None:
        machines = self.boxes.machines
        while machines.keeps_memory and not machines.cluster:
            await anyio.sleep(_POLL_INTERVAL)
            while spare_memory() < 0 and (await machines.capacity.evict_one() or await self._suspend_newest()):
                pass

    async def _suspend_newest(self) -> bool:
        """The boxes that started first go on, so that they finish and free their memory."""
        running = [it.box for it in self.boxes.machines.attendants.values() if it.box.user_id != NOBODY and it.link]
        if not running:
            return False
        log.warning("the host is out of memory, so a working box is suspended", box=running[-1].id)
        with suppress(NotFoundError):
            await self.boxes.with_lock(running[-1], self._suspend_until_there_is_room)
        return True

    async def _suspend_until_there_is_room(self, box: Box) -> None:
        await self.boxes.database.update(Box, "id = ?", box.id, wake=True, message=f"suspended {_WHY}")
        await self.boxes.machines.suspend(box, _WHY)
        self.boxes.changes.announce(SCHEDULE)

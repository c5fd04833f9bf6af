"""Suspends VMs when the host runs out of memory, before its kernel kills one.

Boxes' sizes may add up to more than the host has (--overcommit), so this happens when many fill theirs at once.
"""

from contextlib import suppress
from dataclasses import dataclass

import anyio
import structlog

from hopd.core.errors import NotFoundError
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.store.records import Box
from hopd.system.memory import spare_memory

log = structlog.get_logger()

_POLL_INTERVAL = 0.5


@dataclass
class MemoryGuard:
    _machines: Machines
    _capacity: Capacity
    _placement: Placement
    _lifecycle: BoxLifecycle

    async def watch_forever(self) -> None:
        if not (self._machines.keeps_memory and self._placement.uses_host_memory):
            return
        while True:
            await anyio.sleep(_POLL_INTERVAL)
            while spare_memory() < 0:
                freed_some = await self._capacity.evict_one() or await self._suspend_newest()
                if not freed_some:
                    break

    async def _suspend_newest(self) -> bool:
        """Suspends the box that started last, and returns whether there was one.

        The boxes that started first go on, so that they finish and free their memory.
        """
        linked = [box for box in self._machines.users_boxes() if self._machines.of(box).link]
        if not linked:
            return False
        newest = linked[-1]
        log.warning("the host is out of memory, so a working box is suspended", box=newest.id)
        with suppress(NotFoundError):
            await self._lifecycle.with_lock(newest, self._suspend_until_there_is_room)
        return True

    async def _suspend_until_there_is_room(self, box: Box) -> None:
        await self._lifecycle.suspend_locked(box, "until the host has memory for it", wake=True)

"""Removes, suspends and wakes boxes when their records say so. The records outlast any client or daemon."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError
from hopd.drivers import OutOfReachError
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.trash import Trash
from hopd.fleet.machines.capacity import Capacity
from hopd.store.queries import Store
from hopd.store.records import Box

log = structlog.get_logger()

_RETRY_DELAY = 5


@dataclass
class Scheduler:
    _store: Store
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _trash: Trash
    _events: Events
    _background: Background
    _clock: Clock

    def __post_init__(self) -> None:
        self._under_way: set[tuple[str, str]] = set()
        """The box's id and the action's name, for each action that has been started and has not ended."""

    async def run_forever(self) -> None:
        boxes = self._store.boxes
        with_lock = self._lifecycle.with_lock
        while True:
            changed = self._events.watch(Topic.schedule())
            now = self._clock()
            for box in await boxes.due_for_deletion(now):
                self._start(box, "remove", self._remove)
            for box in await boxes.due_for_suspension(now):
                self._start(box, "suspend", partial(with_lock, work=self._suspend_if_due))
            for box in await boxes.due_to_wake():
                self._start(box, "wake", partial(with_lock, work=self._wake_if_due))
            soonest = await boxes.next_deadline(now)
            timeout = None if soonest is None else min(soonest - self._clock(), LONGEST_WAIT)
            with anyio.move_on_after(timeout):
                await changed.wait()

    def _start(self, box: Box, action: str, work: Callable[[Box], Awaitable[None]]) -> None:
        """Starts the work in the background, unless that action is under way for the box or the daemon is stopping."""
        key = (box.id, action)

        async def attempt() -> None:
            try:
                with suppress(NotFoundError):
                    await work(box)
            except OutOfReachError:  # A lost node is logged once, elsewhere, and may be away for days.
                await anyio.sleep(_RETRY_DELAY)
            except HopdError as error:
                log.warning(f"could not {action} a box; trying again", box=box.id, cause=str(error))
                await anyio.sleep(_RETRY_DELAY)
            finally:
                self._under_way.remove(key)
            self._events.publish(Topic.schedule())

        if key not in self._under_way and not self._capacity.closed:
            self._under_way.add(key)
            self._background.start(attempt)

    async def _remove(self, box: Box) -> None:
        """Moves the box to the trash, unless it is a sandbox or is half deleted already.

        A sandbox is deleted for good, since E2B's API promises that it is gone at the end of its time.
        """
        if box.sandbox or box.removing:
            await self._lifecycle.remove(box)
        else:
            await self._trash.put([box])

    async def _wake_if_due(self, box: Box) -> None:
        if box.wake:  # The end of its --ttl may have cleared this while the lock was awaited.
            await self._lifecycle.start_locked(box)

    async def _suspend_if_due(self, box: Box) -> None:
        if box.suspend_at is not None and box.suspend_at <= self._clock():
            await self._lifecycle.suspend_locked(box, "at the end of its --ttl")
            await self._store.boxes.clear_suspension(box.id, box.suspend_at)

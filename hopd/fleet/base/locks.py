"""Locks by key, so that one thing at a time happens to a box or a snapshot."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

from hopd.core.concurrency import Background
from hopd.store.records import Box

T = TypeVar("T")


def box_key(box: Box) -> Hashable:
    """Returns the key of the box's lock. It has the name, not the id, so that the lock also covers making the box."""
    return box.user_id, box.name


class Locks:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()

    def lock(self, key: Hashable) -> anyio.Lock:
        return self._locks.setdefault(key, anyio.Lock(fast_acquire=True))

    async def run_locked(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` while holding the key's lock.

        The work goes on to its end even if the caller is cancelled, as when its client disconnects.
        """

        async def locked() -> T:
            async with self.lock(key):
                return await work()

        return await self._background.run_to_completion(locked)

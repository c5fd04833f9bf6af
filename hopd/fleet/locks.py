"""One thing at a time happens to a box or a snapshot, and it goes on to its end even if its client leaves."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

from hopd.store.records import Box
from hopd.tasks import Background

T = TypeVar("T")


def key_of(box: Box) -> Hashable:
    return box.user_id, box.name


class Locks:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()

    def lock(self, key: Hashable) -> anyio.Lock:
        return self._locks.setdefault(key, anyio.Lock(fast_acquire=True))

    async def holding(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        async def locked() -> T:
            async with self.lock(key):
                return await work()

        return await self._background.finish(locked)

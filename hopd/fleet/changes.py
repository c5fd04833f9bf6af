"""Lets readers wait for a change instead of polling."""

import asyncio
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

SCHEDULE = "schedule"
"""The topic for anything that may have made a box due to wake, sleep or go."""
ANYTHING = "anything"
"""Announced with every other topic, and at every write to the database."""


class Changes:
    def __init__(self) -> None:
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def watch(self, topic: str) -> asyncio.Event:
        """Set at the topic's next change. Take it before reading, so that none can slip between."""
        return self._events.setdefault(topic, asyncio.Event())

    async def glances(self, pause: float = 0.05) -> AsyncIterator[None]:
        """Yields at once, and then after any change at all, but no more often than `pause` allows."""
        while True:
            changed = self.watch(ANYTHING)
            yield
            await changed.wait()
            await asyncio.sleep(pause)

    def announce(self, *topics: str) -> None:
        for topic in (*topics, ANYTHING):
            if event := self._events.pop(topic, None):
                event.set()

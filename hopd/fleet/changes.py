"""Lets readers wait for a change instead of polling."""

import asyncio
from weakref import WeakValueDictionary

SCHEDULE = "schedule"
"""The topic for anything that may have made a box due to wake, sleep or go."""


class Changes:
    def __init__(self) -> None:
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def watch(self, topic: str) -> asyncio.Event:
        """Set at the topic's next change. Take it before reading, so that none can slip between."""
        return self._events.setdefault(topic, asyncio.Event())

    def announce(self, *topics: str) -> None:
        for topic in topics:
            if event := self._events.pop(topic, None):
                event.set()

"""Lets an asyncio task wait for a change instead of polling. A topic names what changed, so only its watchers wake."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from hopd.store import changes


class Topic(NamedTuple):
    kind: str
    key: str | int | None = None

    @classmethod
    def rows(cls, table: str, owner: str | int | None = None) -> "Topic":
        """Returns the topic for writes to a table. `owner`, a box's id or a user's, narrows it to their rows."""
        return cls(table, owner)

    @classmethod
    def box(cls, box_id: str) -> "Topic":
        """Returns the topic for writes to any record of the box."""
        return cls("box", box_id)

    @classmethod
    def user(cls, user_id: int) -> "Topic":
        """Returns the topic for writes to any record of the user, or of one of their boxes."""
        return cls("user", user_id)

    @classmethod
    def schedule(cls, box_id: str | None = None) -> "Topic":
        """Returns the topic for when a box's state or deadlines change, or it is marked to wake or to be removed."""
        return cls(changes.SCHEDULE, box_id)

    @classmethod
    def machine(cls, box_id: str) -> "Topic":
        """Returns the topic for when the box's machine starts, gets a link or ends."""
        return cls("machine", box_id)

    @classmethod
    def run(cls, run_id: str) -> "Topic":
        """Returns the topic for when the run is launched, prints something or ends."""
        return cls("run", run_id)

    @classmethod
    def output(cls, box_id: str) -> "Topic":
        """Returns the topic for when any run of the box prints something."""
        return cls("output", box_id)

    @classmethod
    def credentials(cls, user_id: int | None = None) -> list["Topic"]:
        """Returns the topics for all writes that can revoke a credential of the user, or of anyone if None."""
        return [cls.rows(table, user_id) for table in ("users", "keys", "tokens", "logins")]


NODES = Topic("nodes")
"""The topic for when a cluster's node is lost, or comes back."""


class Watch(asyncio.Event):
    """An event that is set at the next change to any of its topics."""

    lists: "list[WeakKeyDictionary[Watch, None]]"
    """The list of watches for each of its topics.

    These are the only strong references to those lists, so a topic that nobody watches takes no memory.
    """


class ChangedBoxes:
    """Gathers the ids of one user's boxes whose records are written, until its holder takes them."""

    def __init__(self, user_id: int) -> None:
        self.user_id = user_id
        self._ids: set[str] = set()
        self._is_complete = True
        self._has_news = asyncio.Event()

    def note(self, box_id: str | None) -> None:
        """Notes a write to that box, or with None a write to boxes that are not known."""
        if box_id is None:
            self._is_complete = False
        else:
            self._ids.add(box_id)
        self._has_news.set()

    async def wait(self) -> None:
        await self._has_news.wait()

    def take(self) -> tuple[set[str], bool]:
        """Returns the ids since the last call, and whether they are all of the boxes that changed."""
        taken = self._ids, self._is_complete
        self._ids = set()
        self._is_complete = True
        self._has_news.clear()
        return taken


class Events:
    def __init__(self) -> None:
        self._collectors: WeakSet[ChangedBoxes] = WeakSet()
        self._watches: WeakValueDictionary[Topic, WeakKeyDictionary[Watch, None]] = WeakValueDictionary()

    def watch(self, *topics: Topic) -> Watch:
        """Returns an event that is set at the next change to any of the topics.

        Call this before reading the state that the topics cover, so that a change just after the read is not missed.
        """
        watch = Watch()
        watch.lists = [self._watches.setdefault(topic, WeakKeyDictionary()) for topic in topics]
        for watches in watch.lists:
            watches[watch] = None
        return watch

    async def follow(self, *topics: Topic, pause: float = 0) -> AsyncIterator[None]:
        """Yields at once, and then after each change. Changes within `pause` of one another count as one."""
        while True:
            changed = self.watch(*topics)
            yield
            await changed.wait()
            await asyncio.sleep(pause)

    def collect_changed_boxes(self, user_id: int) -> ChangedBoxes:
        """Returns a collector that is fed for as long as the caller holds it."""
        collector = ChangedBoxes(user_id)
        self._collectors.add(collector)
        return collector

    def publish(self, *topics: Topic) -> None:
        for topic in topics:
            for watch in self._watches.pop(topic, None) or ():
                watch.set()

    def publish_writes(self, writes: Iterable[changes.Change]) -> None:
        """Publishes each write to the store under the topics of its table, its box and its user."""
        for table, box_id, user_id in writes:
            self.publish(Topic.rows(table))
            if box_id is not None:
                self.publish(Topic.rows(table, box_id), Topic.box(box_id))
            if user_id is not None:
                self.publish(Topic.rows(table, user_id), Topic.user(user_id))
            for collector in self._collectors:
                if box_id is not None and collector.user_id == user_id:
                    collector.note(box_id)

    def publish_everything(self) -> None:
        """Wakes every watcher. This follows a write by another process, since SQLite does not say what that changed."""
        self.publish(*self._watches)
        for collector in self._collectors:
            collector.note(None)

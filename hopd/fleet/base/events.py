"""Lets a task wait for a change instead of polling. A topic names what changed, so only its watchers wake."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from hopd.store import changes


class Topic(NamedTuple):
    kind: str
    key: str | int | None = None

    @classmethod
    def rows(cls, table: str, owner: str | int | None = None) -> "Topic":
        """A write to that table: to any row, or to those of one box's id or one user's."""
        return cls(table, owner)

    @classmethod
    def box(cls, box_id: str) -> "Topic":
        """A write to any record of the box."""
        return cls("box", box_id)

    @classmethod
    def user(cls, user_id: int) -> "Topic":
        """A write to any record of the user, or of one of their boxes."""
        return cls("user", user_id)

    @classmethod
    def schedule(cls, box_id: str | None = None) -> "Topic":
        """A change of a box's state or deadlines, or its being marked to wake or to be removed."""
        return cls(changes.SCHEDULE, box_id)

    @classmethod
    def machine(cls, box_id: str) -> "Topic":
        """The box's machine starting, getting a link or ending."""
        return cls("machine", box_id)

    @classmethod
    def run(cls, run_id: str) -> "Topic":
        """The run being launched, printing something or ending."""
        return cls("run", run_id)

    @classmethod
    def output(cls, box_id: str) -> "Topic":
        """Any run of the box printing something."""
        return cls("output", box_id)

    @classmethod
    def credentials(cls, user_id: int | None = None) -> list["Topic"]:
        """Whatever may have revoked a credential of the user, or of anyone."""
        return [cls.rows(table, user_id) for table in ("users", "keys", "tokens", "logins")]


NODES = Topic("nodes")
"""A cluster's node being lost, or coming back."""


class Watch(asyncio.Event):
    """Set at the next change to any of its topics."""

    lists: "list[WeakKeyDictionary[Watch, None]]"
    """Its topics' lists of watches. Nothing else keeps them alive, so a topic that nobody watches takes no memory."""


class Events:
    def __init__(self) -> None:
        self._watches: WeakValueDictionary[Topic, WeakKeyDictionary[Watch, None]] = WeakValueDictionary()

    def watch(self, *topics: Topic) -> Watch:
        """Call this before reading what the topics are about, so that no change can come between unseen."""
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

    def publish(self, *topics: Topic) -> None:
        for topic in topics:
            for watch in self._watches.pop(topic, None) or ():
                watch.set()

    def publish_writes(self, writes: Iterable[changes.Change]) -> None:
        for table, box_id, user_id in writes:
            self.publish(Topic.rows(table))
            if box_id is not None:
                self.publish(Topic.rows(table, box_id), Topic.box(box_id))
            if user_id is not None:
                self.publish(Topic.rows(table, user_id), Topic.user(user_id))

    def publish_everything(self) -> None:
        """For a write by another process, since SQLite does not say what that changed."""
        self.publish(*self._watches)

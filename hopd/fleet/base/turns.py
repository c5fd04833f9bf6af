"""Shares something scarce between users, so that one user's long queue does not hold up another's single task."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio


class Rota:
    """Remembers the order in which users have had their last turns."""

    def __init__(self) -> None:
        self._last_turns: dict[int, int] = {}
        self._count = itertools.count(1)

    def note_turn(self, user_id: int) -> None:
        self._last_turns[user_id] = next(self._count)

    def last_turn_of(self, user_id: int) -> int:
        """Returns a number that is lower for a user who has waited longer, and 0 for one who has had no turn."""
        return self._last_turns.get(user_id, 0)

    @property
    def users(self) -> list[int]:
        """The users who have had a turn. The one whose last was longest ago comes first."""
        return sorted(self._last_turns, key=self.last_turn_of)


@dataclass(eq=False)
class _Waiter:
    user_id: int
    has_a_slot: anyio.Event = field(default_factory=anyio.Event)


class Slots:
    """A semaphore whose waiters take turns by user. One user's are served in their order of arrival."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._rota = Rota()
        self._waiting: list[_Waiter] = []

    @asynccontextmanager
    async def one_for(self, user_id: int) -> AsyncIterator[None]:
        waiter = _Waiter(user_id)
        self._waiting.append(waiter)
        self._hand_out()
        try:
            await waiter.has_a_slot.wait()
            yield
        finally:
            if waiter.has_a_slot.is_set():
                self._free += 1
                self._hand_out()
            else:
                self._waiting.remove(waiter)

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            waiter = min(self._waiting, key=lambda waiter: self._rota.last_turn_of(waiter.user_id))
            self._waiting.remove(waiter)
            self._rota.note_turn(waiter.user_id)
            self._free -= 1
            waiter.has_a_slot.set()

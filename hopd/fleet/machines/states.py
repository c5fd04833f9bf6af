"""The states that a box's machine moves through, and the one writer of a box's `state`."""

from dataclasses import dataclass
from functools import partial

from hopd.api.vocabulary import State
from hopd.core.concurrency import Background
from hopd.core.errors import DiskFullError
from hopd.store.queries import Store
from hopd.store.records import Box

TRANSITIONS: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.STARTING, State.ARCHIVED}),
    State.OFF: frozenset({State.STARTING, State.ARCHIVED}),
    State.ARCHIVED: frozenset({State.QUEUED}),
    State.STARTING: frozenset({State.RUNNING, State.SUSPENDED, State.OFF}),
    State.RUNNING: frozenset({State.SUSPENDED, State.OFF}),
    State.SUSPENDED: frozenset({State.STARTING, State.ARCHIVED}),
}


def states_before(state: State) -> list[State]:
    """Returns the states from which a box may move to this one."""
    return [before for before, after in TRANSITIONS.items() if state in after]


@dataclass
class BoxStates:
    _store: Store
    _background: Background

    def __post_init__(self) -> None:
        self._unrecorded: dict[str, tuple[State, str]] = {}
        """The new state and its reason, by box id, for each machine whose end has not been written yet."""

    async def move(self, box: Box, state: State) -> None:
        """Writes the box's new state, or does nothing if TRANSITIONS does not allow the move."""
        if box.id in self._unrecorded:
            await self._record_end(box)
        await self._write(box, state, "")

    async def machine_ended(self, box: Box, state: State, reason: str) -> None:
        """Records that the box's machine has ended. If the disk is full, the write is retried until it succeeds."""
        self._unrecorded[box.id] = state, reason
        try:
            await self._record_end(box)
        except DiskFullError:
            self._background.start_with_retry(partial(self._record_end, box))

    async def _record_end(self, box: Box) -> None:
        async with self._store.transaction():
            if box.id in self._unrecorded:
                state, reason = self._unrecorded[box.id]
                await self._write(box, state, reason)
        self._unrecorded.pop(box.id, None)

    async def _write(self, box: Box, state: State, off_reason: str) -> None:
        await self._store.boxes.set_state(box.id, states_before(state), state, off_reason)

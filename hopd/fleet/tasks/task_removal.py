"""What becomes of a task when its box is removed, and when the box is restored from the trash."""

from dataclasses import dataclass

from hopd.api.vocabulary import State, Status
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.machines.manager import Machines
from hopd.fleet.saves.history import History
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Phase

_REMOVED = "the box was removed"


@dataclass
class TaskRemoval:
    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _clock: Clock

    def __post_init__(self) -> None:
        self._started_at = self._clock()

    async def recover(self) -> None:
        """Archives each box whose disk a retry had given up when the last daemon ended."""
        for box in await self._store.delegations.boxes_given_up():
            await self._machines.archive(box)

    async def remove_unwatched(self) -> None:
        """Removes the boxes that were preparing a project for a caller who left with the last daemon."""
        for box in await self._store.delegations.preparing_boxes():
            errand = await self._store.delegations.errand(box.id)
            if errand and errand.outcome in (None, Status.DONE) and box.created_at < self._started_at:
                await self._lifecycle.remove(box)

    async def before_trashing(self, box: Box) -> None:
        """Ends the errand where it stands. Whatever it had not saved stays on the disk."""
        delegation = await self._store.delegations.of(box.id)
        now = self._clock()
        if delegation is None or delegation.errand.phase is Phase.FINISHED:
            return
        if delegation.errand.reviewer:  # The task itself has ended, and keeps its outcome.
            await self._store.delegations.update_errand(delegation.errand, **delegation.as_a_review_ends(now))
            return
        if delegation.attempt.outcome is None:
            await self._store.delegations.end_attempt(delegation.attempt, Status.CANCELLED, _REMOVED, now)
        ending = {"phase": Phase.FINISHED, "outcome": Status.CANCELLED, "reason": _REMOVED, "ended_at": now}
        await self._store.delegations.update_errand(delegation.errand, cancelled=True, **ending)

    async def after_trashing(self, box: Box) -> None:
        """Archives the box if it was being rebuilt, since a half-built machine is never kept."""
        if await self._store.delegations.is_rebuilding(box.id):
            await self._machines.archive(box)

    async def after_restoring(self, box: Box) -> None:
        """Begins an errand that saves an attempt whose box was removed before its save. That errand goes no further."""
        # The request may have been sent again meanwhile, and its key then belongs to the newer box.
        await self._store.delegations.forget_idempotency_key(box.id)
        delegation = await self._store.delegations.of(box.id)
        if delegation is None or box.state is State.ARCHIVED:
            return
        history = await History.read(self._store, box)
        if history.work_of(delegation.attempt) and not history.save_of(delegation.attempt):
            await self._store.delegations.begin_errand(
                delegation.errand.followed_by(phase=Phase.SAVING, cancelled=True)
            )
        elif delegation.attempt.is_planning and delegation.errand.outcome is Status.DONE:
            # The removal withdrew the question about the plan, and the end of an errand asks it again.
            await self._store.delegations.begin_errand(delegation.errand.followed_by(phase=Phase.CLOSING))

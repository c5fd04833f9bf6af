"""Stops a box's work, whether that is a run, a delegation or a turn, and its children's with it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from hopd.core.concurrency import Background, task_group
from hopd.core.errors import NotFoundError
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.errands.delegation_queue import DelegationQueue
from hopd.fleet.runs.service import Runs
from hopd.store.queries import Store
from hopd.store.records import Box, Run, Span
from hopd.store.task_records import Phase


@dataclass(frozen=True)
class Stopped:
    """What a stop has ended, and what it has left waiting."""

    runs: list[Run]
    session_id: str | None = None
    turns_waiting: int = 0
    """How many turns still wait in the box's session, which goes on with them."""
    children: list[str] = field(default_factory=list)
    """The names of the box's children that were stopped with it."""

    def notice(self, stop_session: str) -> str:
        """Returns a notice that the session still has turns waiting, or an empty string if it has none.

        `stop_session` is what the caller's door calls the command that ends a session.
        """
        if not self.turns_waiting:
            return ""
        command = f"{stop_session} {self.session_id}"
        if self.turns_waiting == 1:
            return f"the session goes on, with 1 turn waiting; to drop it: {command}"
        return f"the session goes on, with {self.turns_waiting} turns waiting; to drop them: {command}"


@dataclass
class WorkStopper:
    _store: Store
    _runs: Runs
    _queue: DelegationQueue
    _events: Events
    _background: Background

    async def stop(self, box: Box) -> Stopped:
        """Ends the box's runs and its delegation, and its children's. What was done is saved, as at any other end."""
        children = await self.cancel_children(box)
        try:
            stopped = await self._stop_own(box)
        except NotFoundError:
            if not children:
                raise
            stopped = Stopped([])
        # The box may have made more children before it was stopped.
        later_children = await self.cancel_children(box)
        children_by_id = {child.id: child for child in [*children, *later_children]}
        children = list(children_by_id.values())
        await self.stop_all(children)
        return replace(stopped, children=[child.name for child in children])

    async def cancel_children(self, box: Box) -> list[Box]:
        """Marks the work of the box's busy children as stopping, and returns those children.

        The mark is stored, so that any later daemon stops that work too.
        """
        if not box.spawn:
            return []
        store = self._store
        async with store.transaction():
            children = await store.boxes.children(box.id)
            busy = await store.work.busy_among([child.id for child in children])
            for child_id in busy:
                await store.delegations.cancel(child_id)
                await store.runs.mark_stopping(child_id, None)
                await store.boxes.set_wake(child_id, True)
                if session := await store.sessions.active(child_id):
                    await store.sessions.end(session.id, "stopped", f"{box.name} was stopped")
                    current_turn = await store.sessions.next_turn(session.id)
                    await store.sessions.drop_turns(session.id, but=current_turn)
        return [child for child in children if child.id in busy]

    async def before_removal(self, box: Box) -> None:
        """Caps the budgets of the box's children at the box's own, and begins to stop their work.

        It does not wait for the children, since a starting daemon removes boxes before it rejoins runs.
        """
        if box.spawn:
            batch = await self._store.batches.of_box(box.id)
            batch_budget = batch.max_cost if batch else None
            budgets = [budget for budget in (box.max_cost, batch_budget) if budget]
            if budgets:
                # What the box left running in its children would otherwise spend with no limit.
                await self._store.boxes.cap_childrens_budgets(box.id, min(budgets))
        for child in await self.cancel_children(box):
            self._background.start(partial(self._runs.stop, child))

    async def before_trashing(self, box: Box) -> None:
        """Ends the box's session and its children's work, in the transaction that moves it to the trash."""
        await self.before_removal(box)
        await self._store.messages.hold_all(box.id)
        if session := await self._store.sessions.active(box.id):
            await self._store.sessions.end(session.id, "stopped", f"{box.name} was removed")
            await self._store.sessions.drop_turns(session.id)

    async def _stop_own(self, box: Box) -> Stopped:
        """Stops the box's own work, but not its children's. Raises NotFoundError if it has none under way."""
        sessions = self._store.sessions
        session = await sessions.active(box.id)
        turn = None
        pending = 0
        if session:
            turn = await sessions.next_turn(session.id)
            pending = await sessions.count_pending(session.id)
        had_a_delegation = await self._queue.cancel(box)
        runs = await self._runs.stop(box)
        if not runs and not had_a_delegation:
            # A turn that is due has no run while its box wakes, or waits for room.
            if turn is None or not await sessions.drop_turn(turn.session_id, turn.seq):
                raise NotFoundError(f"{box.name} has no run under way", f"to remove the box itself, use rm {box.name}")
            return Stopped(await self._runs.stop(box), turn.session_id, pending - 1)
        stopped_turn = turn if any(run.role == "turn" for run in runs) else None
        await self._wait_until_recorded(box, stopped_turn)
        if stopped_turn:
            pending -= 1
        return Stopped(runs, session.id if session else None, pending if turn else 0)

    async def _wait_until_recorded(self, box: Box, stopped_turn: Span | None) -> None:
        """Waits until the stopped delegation or turn has recorded its end. The status is `working` until then."""
        async for _ in self._events.follow(Topic.box(box.id)):
            errand = await self._store.delegations.errand(box.id)
            if errand and errand.cancelled and errand.phase is not Phase.FINISHED:
                continue
            if stopped_turn and await self._store.sessions.next_turn(stopped_turn.session_id) == stopped_turn:
                continue
            return

    async def stop_all(self, boxes: list[Box]) -> list[Box]:
        """Stops the work of all the boxes, and returns those that were busy.

        All are marked at once, so that no queued one starts in another's place.
        """
        async with self._store.transaction():
            busy = await self._store.work.busy_among([box.id for box in boxes])
            for box_id in busy:
                await self._store.delegations.cancel(box_id)

        async def stop(box: Box) -> None:
            with suppress(NotFoundError):
                await self.stop(box)

        async with task_group() as group:
            for box in boxes:
                if box.id in busy or box.spawn:
                    group.start_soon(stop, box)
        return [box for box in boxes if box.id in busy]

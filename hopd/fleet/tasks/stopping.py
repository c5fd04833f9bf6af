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
from hopd.store.records import Box, Run
from hopd.store.task_records import Phase


@dataclass(frozen=True)
class Stopped:
    runs: list[Run]
    session_id: str | None = None
    turns_waiting: int = 0
    """Those of the box's session, which goes on with them."""
    children: list[str] = field(default_factory=list)
    """The names of those that were stopped with it."""

    def notice(self, stop_session: str) -> str:
        """`stop_session` is what the caller's door calls the command that ends a session."""
        if not self.turns_waiting:
            return ""
        turns, them = ("1 turn", "it") if self.turns_waiting == 1 else (f"{self.turns_waiting} turns", "them")
        return f"the session goes on, with {turns} waiting; to drop {them}: {stop_session} {self.session_id}"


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
        # It may have made more before it was stopped.
        children = list({it.id: it for it in [*children, *await self.cancel_children(box)]}.values())
        await self.stop_all(children)
        return replace(stopped, children=[it.name for it in children])

    async def cancel_children(self, box: Box) -> list[Box]:
        """Records that the work of those which are busy is to stop, so that any later daemon stops it. Returns them."""
        if not box.spawn:
            return []
        store = self._store
        async with store.transaction():
            children = await store.boxes.children(box.id)
            busy = await store.work.busy_among([it.id for it in children])
            for child_id in busy:
                await store.delegations.cancel(child_id)
                await store.runs.mark_stopping(child_id, None)
                await store.boxes.set_wake(child_id, True)
                if session := await store.sessions.active(child_id):
                    await store.sessions.end(session.id, "stopped", f"{box.name} was stopped")
                    await store.sessions.drop_turns(session.id, but=await store.sessions.next_turn(session.id))
        return [it for it in children if it.id in busy]

    async def before_removal(self, box: Box) -> None:
        """It does not wait for the children, since a starting daemon removes boxes before it rejoins runs."""
        batch = await self._store.batches.of_box(box.id) if box.spawn else None
        # What the box left running in its children would otherwise spend with no limit.
        if box.spawn and (limits := [it for it in (box.max_cost, batch and batch.max_cost) if it]):
            await self._store.boxes.cap_childrens_budgets(box.id, min(limits))
        for child in await self.cancel_children(box):
            self._background.start(partial(self._runs.stop, child))

    async def before_trashing(self, box: Box) -> None:
        """Ends the box's session and its children's work, in the transaction that moves it to the trash."""
        await self.before_removal(box)
        if session := await self._store.sessions.active(box.id):
            await self._store.sessions.end(session.id, "stopped", f"{box.name} was removed")
            await self._store.sessions.drop_turns(session.id)

    async def _stop_own(self, box: Box) -> Stopped:
        sessions = self._store.sessions
        session = await sessions.active(box.id)
        turn, pending = (
            (await sessions.next_turn(session.id), await sessions.count_pending(session.id)) if session else (None, 0)
        )
        delegated = await self._queue.cancel(box)
        runs = await self._runs.stop(box)
        if not runs and not delegated:
            # A turn that is due has no run while its box wakes, or waits for room.
            if turn is None or not await sessions.drop_turn(turn.session_id, turn.seq):
                raise NotFoundError(f"{box.name} has no run under way", f"to remove the box itself, use rm {box.name}")
            return Stopped(await self._runs.stop(box), turn.session_id, pending - 1)
        stopped_turn = turn if any(run.role == "turn" for run in runs) else None
        # The status is `working` until the delegation or the turn has recorded its end, so wait for that.
        async for _ in self._events.follow(Topic.box(box.id)):
            errand = await self._store.delegations.errand(box.id)
            closing = errand and errand.cancelled and errand.phase is not Phase.FINISHED
            if not closing and not (stopped_turn and await sessions.next_turn(stopped_turn.session_id) == stopped_turn):
                break
        return Stopped(runs, session.id if session else None, pending - bool(stopped_turn) if turn else 0)

    async def stop_all(self, boxes: list[Box]) -> list[Box]:
        """Returns those that were busy. All are marked at once, so that no queued one starts in another's place."""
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

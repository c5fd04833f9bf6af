"""What an owner does with a box's work, whether that is a run, a delegation or a session."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from hopd.errors import NotFoundError, RefusedError, TimedOutError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.work.delegation_queue import DelegationQueue
from hopd.fleet.work.launch import CONTINUE_PROMPT, SHELL, Launcher, RunRequest
from hopd.fleet.work.rebuilds import Rebuilds
from hopd.fleet.work.runs import Runs
from hopd.fleet.work.saved_work import SavedBranch, SavedWork
from hopd.fleet.work.sessions import Sessions
from hopd.fleet.work.workdir import Workdirs
from hopd.store.queries import Store
from hopd.store.records import Box, Phase, Run, State
from hopd.tasks import Background, task_group

_WAIT_PAUSE = 0.05


@dataclass(frozen=True)
class Stopped:
    runs: list[Run]
    session_id: str | None = None
    turns_waiting: int = 0
    """Those of the box's session, which goes on with them."""
    children: list[str] = field(default_factory=list)
    """The names of those that were stopped with it."""

    @property
    def notice(self) -> str:
        if not self.turns_waiting:
            return ""
        turns, them = ("1 turn", "it") if self.turns_waiting == 1 else (f"{self.turns_waiting} turns", "them")
        return f"the session goes on, with {turns} waiting; to drop {them}: session stop {self.session_id}"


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
        for child in await self.cancel_children(box):
            self._background.start(partial(self._runs.stop, child))

    async def _stop_own(self, box: Box) -> Stopped:
        sessions = self._store.sessions
        session = await sessions.active(box.id)
        turn, pending = (
            (await sessions.next_turn(session.id), await sessions.count_pending(session.id)) if session else (None, 0)
        )
        delegated = await self._queue.cancel(box)
        runs = await self._runs.stop(box)
        if not runs and not delegated:
            hint = f"to remove the box itself, use rm {box.name}"
            if session and turn:
                hint = f"to drop the turns that wait to start: session stop {session.id}"
            raise NotFoundError(f"{box.name} has no run under way", hint)
        stopped_turn = turn if any(run.role == "turn" for run in runs) else None
        # The status is `working` until the delegation or the turn has recorded its end, so wait for that.
        async for _ in self._events.follow(Topic.box(box.id)):
            delegation = await self._store.delegations.of(box.id)
            closing = delegation and delegation.cancelled and delegation.phase is not Phase.FINISHED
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


@dataclass
class Work(Operations):
    _store: Store
    _lifecycle: BoxLifecycle
    _launcher: Launcher
    _runs: Runs
    _sessions: Sessions
    _stopper: WorkStopper
    _workdirs: Workdirs
    _saved: SavedWork
    _rebuilds: Rebuilds
    _typed: TypedText
    _events: Events
    _background: Background

    @operation(Action.FIND)
    def check_can_run(self, who: Principal, box: Box) -> None:
        """Raises RefusedError unless the box, which need not exist yet, has an agent and a credential for it."""
        self._launcher.check_can_run(box)

    @operation(Action.READ)
    async def wait(self, who: Principal, boxes: list[Box], timeout: float | None = None) -> None:
        """Until none of the boxes is busy. One that is removed meanwhile is not. Raises TimedOutError."""
        with anyio.move_on_after(timeout):
            async for _ in self._events.follow(*(Topic.box(box.id) for box in boxes), pause=_WAIT_PAUSE):
                if not await self._store.work.busy_among([box.id for box in boxes]):
                    return
        raise TimedOutError("they are still at work", "wait again")

    @operation(Action.READ)
    async def wait_for_start(self, who: Principal, box: Box) -> None:
        """Until a delegated task has its run, or will never have one."""
        async for _ in self._events.follow(Topic.box(box.id)):
            if not await self._store.delegations.awaits_its_run(box.id):
                return

    @operation(Action.WORK)
    async def stop(self, who: Principal, box: Box) -> Stopped:
        return await self._stopper.stop(box)

    @operation(Action.WORK)
    async def stop_all(self, who: Principal, boxes: list[Box]) -> list[Box]:
        """Returns those that were at work."""
        return await self._stopper.stop_all(boxes)

    @operation(Action.WORK)
    async def continue_run(
        self, who: Principal, box: Box, text: str | None, progress: Progress, fork: str | None = None
    ) -> None:
        """Picks up the conversation of the box's latest agent run. An archived box is rebuilt, from `fork` if given."""
        if box.state is not State.ARCHIVED:
            check_enterable(box)
            if fork:
                raise UsageError(f"{box.name} is not archived, so nothing has to be rebuilt", "leave out --fork")
        prompt, run = text or CONTINUE_PROMPT, await self._store.runs.latest_by_an_agent(box.id, SHELL)
        still_at_work = RefusedError(f"{box.name} is still at work", f"wait {box.name}")
        if run and run.outcome is None:
            raise still_at_work
        if run and run.role == "delegated":  # The latest may have been stopped before it said which it was in.
            run = await self._store.runs.latest_with_a_conversation(box.id, "delegated") or run
        if run is None or run.conversation is None:
            raise NotFoundError(f"{box.name} has no conversation to go on with", "start one with box-guest agent")
        self._launcher.check_can_run(box)
        await self._store.batches.set_stopped(box.id, False)
        if box.state is State.ARCHIVED:
            who.require(Action.CREATE)
            await self._background.run_to_completion(partial(self._rebuilds.queue, who, box, prompt, fork, progress))
        elif run.session_id:
            await self._sessions.send(box, run.session_id, prompt)
        elif run.role == "delegated":
            delegations, stored = self._store.delegations, self._typed.store(box, prompt)
            if not (await delegations.resume_now(box.id, *stored) or await delegations.begin_attempt(box.id, *stored)):
                raise still_at_work
        else:
            async with self._lifecycle.visit(box, progress):
                await self._workdirs.describe(box, run.options.cwd)  # Refuses a folder that is gone.
                key, conversation = secrets.token_hex(12), run.conversation
                await self._runs.start(
                    box, RunRequest(key, prompt, run.options, out=run.out, conversation=conversation)
                )

    @operation(Action.READ)
    def diff(self, who: Principal, box: Box) -> tuple[bytes, bytes]:
        """The patch of the files that git would not ignore, and the patch of those that it would."""
        return self._saved.diff(box)

    @operation(Action.READ)
    async def branch(self, who: Principal, box: Box, folder: str) -> tuple[SavedBranch, bytes]:
        """With its pack."""
        return await self._saved.branch(box, folder)

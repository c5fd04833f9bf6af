"""What an owner does with a box's work, whether that is a run, a delegation or a session."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.errors import NotFoundError, RefusedError, TimedOutError, UnavailableError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.work.launch import CONTINUE_PROMPT, SHELL, Launcher, RunRequest
from hopd.fleet.work.rebuilds import Rebuilds
from hopd.fleet.work.runs import Runs
from hopd.fleet.work.saved_work import SavedBranch, SavedWork
from hopd.fleet.work.sessions import Sessions
from hopd.fleet.work.stopping import Stopped, WorkStopper
from hopd.fleet.work.workdir import Workdirs
from hopd.store.queries import Store
from hopd.store.records import Box, Options, Run, State
from hopd.tasks import Background

_WAIT_PAUSE = 0.05


def _still_at_work(box: Box) -> RefusedError:
    return RefusedError(f"{box.name} is still at work", f"wait {box.name}")


def _check_can_reopen(box: Box, fork: str | None) -> None:
    if box.state is not State.ARCHIVED:
        check_enterable(box)
        if fork:
            raise UsageError(f"{box.name} is not archived, so nothing has to be rebuilt", "leave out --fork")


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
        _check_can_reopen(box, fork)
        prompt, run = text or await self._undelivered_prompt(box) or CONTINUE_PROMPT, await self._run_to_continue(box)
        if run and run.outcome is None:
            raise _still_at_work(box)
        if run and run.role == "delegated":  # The latest may have been stopped before it said which it was in.
            run = await self._store.runs.latest_with_a_conversation(box.id, "delegated") or run
        if run is None or run.conversation is None:
            raise NotFoundError(f"{box.name} has no conversation to go on with", "start one with box-guest agent")
        self._launcher.check_can_run(box)
        if not await self._store.batches.shares_a_budget_beyond(who.boxes, box.id):
            await self._store.batches.set_stopped(box.id, False)
        delegations, stored = self._store.delegations, self._typed.store(box, prompt)
        if box.state is State.ARCHIVED:
            await self._reopen(who, box, partial(delegations.begin_attempt, box.id, *stored), fork, progress)
        elif run.session_id:
            await self._sessions.send(box, run.session_id, prompt)
        elif run.role == "delegated":
            if not await delegations.resume_now(box.id, *stored):
                await self._reopen(who, box, partial(delegations.begin_attempt, box.id, *stored), fork, progress)
        else:
            async with self._lifecycle.visit(box, progress):
                await self._workdirs.describe(box, run.options.cwd)  # Refuses a folder that is gone.
                key, conversation = secrets.token_hex(12), run.conversation
                await self._runs.start(
                    box, RunRequest(key, prompt, run.options, out=run.out, conversation=conversation)
                )

    async def _run_to_continue(self, box: Box) -> Run | None:
        """The latest by an agent. A session that has ended is passed over, if there is an earlier conversation."""
        runs = self._store.runs
        run = await runs.latest_by_an_agent(box.id, SHELL)
        if run and run.session_id and run.outcome and not await self._store.sessions.active(box.id):
            earlier = [await runs.latest_with_a_conversation(box.id, role) for role in ("delegated", "own")]
            return max(filter(None, earlier), key=lambda it: it.number, default=run)
        return run

    async def _undelivered_prompt(self, box: Box) -> str | None:
        """The text of a `continue` that was stopped, or failed, before its run began."""
        it = await self._store.delegations.of(box.id)
        if it is None or it.push_of or await self._store.runs.with_key(box.id, "delegated", f"delegated {it.attempt}"):
            return None
        return self._typed.exact(box, it.prompt, it.sealed_prompt) if it.attempt > 1 else None

    async def _reopen(
        self, who: Principal, box: Box, begin: Callable[[], Awaitable[bool]], fork: str | None, progress: Progress
    ) -> None:
        """`begin` records the delegation's next attempt, unless the last has not finished."""

        async def begin_or_refuse() -> None:
            if not await begin():
                raise _still_at_work(box)

        if box.state is not State.ARCHIVED:
            return await begin_or_refuse()
        who.require(Action.CREATE)
        queue = partial(self._rebuilds.queue, who, box, begin_or_refuse, fork, progress)
        return await self._background.run_to_completion(queue)

    @operation(Action.WORK)
    async def follow_up(self, who: Principal, box: Box, text: str, progress: Progress) -> None:
        """Gives the box's agent more to do: in its session, else in its latest conversation, else in a new session."""
        if session := await self._store.sessions.active(box.id):
            return await self._sessions.send(box, session.id, text)
        run = await self._run_to_continue(box)
        if box.state is State.ARCHIVED or (run and run.role != "turn" and (run.conversation or not run.outcome)):
            return await self.continue_run(who, box, text, progress)
        await self._sessions.start(box, run.options if run else Options(), text)
        return None

    @operation(Action.WORK)
    async def push(self, who: Principal, box: Box, progress: Progress, fork: str | None = None) -> None:
        """Has a finished delegation's work pushed, as it is now. The box does that, so an archived one is rebuilt."""
        _check_can_reopen(box, fork)
        if await self._store.work.is_busy(box.id):
            raise _still_at_work(box)
        it = await self._store.delegations.of(box.id)
        if it is None or it.head_commit is None:
            raise NotFoundError(f"{box.name} has no saved branch", "one is saved when a task in a repository ends")
        if it.has_origin is False and box.state is State.ARCHIVED:
            raise RefusedError("its repository has no remote called origin", f"use git fetch {box.name}@HOST:FOLDER")
        # After a `continue` that never got its run, the work is still that of the attempt before.
        run = await self._store.runs.numbered(box.id, None)
        worked_in = int(run.key.rpartition(" ")[2]) if run and run.role == "delegated" else it.attempt
        await self._reopen(who, box, partial(self._store.delegations.begin_push, box.id, worked_in), fork, progress)

    @operation(Action.READ)
    async def note_fetch(self, who: Principal, box: Box, commit: str) -> None:
        with suppress(UnavailableError):  # A full disk must not keep anyone from their work.
            if (it := await self._store.delegations.of(box.id)) and it.head_commit == commit:
                await self._store.delegations.update(box.id, fetched_commit=commit)

    @operation(Action.READ)
    def diff(self, who: Principal, box: Box) -> tuple[bytes, bytes]:
        """The patch of the files that git would not ignore, and the patch of those that it would."""
        return self._saved.diff(box)

    @operation(Action.READ)
    async def branch(self, who: Principal, box: Box, folder: str) -> tuple[SavedBranch, bytes]:
        """With its pack."""
        return await self._saved.branch(box, folder)

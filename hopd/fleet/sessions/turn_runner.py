"""Takes a session's turns one after another. A turn stays pending until its run has ended, even across a crash."""

from dataclasses import dataclass, replace
from functools import partial

import anyio

from hopd.api.vocabulary import Status
from hopd.core.concurrency import Background, task_group, until
from hopd.core.errors import HopdError
from hopd.drivers import NoRoomError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.runs.launch import RunRequest
from hopd.fleet.runs.run_monitor import LOST
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.status import BAD_OUTCOMES, ending_of_run
from hopd.fleet.runs.workdir import WorkdirError, Workdirs
from hopd.fleet.saves.moved_conversations import AFTER_A_MOVE
from hopd.fleet.sessions.session_log import SessionLog
from hopd.store.queries import Store
from hopd.store.records import Box, Run, Session, Span

_ROOM_RETRY = 2


@dataclass
class TurnRunner:
    _store: Store
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _runs: Runs
    _workdirs: Workdirs
    _log: SessionLog
    _notifier: Notifier
    _typed: TypedText
    _locks: Locks
    _events: Events
    _background: Background

    async def recover(self) -> None:
        for session in await self._store.sessions.with_pending_turns():
            if box := await self._store.boxes.get(session.box_id):
                self.start(box, session)

    def start(self, box: Box, session: Session) -> None:
        self._background.start_with_retry(partial(self._take_turns, box, session))

    async def _take_turns(self, box: Box, session: Session) -> None:
        async with self._locks.lock(("session", box.id)):
            while turn := await self._store.sessions.next_turn(session.id):
                draft = RunRequest(
                    f"{session.id} {turn.seq}",
                    turn.text,
                    session.options,
                    role="turn",
                    session_id=session.id,
                    shown=turn.text,
                )
                try:
                    await self._take_turn(box, session, turn, draft)
                except HopdError as error:
                    if self._capacity.closed or not await self._store.boxes.get(box.id):
                        return
                    await self._fail_turn(box, session, turn, draft, error)

    async def _take_turn(self, box: Box, session: Session, turn: Span, draft: RunRequest) -> None:
        """Starts the turn's run, unless it has been started before, and records its end.

        `draft` is the request as far as it is known without waking the box.
        """
        run = await self._store.runs.with_key(box.id, "turn", draft.key)
        if run is None or not (run.launched or run.outcome):
            request = None
            async with until(partial(self._session_ended, session)):
                request = await self._prepare(box, session, turn, draft)
            if request is None or await self._store.sessions.next_turn(session.id) != turn:
                if run:  # A killed daemon may or may not have launched it.
                    await self._runs.stop(box, run.id)
                await self._store.sessions.finish_turn(turn)
                return
            run = await self._runs.start(box, request)
        await self._log.add_run(session, run.number)
        async with task_group() as group:
            group.start_soon(self._stop_with_session, box, session, run)
            run = await self._runs.ended(box, run)
            group.cancel_scope.cancel()
        # An agent that refuses its options or has lost its conversation would fail every later turn the same way.
        is_fatal = run.exit_code != LOST and (run.conversation is None or run.exit_code == 2)
        await self._finish(box, session, turn, run, ends_session=run.outcome is Status.FAILED and is_fatal)

    async def _session_ended(self, session: Session) -> None:
        """Waits until the session is no longer active."""
        async for _ in self._events.follow(Topic.rows("sessions", session.box_id)):
            current = await self._store.sessions.get(session.id)
            if current is None or current.state != "active":
                return

    async def _stop_with_session(self, box: Box, session: Session, run: Run) -> None:
        await self._session_ended(session)
        await self._runs.stop(box, run.id)

    async def _prepare(self, box: Box, session: Session, turn: Span, draft: RunRequest) -> RunRequest | None:
        """Wakes the box, and returns the completed request, or None if the session or the turn has been stopped."""
        while await self._is_active(session) and await self._store.sessions.next_turn(session.id) == turn:
            try:
                await self._lifecycle.resume(box)
            except NoRoomError:
                await anyio.sleep(_ROOM_RETRY)
                continue
            earlier = await self._store.runs.latest_with_a_conversation(box.id, "turn", session.id)
            workdir = await self._workdirs.describe(box, (earlier or session).options.cwd)
            text = self._typed.exact(box, turn.text, turn.sealed_text)
            return replace(
                draft,
                task=f"{text}\n\n{AFTER_A_MOVE}" if session.moved_conversation and not earlier else text,
                options=session.options.model_copy(update={"cwd": workdir.cwd}),
                notices=[workdir.notice] if workdir.notice else [],
                conversation=earlier.conversation if earlier else session.moved_conversation,
            )
        return None

    async def _is_active(self, session: Session) -> bool:
        current = await self._store.sessions.get(session.id)
        return current is not None and current.state == "active"

    async def _fail_turn(self, box: Box, session: Session, turn: Span, draft: RunRequest, error: HopdError) -> None:
        """Records a turn whose run could not be started."""
        async with self._store.transaction():
            if await self._store.runs.with_key(box.id, "turn", draft.key):
                raise error  # The run did start, and only recording it failed. The turn is taken up again.
            if not await self._is_active(session):
                await self._store.sessions.finish_turn(turn)
                return
            has_begun = await self._store.runs.latest_with_a_conversation(box.id, "turn", session.id)
            run = await self._runs.record_failure(box, draft, error)
            # A session whose folder was never there can do nothing, and would only block the next one.
            ends_session = isinstance(error, WorkdirError) and not has_begun
            await self._finish(box, session, turn, run, ends_session=ends_session)

    async def _finish(self, box: Box, session: Session, turn: Span, run: Run, *, ends_session: bool) -> None:
        sessions = self._store.sessions
        async with self._store.transaction():
            is_active = await self._is_active(session)
            status, message = ending_of_run(run, can_reply=is_active)
            await sessions.finish_turn(turn)
            await self._notifier.notify(box, status, message or run.result or "")
            if status in BAD_OUTCOMES:
                await self._log.add_error(session, message)
            if ends_session:
                await sessions.end(session.id, "failed", run.reason)
                await sessions.drop_turns(session.id)
            await sessions.set_paused(session.id, status is Status.RATE_LIMITED)

"""Conversations with an agent. Each turn is a run that resumes the last, so no process has to live between them."""

import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from hopd.core.errors import NotFoundError, RefusedError, UsageError
from hopd.drivers import NoRoomError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.runs.launch import Launcher
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.moved_conversations import moved_conversation
from hopd.fleet.sessions.session_log import SessionLog
from hopd.fleet.sessions.turn_runner import TurnRunner
from hopd.store.queries import Store
from hopd.store.records import Box, Options, Session

MAX_TURN = 1024 * 1024
MAX_WAITING = 100
_ENDED_KEPT = 100


@dataclass
class Sessions:
    _store: Store
    _lifecycle: BoxLifecycle
    _launcher: Launcher
    _workdirs: Workdirs
    _log: SessionLog
    _turns: TurnRunner
    _typed: TypedText
    _events: Events
    _clock: Clock

    async def start(
        self,
        box: Box,
        options: Options,
        prompt: str | None,
        key: str | None = None,
        *,
        tokens: Collection[str] | None = None,
        session_file: bytes | None = None,
    ) -> Session:
        """Starts a session, with `prompt` as its first turn if given. A repeated `key` returns the same session.

        `tokens` are those of the caller, for their spending caps. They are None if the box itself is the caller.
        """
        check_enterable(box)
        agent = self._launcher.check_can_run(box, options)
        options = self._launcher.settled(box, agent, options)
        if repeated := await self._repeated(box, key):
            return repeated
        if options.cwd:
            with suppress(NoRoomError):  # The first turn then finds out, and ends the session if the folder is bad.
                await self._lifecycle.resume(box)
                await self._workdirs.describe(box, options.cwd)
        session = Session(
            id=f"s{secrets.token_hex(4)}", box_id=box.id, key=key or "", options=options, created_at=self._clock()
        )
        if session_file is not None:
            moved = await moved_conversation(agent, session_file)
            await self._lifecycle.check_not_half_built(box)
            await self._lifecycle.resume(box)
            await self._workdirs.do(box, "unpack", "the conversation could not be put into the box", stdin=moved.tar)
            session = session.model_copy(update={"moved_conversation": moved.id})

        async def add(box: Box) -> Session:
            check_enterable(box)
            async with self._store.transaction():
                if repeated := await self._repeated(box, key):
                    return repeated
                await self._lifecycle.check_not_half_built(box)
                if tokens is not None:
                    await self._store.boxes.count_new_work_against(box.id, tokens)
                await self._store.sessions.add(session, _ENDED_KEPT)
                await self._store.delegations.mark_visited(box.id)
                if prompt is not None:
                    await self._queue(box, session, prompt)
            self._turns.start(box, session)
            return session

        # The box's lock ensures that a delegation which is ending either sees the session or has archived the box.
        return await self._lifecycle.with_lock(box, add)

    async def _repeated(self, box: Box, key: str | None) -> Session | None:
        """Returns the session with that key, if any. Otherwise raises RefusedError if the box has an active session."""
        if repeated := await self._store.sessions.with_key(box.id, key):
            return repeated
        if active := await self._store.sessions.active(box.id):
            raise RefusedError(f"{box.name} already has the session {active.id}", "send to it, or stop it first")
        return None

    async def send(self, box: Box, session_id: str, text: str, tokens: Collection[str]) -> None:
        check_enterable(box)
        async with self._store.transaction():
            if (session := await self._store.sessions.get(session_id)) is None:
                raise NotFoundError("the session's box was removed")
            if session.state != "active":
                message = f"{session.id} has {session.state}"
                if session.reason:
                    message += f": {session.reason}"
                raise RefusedError(message, f"start another: session start {box.name}")
            await self._store.boxes.count_new_work_against(box.id, tokens)
            await self._queue(box, session, text)
            await self._store.delegations.mark_visited(box.id)
            await self._store.sessions.set_paused(session.id, False)
            self._turns.start(box, session)

    async def _queue(self, box: Box, session: Session, text: str) -> None:
        if not text.strip() or len(text) > MAX_TURN:
            raise UsageError("a turn is 1 character to 1 MiB", "write it after the session's id")
        if await self._store.sessions.count_pending(session.id) >= MAX_WAITING:
            raise RefusedError(f"{MAX_WAITING} turns are already waiting", "let the agent catch up")
        await self._log.add_turn(session, self._typed.store(box, text))

    async def stop(self, box: Box, session: Session) -> None:
        """Ends the session, drops its waiting turns, and waits until the `TurnRunner` has stopped the current one."""
        sessions = self._store.sessions
        async with self._store.transaction():
            await sessions.end(session.id, "stopped")
            current_turn = await sessions.next_turn(session.id)
            await sessions.drop_turns(session.id, but=current_turn)
        async for _ in self._events.follow(Topic.rows("spans", box.id), Topic.schedule(box.id)):
            if not await sessions.count_pending(session.id) or not await self._store.boxes.get(box.id):
                return


@dataclass
class SessionService(Operations):
    """The operations on sessions that a door may call."""

    _store: Store
    _sessions: Sessions

    @operation(Action.WORK)
    async def start(
        self, who: Principal, box: Box, options: Options, prompt: str | None, session_file: bytes | None = None
    ) -> Session:
        return await self._sessions.start(box, options, prompt, tokens=who.tokens, session_file=session_file)

    @operation(Action.READ)
    async def find(self, who: Principal, session_id: str) -> tuple[Box, Session]:
        session = await self._store.sessions.find(who.boxes, session_id.lower())
        if session and (box := await self._store.boxes.get(session.box_id)):
            return box, session
        raise NotFoundError(f"there is no session {session_id!r}", "session ls lists them, with their ids")

    @operation(Action.WORK)
    async def send(self, who: Principal, session_id: str, text: str) -> Session:
        box, session = await self.find(who, session_id)
        await self._sessions.send(box, session.id, text, who.tokens)
        return session

    @operation(Action.WORK)
    async def stop(self, who: Principal, session_id: str) -> Session:
        box, session = await self.find(who, session_id)
        await self._sessions.stop(box, session)
        return session

    @operation(Action.WORK)
    async def cancel_turn(self, who: Principal, session_id: str, seq: int) -> Session:
        """Drops a turn that is waiting. The turn that is being taken has to be stopped instead."""
        _, session = await self.find(who, session_id)
        sessions = self._store.sessions
        async with self._store.transaction():
            current = await sessions.next_turn(session.id)
            is_being_taken = current is not None and current.seq == seq
            if is_being_taken or not await sessions.drop_turn(session.id, seq):
                raise RefusedError("that turn is no longer waiting", "stop the run, if it has begun")
        return session

"""Conversations with an agent. Each turn is a run that resumes the last, so no process has to live between them."""

import secrets
from dataclasses import dataclass
from functools import partial

from hopd.errors import HopdError, NotFoundError, RefusedError, UsageError
from hopd.fleet.boxes import Boxes, check_enterable
from hopd.fleet.folders import Folders
from hopd.fleet.recorder import LOST
from hopd.fleet.runs import RunRequest, Runs
from hopd.fleet.session_log import SessionLog
from hopd.store.records import Box, Options, Run, Session, Span, Status, User

MAX_TURN = 1024 * 1024
MAX_WAITING = 100
_OWNED = "box_id IN (SELECT id FROM boxes WHERE user_id = ? AND NOT removing)"
_NEXT = "session_id = ? AND pending ORDER BY seq"
_NOT_PAUSED = "NOT (SELECT paused FROM sessions WHERE id = session_id)"
_ENDED_KEPT = 100


@dataclass
class Sessions:
    boxes: Boxes
    runs: Runs
    folders: Folders

    def __post_init__(self) -> None:
        self._database = self.boxes.database
        self.at_work: set[str] = set()
        """The boxes whose sessions have a turn to see to."""

    def log(self, session: Session) -> SessionLog:
        return SessionLog(self._database, self.boxes.layout, session)

    async def of(self, user: User) -> list[Session]:
        return await self._database.select(Session, f"{_OWNED} ORDER BY created_at", user.id)

    async def in_box(self, box: Box) -> list[Session]:
        """The latest first."""
        return await self._database.select(Session, "box_id = ? ORDER BY created_at DESC", box.id)

    async def find(self, user: User, session_id: str) -> Session:
        if session := await self._database.first(Session, f"id = ? AND {_OWNED}", session_id.lower(), user.id):
            return session
        raise NotFoundError(f"there is no session {session_id!r}", "session ls lists them, with their ids")

    async def box_of(self, session: Session) -> Box:
        if box := await self._database.first(Box, "id = ?", session.box_id):
            return box
        raise NotFoundError("the session's box was removed")

    async def start(self, box: Box, options: Options, prompt: str | None, key: str | None = None) -> Session:
        """The same key again gives the same session."""
        check_enterable(box)
        self.runs.check_can_run(box)
        async with self._database.transaction():
            if repeated := await self._database.first(Session, "box_id = ? AND key = ?", box.id, key):
                return repeated
            if active := await self._database.first(Session, "box_id = ? AND state = 'active'", box.id):
                raise RefusedError(f"{box.name} already has the session {active.id}", "send to it, or stop it first")
            old = "id IN (SELECT id FROM sessions WHERE box_id = ? ORDER BY created_at DESC LIMIT -1 OFFSET ?)"
            await self._database.delete(Session, old, box.id, _ENDED_KEPT)
            session = Session(id=f"s{secrets.token_hex(4)}", box_id=box.id, key=key or "", options=options)
            await self._database.insert(session)
            if prompt is not None:
                await self._queue(box, session, prompt)
        self._see_to(box, session)
        return session

    async def send(self, session: Session, text: str) -> None:
        box = await self.box_of(session)
        check_enterable(box)
        async with self._database.transaction():
            (session,) = await self._database.select(Session, "id = ?", session.id)
            if session.state != "active":
                raise RefusedError(
                    f"{session.id} has {session.state}{session.reason and f': {session.reason}'}",
                    f"start another: session start {box.name}",
                )
            await self._queue(box, session, text)
            await self._database.update(Session, "id = ?", session.id, paused=False)
        self._see_to(box, session)

    async def _queue(self, box: Box, session: Session, text: str) -> None:
        if not text.strip() or len(text) > MAX_TURN:
            raise UsageError("a turn is 1 character to 1 MiB", "write it after the session's id")
        if len(await self._database.rows(f"SELECT 1 FROM spans WHERE {_NEXT}", session.id)) >= MAX_WAITING:
            raise RefusedError(f"{MAX_WAITING} turns are already waiting", "let the agent catch up")
        await self.log(session).add("user", self.runs.secrets.redactor(box.user_id).text(text))

    async def stop(self, session: Session) -> None:
        await self._end(session, "stopped")
        box = await self.box_of(session)
        for run in await self._database.select(Run, "session_id = ? AND outcome IS NULL", session.id):
            await self.runs.stop(box, run.id)

    async def _end(self, session: Session, state: str, reason: str = "") -> None:
        async with self._database.transaction():
            await self._database.update(Session, "id = ? AND state = 'active'", session.id, state=state, reason=reason)
            await self._database.update(Span, "session_id = ? AND pending", session.id, pending=False)

    async def recover(self) -> None:
        for session in await self._database.select(Session, "id IN (SELECT session_id FROM spans WHERE pending)"):
            self._see_to(await self.box_of(session), session)

    def _see_to(self, box: Box, session: Session) -> None:
        self.boxes.machines.background.keep_going(partial(self._take_turns, box, session))

    async def _take_turns(self, box: Box, session: Session) -> None:
        async with self.boxes.locks.lock(("session", box.id)):
            self.at_work.add(box.id)
            try:
                while turn := await self._database.first(Span, f"{_NOT_PAUSED} AND {_NEXT}", session.id):
                    if not await self._take_turn(box, session, turn):
                        break
            finally:
                self.at_work.discard(box.id)
                self.boxes.changes.announce(session.id)

    async def _take_turn(self, box: Box, session: Session, turn: Span) -> bool:
        """Returns whether to go on to the next."""
        try:
            run = await self._start_turn(box, session, turn)
            await self.log(session).add("run", run_number=run.number)
            if not await self._database.first(Session, "id = ? AND state = 'active'", session.id):
                await self.runs.stop(box, run.id)
            run = await self.runs.ended(box, run)
        except HopdError as error:
            if self.boxes.machines.capacity.closed or not await self._database.first(
                Box, "id = ? AND NOT removing", box.id
            ):
                return False
            await self._conclude(box, session, turn, Status.FAILED, str(error))
            return True
        question = _closing_question(run.result or "") if run.outcome is Status.DONE else None
        async with self._database.transaction():
            status = Status.NEEDS_YOU if question else run.outcome or Status.FAILED
            await self._conclude(box, session, turn, status, question or run.reason, run.result or "")
            # The agent refused its options, or has lost the conversation. Every later turn would fail the same way.
            if (
                run.outcome is Status.FAILED
                and run.exit_code != LOST
                and (run.conversation is None or run.exit_code == 2)
            ):
                await self._end(session, "failed", run.reason)
            await self._database.update(Session, "id = ?", session.id, paused=run.outcome is Status.RATE_LIMITED)
        return True

    async def _start_turn(self, box: Box, session: Session, turn: Span) -> Run:
        key = f"{session.id} {turn.seq}"
        if begun := await self._database.first(Run, "session_id = ? AND key = ? AND launched", session.id, key):
            return begun
        await self.boxes.resume_when_there_is_room(box)
        earlier = await self._database.first(
            Run, "session_id = ? AND conversation IS NOT NULL ORDER BY number DESC", session.id
        )
        folder = await self.folders.describe(box, (earlier or session).options.cwd)
        request = RunRequest(
            key,
            self.runs.secrets.unmask(box, turn.text),
            session.options.model_copy(update={"cwd": folder.cwd}),
            folder.instructions,
            role="turn",
            session_id=session.id,
            conversation=earlier.conversation if earlier else None,
        )
        return await self.runs.start(box, request)

    async def _conclude(
        self, box: Box, session: Session, turn: Span, status: Status, message: str, reply: str = ""
    ) -> None:
        async with self._database.transaction():
            await self._database.update(
                Span, "session_id = ? AND seq = ? AND pending", session.id, turn.seq, pending=False
            )
            await self._database.update(Box, "id = ?", box.id, status=status, message=message)
            await self.runs.asks.notices.tell(box, status, message or reply)
            if status not in (Status.DONE, Status.NEEDS_YOU):
                await self.log(session).add("error", message)


def _closing_question(result: str) -> str | None:
    """The last line that asks something, if only a list of choices follows it."""
    for line in reversed(result.strip().splitlines()[-20:]):
        words = line.strip()
        if words.rstrip("*_`\"')").endswith(("?", "\uff1f")):
            return words[:500]
        if words and not (words[0] in "-*•" or words[0].isdigit()):
            break
    return None

"""Sessions, and the spans of their logs."""

from hopd.store.queries.base import BoxFilter, Queries
from hopd.store.records import Session, Span

_DROPPED = {"pending": False, "dropped": True, "sealed_text": None}


class SessionQueries(Queries):
    async def get(self, session_id: str) -> Session | None:
        return await self._db.first(Session, "id = ?", session_id)

    async def find(self, visible: BoxFilter, session_id: str) -> Session | None:
        return await self._db.first(Session, f"id = ? AND {visible.in_box}", session_id, *visible.values)

    async def matching(self, visible: BoxFilter) -> list[Session]:
        """Returns the sessions of the boxes that the filter selects, oldest first."""
        return await self._db.select(Session, f"{visible.in_box} ORDER BY created_at", *visible.values)

    async def with_key(self, box_id: str, key: str | None) -> Session | None:
        return await self._db.first(Session, "box_id = ? AND key = ?", box_id, key)

    async def active(self, box_id: str) -> Session | None:
        return await self._db.first(Session, "box_id = ? AND state = 'active'", box_id)

    async def with_pending_turns(self) -> list[Session]:
        return await self._db.select(Session, "id IN (SELECT session_id FROM spans WHERE pending)")

    async def add(self, session: Session, kept_per_box: int) -> None:
        old = "id IN (SELECT id FROM sessions WHERE box_id = ? ORDER BY created_at DESC LIMIT -1 OFFSET ?)"
        await self._db.delete(Session, old, session.box_id, kept_per_box)
        await self._db.insert(session)

    async def set_paused(self, session_id: str, paused: bool) -> None:
        await self._db.update(Session, "id = ?", session_id, paused=paused)

    async def end(self, session_id: str, state: str, reason: str = "") -> None:
        await self._db.update(Session, "id = ? AND state = 'active'", session_id, state=state, reason=reason)

    async def next_turn(self, session_id: str) -> Span | None:
        """Returns the turn that is being taken, or is about to be. Returns None while the session is paused."""
        not_paused = "NOT (SELECT paused FROM sessions WHERE id = session_id)"
        return await self._db.first(Span, f"session_id = ? AND pending AND {not_paused} ORDER BY seq", session_id)

    async def count_pending(self, session_id: str) -> int:
        return await self._db.count(Span, "session_id = ? AND pending", session_id)

    async def pending_counts(self) -> dict[str, int]:
        return dict(map(tuple, await self._db.rows("SELECT session_id, count(*) FROM spans WHERE pending GROUP BY 1")))

    async def finish_turn(self, turn: Span) -> None:
        where = "session_id = ? AND seq = ? AND pending"
        await self._db.update(Span, where, turn.session_id, turn.seq, pending=False, sealed_text=None)

    async def drop_turns(self, session_id: str, *, but: Span | None = None) -> None:
        where = "session_id = ? AND pending AND seq IS NOT ?"
        kept_seq = but.seq if but else None
        await self._db.update(Span, where, session_id, kept_seq, **_DROPPED)

    async def drop_turn(self, session_id: str, seq: int) -> bool:
        return bool(await self._db.update(Span, "session_id = ? AND seq = ? AND pending", session_id, seq, **_DROPPED))

    async def untaken_turns(self, session_id: str) -> list[Span]:
        """Returns the session's turns that are pending, or were dropped."""
        return await self._db.select(Span, "session_id = ? AND (pending OR dropped) ORDER BY seq", session_id)

    async def spans(self, session_id: str) -> list[Span]:
        return await self._db.select(Span, "session_id = ? ORDER BY seq, rowid", session_id)

    async def last_span(self, session_id: str) -> Span | None:
        return await self._db.first(Span, "session_id = ? ORDER BY seq DESC, rowid DESC", session_id)

    async def has_span_of_run(self, session_id: str, number: int) -> bool:
        return await self._db.exists(Span, "session_id = ? AND run_number = ?", session_id, number)

    async def add_span(self, span: Span) -> None:
        await self._db.insert(span)

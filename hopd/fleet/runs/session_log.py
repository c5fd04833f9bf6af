"""A session's events in one sequence: its turns' transcripts, with the user's words put in as they were sent."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hopd.fleet.accounts.typed_text import StoredText
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Session, Span
from hopd.store.transcripts import count_lines, read_page

ERROR_EVENT = "hopd_error"
_PAGE_SIZE = 16 * 1024 * 1024


@dataclass(frozen=True)
class EventPage:
    events: list[tuple[int, str]]
    next: int
    truncated: bool


@dataclass
class SessionLog:
    """Reads and writes are transactions, so a line cannot be read under a number that a new span then takes."""

    _store: Store
    _layout: Layout

    def _folder(self, session: Session, span: Span) -> Path:
        return self._layout.run(session.box_id, span.run_number or 0)

    def _length(self, session: Session, last: Span) -> int:
        return max(0, count_lines(self._folder(session, last)) - last.first_line) if last.kind == "run" else 1

    async def add_turn(self, session: Session, text: StoredText) -> None:
        await self._add(session, kind="user", pending=True, text=text.masked, sealed_text=text.sealed)

    async def add_error(self, session: Session, message: str) -> None:
        await self._add(session, kind="error", text=message)

    async def add_run(self, session: Session, number: int) -> None:
        """Safe to repeat."""
        async with self._store.transaction():
            if not await self._store.sessions.has_span_of_run(session.id, number):
                await self._add(session, kind="run", run_number=number)

    async def _add(self, session: Session, **fields: Any) -> None:
        sessions = self._store.sessions
        async with self._store.transaction():
            last = await sessions.last_span(session.id)
            length = self._length(session, last) if last else 0
            span = Span(session_id=session.id, seq=(last.seq if last else 0) + length, **fields)
            await sessions.add_span(span)
            # A turn that is sent during a run splits that run's span, since the run may print more.
            if last and last.kind == "run" and span.kind == "user":
                await sessions.add_span(
                    last.model_copy(update={"seq": span.seq + 1, "first_line": last.first_line + length})
                )

    async def read(self, session: Session, start: int) -> EventPage:
        async with self._store.transaction(write=False):
            spans = await self._store.sessions.spans(session.id)
            ends = [span.seq for span in spans[1:]] + [last.seq + self._length(session, last) for last in spans[-1:]]
            events: list[tuple[int, str]] = []
            reached, size, truncated = min(start, ends[-1] if ends else 0), 0, False
            for span, end in zip(spans, ends, strict=True):
                if end <= max(start, span.seq) or size > _PAGE_SIZE:
                    continue
                found = self._events_in(session, span, max(start, span.seq), end)
                truncated |= len(found) < end - max(start, span.seq)
                events += found
                reached, size = end, size + sum(len(line) for _, line in found)
        return EventPage(events, reached, truncated)

    def _events_in(self, session: Session, span: Span, start: int, end: int) -> list[tuple[int, str]]:
        if span.kind == "user":
            return [(span.seq, json.dumps({"type": "user", "message": {"role": "user", "content": span.text}}))]
        if span.kind == "error":
            return [(span.seq, json.dumps({"type": ERROR_EVENT, "message": span.text}))]
        shift = span.seq - span.first_line
        page = read_page(self._folder(session, span), start - shift)
        return [(seq, line) for seq, line in enumerate(page.lines, page.first + shift) if seq < end]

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
    """The number and the JSON of each event."""
    next: int
    """The number to read from, for the next page."""
    truncated: bool
    """Whether some events are missing, because a transcript no longer has their lines."""


@dataclass
class SessionLog:
    """Stores and reads the spans that make up a session's sequence of events.

    Reads and writes are transactions, so a line cannot be read under a number that a new span then takes.
    """

    _store: Store
    _layout: Layout

    def _folder(self, session: Session, span: Span) -> Path:
        return self._layout.run(session.box_id, span.run_number or 0)

    def _length(self, session: Session, last: Span) -> int:
        """Returns how many events the session's last span has so far."""
        if last.kind != "run":
            return 1
        return max(0, count_lines(self._folder(session, last)) - last.first_line)

    async def add_turn(self, session: Session, text: StoredText) -> None:
        await self._add(session, kind="user", pending=True, text=text.masked, sealed_text=text.sealed)

    async def add_error(self, session: Session, message: str) -> None:
        await self._add(session, kind="error", text=message)

    async def add_run(self, session: Session, number: int) -> None:
        """Adds a span for the run's transcript, unless the session has one already. It is safe to repeat."""
        async with self._store.transaction():
            if not await self._store.sessions.has_span_of_run(session.id, number):
                await self._add(session, kind="run", run_number=number)

    async def _add(self, session: Session, **fields: Any) -> None:
        sessions = self._store.sessions
        async with self._store.transaction():
            last = await sessions.last_span(session.id)
            length = self._length(session, last) if last else 0
            seq = last.seq + length if last else 0
            span = Span(session_id=session.id, seq=seq, **fields)
            await sessions.add_span(span)
            # A turn that is sent during a run splits that run's span, since the run may print more.
            if last and last.kind == "run" and span.kind == "user":
                rest_of_run = last.model_copy(update={"seq": span.seq + 1, "first_line": last.first_line + length})
                await sessions.add_span(rest_of_run)

    async def read(self, session: Session, start: int) -> EventPage:
        """Returns a page of the session's events, from the one numbered `start`."""
        async with self._store.transaction(write=False):
            spans = await self._store.sessions.spans(session.id)
            # Each span ends where the next one begins.
            ends = [span.seq for span in spans[1:]]
            if spans:
                ends.append(spans[-1].seq + self._length(session, spans[-1]))
            events: list[tuple[int, str]] = []
            reached = min(start, ends[-1] if ends else 0)
            size = 0
            truncated = False
            for span, end in zip(spans, ends, strict=True):
                first = max(start, span.seq)
                if end <= first or size > _PAGE_SIZE:
                    continue
                span_events = self._events_in(session, span, first, end)
                if len(span_events) < end - first:
                    truncated = True
                events += span_events
                reached = end
                size += sum(len(line) for _, line in span_events)
        return EventPage(events, reached, truncated)

    def _events_in(self, session: Session, span: Span, start: int, end: int) -> list[tuple[int, str]]:
        if span.kind == "user":
            return [(span.seq, json.dumps({"type": "user", "message": {"role": "user", "content": span.text}}))]
        if span.kind == "error":
            return [(span.seq, json.dumps({"type": ERROR_EVENT, "message": span.text}))]
        shift = span.seq - span.first_line
        page = read_page(self._folder(session, span), start - shift)
        return [(seq, line) for seq, line in enumerate(page.lines, page.first + shift) if seq < end]

"""A session's events in one sequence: its turns' transcripts, with the user's words put in as they were sent."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Session, Span
from hopd.store.transcripts import count_lines, read_page

ERROR_EVENT = "hopd_error"
_PAGE_SIZE = 16 * 1024 * 1024


@dataclass(frozen=True)
class Events:
    events: list[tuple[int, str]]
    next: int
    truncated: bool


@dataclass
class SessionLog:
    """Both halves hold the database's turn, so a line cannot be read under a number that a new span then takes."""

    database: Database
    layout: Layout
    session: Session

    def _folder(self, span: Span) -> Path:
        return self.layout.run(self.session.box_id, span.run_number or 0)

    def _length(self, last: Span) -> int:
        return max(0, count_lines(self._folder(last)) - last.first_line) if last.kind == "run" else 1

    async def add(self, kind: Literal["user", "error", "run"], text: str = "", run_number: int | None = None) -> None:
        async with self.database.transaction():
            if kind == "run" and await self.database.first(
                Span, "session_id = ? AND run_number = ?", self.session.id, run_number
            ):
                return
            last = await self.database.first(Span, "session_id = ? ORDER BY seq DESC, rowid DESC", self.session.id)
            length = self._length(last) if last else 0
            seq = (last.seq if last else 0) + length
            span = Span(
                session_id=self.session.id, seq=seq, kind=kind, pending=kind == "user", text=text, run_number=run_number
            )
            await self.database.insert(span)
            if last and last.kind == "run" and kind == "user":  # The run that it interrupts may have more to say.
                await self.database.insert(
                    last.model_copy(update={"seq": seq + 1, "first_line": last.first_line + length})
                )

    async def read(self, start: int) -> Events:
        async with self.database.transaction(write=False):
            spans = await self.database.select(Span, "session_id = ? ORDER BY seq, rowid", self.session.id)
            ends = [span.seq for span in spans[1:]] + [last.seq + self._length(last) for last in spans[-1:]]
            events: list[tuple[int, str]] = []
            reached, size, truncated = min(start, ends[-1] if ends else 0), 0, False
            for span, end in zip(spans, ends, strict=True):
                if end <= max(start, span.seq) or size > _PAGE_SIZE:
                    continue
                found = self._events_in(span, max(start, span.seq), end)
                truncated |= len(found) < end - max(start, span.seq)
                events += found
                reached, size = end, size + sum(len(line) for _, line in found)
        return Events(events, reached, truncated)

    def _events_in(self, span: Span, start: int, end: int) -> list[tuple[int, str]]:
        if span.kind == "user":
            return [(span.seq, json.dumps({"type": "user", "message": {"role": "user", "content": span.text}}))]
        if span.kind == "error":
            return [(span.seq, json.dumps({"type": ERROR_EVENT, "message": span.text}))]
        shift = span.seq - span.first_line
        page = read_page(self._folder(span), start - shift)
        return [(seq, line) for seq, line in enumerate(page.lines, page.first + shift) if seq < end]

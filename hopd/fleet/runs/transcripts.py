"""Reading a run's output, as it is or as it grows."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from hopd.fleet.base.events import Events, Topic
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.transcripts import Page, count_lines, read_page


@dataclass
class Transcripts:
    _store: Store
    _layout: Layout
    _events: Events

    def read(self, box: Box, run: Run, start: int = 0) -> Page:
        return read_page(self._layout.run(box.id, run.number), start)

    def last_lines(self, box: Box, run: Run, count: int) -> list[str]:
        folder = self._layout.run(box.id, run.number)
        return read_page(folder, max(0, count_lines(folder) - count)).lines

    async def follow(self, box: Box, run: Run, start: int = 0) -> AsyncIterator[Page]:
        """Yields pages as they are written, until the run has ended. The first comes at once, even if it is empty."""
        is_first = True
        is_live = True
        row_changed = None
        while is_live:
            changed = self._events.watch(Topic.run(run.id), Topic.rows("runs", box.id))
            if row_changed is None or row_changed.is_set():
                row_changed = self._events.watch(Topic.rows("runs", box.id))
                under_way = await self._store.runs.under_way(box.id)
                is_live = any(live_run.id == run.id for live_run in under_way)
            page = self.read(box, run, start)
            start = max(start, page.next)
            if page.lines or is_first:
                yield page
            is_first = False
            if is_live:
                await changed.wait()

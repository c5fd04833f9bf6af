"""Shows on a terminal what a long command is waiting for. In a pipe it says nothing, unless the command fails."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import anyio
from rich.cells import cell_len, set_cell_size

from box_guest.protocol.durations import format_duration
from box_guest.protocol.text import line
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError
from hopd.doors.activity import what_it_is_doing
from hopd.doors.cli.terminal import Terminal
from hopd.doors.operations.call import Call
from hopd.store.records import Box

_ERASE_THE_LINE = "\r\x1b[K"
_TICK = 0.5
_LINES_KEPT_FOR_AN_ERROR = 40


@asynccontextmanager
async def showing_progress(call: Call, terminal: Terminal, boxes: list[Box]) -> AsyncIterator[None]:
    """Keeps one line of the terminal current while the block runs, and erases it afterwards."""

    async def keep_current() -> None:
        began = time.monotonic()
        while True:
            await anyio.sleep(_TICK)
            words = line(f"{format_duration(time.monotonic() - began)}  {await _how_they_stand(call, boxes)}")
            room = (terminal.width or 0) - 1
            await terminal.print(_ERASE_THE_LINE + set_cell_size(words, max(0, min(room, cell_len(words)))))

    if not terminal.width:
        yield
        return
    try:
        async with task_group() as group:
            group.start_soon(keep_current)
            yield
            group.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(_TICK, shield=True):
            await terminal.print(_ERASE_THE_LINE)


async def _how_they_stand(call: Call, boxes: list[Box]) -> str:
    busy = await call.fleet.reports.still_at_work(call.who, boxes)
    ended = f"{len(boxes) - len(busy)} of {len(boxes)} ended · " if len(boxes) > 1 else ""
    for glance in await call.fleet.reports.glances(call.who, [box.id for box in busy[:1]]):
        return f"{ended}{glance.box.name}: {what_it_is_doing(call.fleet, call.who, glance)}"
    return ended


@contextmanager
def holding_back_progress(call: Call) -> Iterator[Call]:
    """Yields a call that prints none of a build's output. The end of that output is added to an error."""
    held = deque[str](maxlen=_LINES_KEPT_FOR_AN_ERROR)
    try:
        yield replace(call, tell=held.append)
    except HopdError as error:
        error.detail = error.detail or "\n".join(held)
        raise

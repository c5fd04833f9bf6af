"""The trace: what crossed the gateway for a box, which the box can neither write nor leave out.

Each run has one, kept like a transcript. Requests made outside any run go to the trace of run 0. A request resends its
whole conversation, so a part is stored only the first time that it is sent.
"""

import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial

import anyio
import structlog

from hopd.api.vocabulary import iso_time
from hopd.egress.dialects.dialect import Json, Part
from hopd.egress.model_requests import ModelRequest
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks
from hopd.fleet.runs.transcript_lines import prepare_line
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.seen_parts import DIGEST_SIZE, add_seen, read_seen
from hopd.store.transcripts import Page, TranscriptWriter, count_lines, last_written, read_page

log = structlog.get_logger()

OUTSIDE_RUNS = 0
_LARGE = 512 * 1024
_PREAMBLE = ("system", "tool")
_NUMBER_SIZE = 4
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def _dump(value: object) -> bytes:
    try:
        return _ENCODER.encode(value).encode(errors="replace")
    except RecursionError:
        return b'{"type":"other","content":"nested too deeply to keep"}'


def _digest(value: object) -> bytes:
    return hashlib.blake2b(_dump(value), digest_size=DIGEST_SIZE).digest()


@dataclass
class _Conversation:
    """Names the parts of one request and its reply, so that a later request's copies of them get the same names."""

    session: bytes
    id: bytes
    _times: Counter[bytes] = field(default_factory=Counter)

    def key(self, part: Part) -> bytes:
        """Returns the part's name, which is made of its content and of how often that content has come before.

        Its position is not used, since an agent may rewrite or drop old parts. The system prompt and the tools are
        named for the whole session, because subagents share them.
        """
        digest = _digest(part)
        self._times[digest] += 1
        scope = self.session if part["type"] in _PREAMBLE else self.id
        named = scope + digest + self._times[digest].to_bytes(_NUMBER_SIZE)
        return hashlib.blake2b(named, digest_size=DIGEST_SIZE).digest()


@dataclass
class Traces:
    _store: Store
    _layout: Layout
    _secrets: SecretStore
    _locks: Locks
    _events: Events
    _clock: Clock
    _cap: int
    """The most bytes that are kept of one trace."""

    async def begin(self, box: Box, run_id: str, request: ModelRequest) -> "OpenRequest":
        """Writes a request to the trace, with those of its parts that have not been seen before.

        The box names the run, and may lie. It cannot add to the trace of a run that has ended.
        """
        run = await self._store.runs.get(box.id, run_id) if run_id else None
        if run and run.outcome is not None:
            run = None
        session_or_run_id = (run.session_id or run.id) if run else None
        session = _digest([session_or_run_id, request.session])
        first_part = next((part for part in request.parts if part["type"] not in _PREAMBLE), None)
        opened = OpenRequest(self, box, run.number if run else OUTSIDE_RUNS, _Conversation(session, b""))

        def write(redactor: Redactor) -> None:
            conversation = opened.conversation
            conversation.id = _digest([session.hex(), first_part])
            seen = read_seen(self._layout.seen_parts(box.id))
            new_parts: dict[bytes, Part] = {}
            for part in request.parts:
                key = conversation.key(part)
                if key not in seen:
                    new_parts[key] = part
            opened.seq = count_lines(self._layout.trace(box.id, opened.run))
            head: Json = {
                "type": "request",
                "at": iso_time(self._clock()),
                "model": request.model,
                "conversation": conversation.id.hex()[:6],
                "parts": len(request.parts),
            }
            events = [head, *(part | {"from": "box"} for part in new_parts.values())]
            self._append(opened, events, list(new_parts), redactor)

        await self._write(box, write, in_thread=request.size > _LARGE)
        return opened

    async def end(self, opened: "OpenRequest", reply: list[Part], ending: Json) -> None:
        """Writes the model's reply to the trace, and then an event that says how the request ended."""
        events = [*(part | {"from": "model"} for part in reply), {"type": "end", **ending}]
        keys = [opened.conversation.key(part) for part in reply]
        await self._write(opened.box, partial(self._append, opened, events, keys))

    def _append(self, opened: "OpenRequest", events: list[Json], keys: list[bytes], redactor: Redactor) -> None:
        writer = TranscriptWriter(self._layout.trace(opened.box.id, opened.run), self._cap)
        lines = []
        for event in events:
            line, _ = prepare_line(_dump(event | {"request": opened.seq}), True, redactor, self._cap)
            lines.append(line)
        writer.append(b"".join(lines), 0)
        add_seen(self._layout.seen_parts(opened.box.id), keys)

    async def _write(self, box: Box, write: Callable[[Redactor], None], *, in_thread: bool = False) -> None:
        async with self._locks.lock(("trace", box.id)):
            if await self._store.boxes.get(box.id):
                redactor = self._secrets.redactor(box.user_id)
                try:
                    if in_thread:
                        await anyio.to_thread.run_sync(write, redactor)
                    else:
                        write(redactor)
                except OSError as error:  # A full disk must not end the run.
                    log.error("cannot write a trace", box=box.id, error=str(error))
        self._events.publish(Topic.output(box.id))

    async def before_removal(self, box: Box) -> None:
        """Waits for a write that is under way, which would make the box's folder again."""
        async with self._locks.lock(("trace", box.id)):
            pass

    def latest(self, box: Box) -> int | None:
        """Returns the number of the run whose trace was written to last, or None if the box has no trace."""
        folders = self._layout.traces(box.id)
        return max(folders, key=lambda number: (last_written(folders[number]), number), default=None)

    def read(self, box: Box, run: int, start: int) -> Page:
        return read_page(self._layout.trace(box.id, run), start)

    async def follow(self, box: Box, run: int, start: int) -> AsyncIterator[Page]:
        """Yields pages as they are written, until the run has ended or the box is gone. The first page may be empty."""
        is_first = True
        async for _ in self._events.follow(Topic.output(box.id), Topic.box(box.id)):
            under_way = [live_run.number for live_run in await self._store.runs.under_way(box.id)]
            is_live = run in under_way or (run == OUTSIDE_RUNS and await self._store.boxes.get(box.id))
            async with self._locks.lock(("trace", box.id)):
                page = self.read(box, run, start)
            if page.lines or is_first:
                yield page
            start = max(start, page.next)
            is_first = False
            if not is_live:
                return


@dataclass
class OpenRequest:
    """A request that is in the trace, and whose reply is not yet."""

    _traces: Traces
    box: Box
    run: int
    conversation: _Conversation
    seq: int = 0

    async def end(self, reply: list[Part], ending: Json) -> None:
        await self._traces.end(self, reply, ending)

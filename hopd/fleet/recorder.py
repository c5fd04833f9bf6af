"""Follows one run in its box: keeps its output, and decides how it ended."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import structlog
from pydantic import BaseModel, Field, ValidationError

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Report
from box_guest.streams import Message, ProtocolError, Stream, StreamClosedError
from box_guest.text import well_formed
from box_guest.wire import MAX_PAYLOAD
from hopd.errors import HopdError, UnavailableError
from hopd.fleet.attendant import BoxDownError
from hopd.fleet.changes import SCHEDULE, Changes
from hopd.fleet.commands import TIMED_OUT
from hopd.fleet.intake import LineCutter, prepare_line
from hopd.fleet.machines import Machines
from hopd.fleet.redaction import Redactor
from hopd.fleet.secrets import Secrets
from hopd.link.results import checked
from hopd.store.database import Database
from hopd.store.records import Box, Run, Status
from hopd.store.transcripts import TranscriptWriter
from hopd.tasks import task_group

log = structlog.get_logger()

MAX_RESULT = 1024 * 1024
LOST = 125
CANCELLED = 130
RATE_LIMITED = 75
_CONVERSATION = re.compile(r"\w[\w-]{0,99}", re.ASCII)
_MAX_REASON = 500
_LINGER = 10
"""How long an agent may go on after its result."""
_STOP_PATIENCE = 30
DISK_RETRY = 5


@dataclass(frozen=True)
class Verdict:
    outcome: Status
    exit_code: int
    reason: str = ""


NEVER_LAUNCHED = Verdict(Status.FAILED, LOST)
"""A daemon was killed between recording the run and starting it. Whoever asked for it is still asking."""


class _Ending(BaseModel):
    exit: int = Field(ge=0, le=255)
    errors: str


@dataclass
class Recorder:
    box: Box
    run: Run
    folder: Path
    cap: int
    database: Database
    machines: Machines
    secrets: Secrets
    changes: Changes

    def __post_init__(self) -> None:
        self._adapter = load_adapter(self.run.agent)
        self._stop = anyio.Event()
        self._reported = anyio.Event()
        self._lingered = False
        self._timed_out = False
        self.result: str | None = None
        """As the agent wrote it, unmasked, and so never stored."""
        if self.run.stopping:
            self._stop.set()
        if self.run.reported_ok is not None:
            self._reported.set()

    def stop(self) -> None:
        self._stop.set()

    async def record(self, launch: Message | None) -> Verdict:
        """Rejoins the run on each new link, from where the transcript ends."""
        async with task_group() as group:
            group.start_soon(self._limit_stop, group.cancel_scope)
            verdict = await self._record(launch)
            group.cancel_scope.cancel()
            return verdict
        return replace(self._stopped(), reason="the box did not confirm the stop; rm ends it for certain")

    async def _limit_stop(self, scope: anyio.CancelScope) -> None:
        with anyio.move_on_after(self.run.deadline and self.run.deadline - time.time()) as waiting:
            await self._stop.wait()
        self._timed_out = waiting.cancelled_caught
        self._stop.set()
        while not (attendant := self.machines.attendants.get(self.box.id)) or attendant.suspending:
            changed = self.changes.watch(self.box.id)
            await self.database.update(Box, "id = ?", self.box.id, wake=True)  # It is woken, to be stopped.
            self.changes.announce(SCHEDULE)
            await changed.wait()
        scope.deadline = anyio.current_time() + _STOP_PATIENCE

    def _stopped(self) -> Verdict:
        if self._timed_out:
            return Verdict(Status.TIMED_OUT, TIMED_OUT, "it ran past its --timeout")
        return Verdict(Status.CANCELLED, CANCELLED, "stopped on request")

    async def _record(self, launch: Message | None) -> Verdict:
        while True:
            try:
                link = await self.machines.link(self.box)
                writer = TranscriptWriter(self.folder, self.cap)
                request = {"op": "job.join", "id": self.run.id, "offset": writer.position[0], "launch": launch}
                with await link.open(request) as stream:
                    if await stream.receive(_MAX_REASON) is not None:
                        launch = None
                        if not self.run.launched:
                            await self._update(launched=True)
                        await self._tee(stream, writer)
                    return self._judge(checked(await stream.result(), "start the agent"))
            except StreamClosedError:
                continue
            except BoxDownError as error:
                return Verdict(Status.FAILED, LOST, f"the run was cut short: {error.message}")
            except (OSError, UnavailableError) as error:
                # The box keeps what has not been acknowledged, so a full disk only delays the record.
                log.error("cannot write a transcript; trying again", run=self.run.id, error=str(error))
                await anyio.sleep(DISK_RETRY)
            except HopdError as error:
                return Verdict(Status.FAILED, LOST, self._clean(error.message, _MAX_REASON))
            except (ProtocolError, ValidationError):
                return Verdict(Status.FAILED, LOST, "the box lost track of the run")

    async def _tee(self, stream: Stream, writer: TranscriptWriter) -> None:
        cutter = LineCutter(*writer.position)
        async with task_group() as group:
            group.start_soon(self._pass_on_stop, stream)
            group.start_soon(self._end_lingering, stream)
            while True:
                data = await stream.read()
                # Taken a line at a time, a backlog would only grow on a daemon that has fallen behind.
                while stream.has_data and len(data) < MAX_PAYLOAD:
                    data += await stream.read()
                redactor = self.secrets.redactor(self.box.user_id)
                lines = None if self._adapter.prints_events else cutter.feed_block(data, redactor, self.cap)
                if lines is None:
                    lines = await self._take_lines(cutter.feed(data), redactor)
                if cutter.offset != writer.position[0]:
                    writer.append(lines, cutter.offset, cutter.mid_line)
                    stream.note({"acknowledge": cutter.offset})
                    self.changes.announce(self.run.id)
                if not data:
                    break
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()

    async def _pass_on_stop(self, stream: Stream) -> None:
        await self._stop.wait()
        stream.note({"kill": "all"})

    async def _end_lingering(self, stream: Stream) -> None:
        await self._reported.wait()
        await anyio.sleep(_LINGER)
        self._lingered = True
        stream.note({"kill": "leader"})

    async def _take_lines(self, cut: Iterable[tuple[bytes, bool]], redactor: Redactor) -> bytes:
        """What they report is stored apart from the transcript, where truncation cannot reach it."""
        lines: list[bytes] = []
        facts: dict[str, object] = {}
        for raw, whole in cut:
            line, event = prepare_line(raw, whole, redactor, self.cap, events=self._adapter.prints_events)
            lines.append(line)
            if report := self._adapter.report(event):
                facts |= self._facts_in(report)
        if facts:
            await self._update(**facts)
        if "reported_ok" in facts:
            self._reported.set()
        return b"".join(lines)

    def _facts_in(self, report: Report) -> dict[str, object]:
        facts: dict[str, object] = {"resets_at": report.resets_at} if report.resets_at else {}
        if report.conversation and _CONVERSATION.fullmatch(report.conversation):
            facts["conversation"] = report.conversation
        if report.result is not None:
            self.result, facts["result"] = well_formed(report.result), self._clean(report.result, MAX_RESULT)
        if report.ok is not None:
            reason = self._clean(report.reason, _MAX_REASON)
            payer = self.secrets.scope(self.box.user_id, self.box.workspace).payer(self._adapter.credentials)
            if report.credential_rejected and payer:
                scope = f"-w {payer.workspace} " if payer.workspace else ""
                fix = f"set a valid one with ssh cli@HOST secret set {scope}{payer.name}"
                reason = f"the model's API rejected the credential — {fix}"
            facts |= {"reported_ok": report.ok, "reason": reason, "rate_limited": report.rate_limited}
        return facts

    async def _update(self, **changes: object) -> None:
        (self.run,) = await self.database.update(Run, "id = ?", self.run.id, **changes) or [self.run]
        self.changes.announce(self.run.id)

    def _judge(self, result: Message) -> Verdict:
        """Success takes a clean exit and a last report without an error. An interrupted agent exits 0 too."""
        if (attendant := self.machines.attendants.get(self.box.id)) and attendant.quiescing:
            return Verdict(Status.FAILED, LOST, f"the run was cut short: {attendant.reason}")
        if self._stop.is_set():
            return self._stopped()
        if result.get("unknown"):
            restarted = Verdict(Status.FAILED, LOST, "the run was cut short: the box booted from its disk")
            return restarted if self.run.launched else NEVER_LAUNCHED
        end = _Ending.model_validate(result)
        code = 0 if self._lingered else end.exit
        if not self._adapter.prints_events:
            return Verdict(Status.FAILED, code, f"it exited {code}") if code else Verdict(Status.DONE, 0)
        if code == 0 and self.run.reported_ok:
            return Verdict(Status.DONE, 0)
        if self.run.rate_limited:
            when = self.run.resets_at and time.strftime("after %Y-%m-%d %H:%M UTC", time.gmtime(self.run.resets_at))
            return Verdict(
                Status.RATE_LIMITED, RATE_LIMITED, f"usage limit reached; continue {self.box.name} {when or 'later'}"
            )
        complaint = self._clean(end.errors, MAX_RESULT).strip().rpartition("\n")[2][:_MAX_REASON]
        how = f"was killed by signal {code - 128}" if code > 128 else f"exited {code}"
        fallback = f"the agent {how}{'' if self.run.reported_ok else ' without a result'}"
        return Verdict(
            Status.FAILED, code or 1, self.run.reason or (f"{fallback}: {complaint}" if complaint else fallback)
        )

    def _clean(self, text: str, most: int) -> str:
        return well_formed(self.secrets.redactor(self.box.user_id).text(text)[:most])

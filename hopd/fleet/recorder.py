"""Follows one run in its box: keeps its output, and decides how it ended."""

from dataclasses import dataclass
from pathlib import Path

import anyio
import structlog
from pydantic import BaseModel, Field, ValidationError

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Report
from box_guest.streams import Message, ProtocolError, Stream, StreamClosedError
from box_guest.text import well_formed
from hopd.errors import HopdError, UnavailableError
from hopd.fleet.attendant import BoxDownError
from hopd.fleet.changes import Changes
from hopd.fleet.intake import LineCutter, prepare_line
from hopd.fleet.machines import Machines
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
_MAX_REASON = 500
_LINGER = 10
"""How long an agent may go on after its result."""
_STOP_PATIENCE = 30
_DISK_RETRY = 5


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
        verdict = Verdict(Status.CANCELLED, CANCELLED, "the box did not confirm the stop; rm ends it for certain")
        async with task_group() as group:
            group.start_soon(self._limit_stop, group.cancel_scope)
            verdict = await self._record(launch)
            group.cancel_scope.cancel()
        return verdict

    async def _limit_stop(self, scope: anyio.CancelScope) -> None:
        await self._stop.wait()
        scope.deadline = anyio.current_time() + _STOP_PATIENCE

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
                await anyio.sleep(_DISK_RETRY)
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
                redactor, lines, report = self.secrets.redactor(self.box.user_id), [], None
                for raw, whole in cutter.feed(data):
                    line, event = prepare_line(raw, whole, redactor, self.cap)
                    lines.append(line)
                    report = self._adapter.report(event) or report
                if report:
                    await self._keep_report(report)
                if cutter.offset != writer.position[0]:
                    writer.append(b"".join(lines), cutter.offset, cutter.mid_line)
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

    async def _keep_report(self, report: Report) -> None:
        """Stored apart from the transcript, where truncation cannot reach it."""
        reason, self.result = report.reason, report.result and well_formed(report.result)
        if report.credential_rejected and (payer := self.secrets.scope(self.box.user_id, self.box.workspace).payer):
            scope = f"-w {payer.workspace} " if payer.workspace else ""
            fix = f"set a valid one with ssh cli@HOST secret set {scope}{payer.name}"
            reason = f"the model's API rejected the credential — {fix}"
        await self._update(
            reported_ok=report.ok,
            result=report.result and self._clean(report.result, MAX_RESULT),
            reason=self._clean(reason, _MAX_REASON),
            cost_usd=report.cost_usd,
        )
        self._reported.set()

    async def _update(self, **changes: object) -> None:
        (self.run,) = await self.database.update(Run, "id = ?", self.run.id, **changes) or [self.run]
        self.changes.announce(self.run.id)

    def _judge(self, result: Message) -> Verdict:
        """Success takes a clean exit and a last report without an error. An interrupted agent exits 0 too."""
        if (attendant := self.machines.attendants.get(self.box.id)) and attendant.quiescing:
            return Verdict(Status.FAILED, LOST, f"the run was cut short: {attendant.reason}")
        if self._stop.is_set():
            return Verdict(Status.CANCELLED, CANCELLED, "stopped on request")
        if result.get("unknown"):
            restarted = Verdict(Status.FAILED, LOST, "the run was cut short: the box booted from its disk")
            return restarted if self.run.launched else NEVER_LAUNCHED
        end = _Ending.model_validate(result)
        code = 0 if self._lingered else end.exit
        if code == 0 and self.run.reported_ok:
            return Verdict(Status.DONE, 0)
        complaint = self._clean(end.errors, MAX_RESULT).strip().rpartition("\n")[2][:_MAX_REASON]
        how = f"was killed by signal {code - 128}" if code > 128 else f"exited {code}"
        fallback = f"the agent {how}{'' if self.run.reported_ok else ' without a result'}"
        return Verdict(
            Status.FAILED, code or 1, self.run.reason or (f"{fallback}: {complaint}" if complaint else fallback)
        )

    def _clean(self, text: str, most: int) -> str:
        return well_formed(self.secrets.redactor(self.box.user_id).text(text)[:most])

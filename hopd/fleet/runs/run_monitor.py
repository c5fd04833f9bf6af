"""Follows one run in its box: keeps its output, and decides how it ended."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import anyio
import structlog
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Report, text_of
from box_guest.protocol import NOTICE_EVENT
from box_guest.protocol.requests import JobLaunch, JoinJob, LinkToBox
from box_guest.protocol.streams import Message, ProtocolError, Stream, StreamClosedError
from box_guest.protocol.wire import MAX_PAYLOAD
from hopd.api.endpoints import NO_ENDPOINT
from hopd.api.vocabulary import Status
from hopd.core.concurrency import task_group, until
from hopd.core.errors import HopdError, UnavailableError
from hopd.egress.dialects.dialect import Refusal
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import SIZES
from hopd.fleet.machines.exec import TIMED_OUT
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.fleet.runs.agent_result import AgentResult
from hopd.fleet.runs.exact_end import ExactEnd
from hopd.fleet.runs.lingering import wait_until_finished
from hopd.fleet.runs.mail import Mail, takes_mail
from hopd.fleet.runs.outages import Outages
from hopd.fleet.runs.output_pace import OutputPace
from hopd.fleet.runs.reasons import exited, subject_of, timed_out
from hopd.fleet.runs.status import join_messages
from hopd.fleet.runs.time_limits import deadline_of
from hopd.fleet.runs.transcript_lines import LineCutter, prepare_line
from hopd.link.results import checked
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.transcripts import TranscriptWriter

log = structlog.get_logger()
T = TypeVar("T")

MAX_RESULT = 1024 * 1024
LOST = 125
"""The exit code of a run that hopd could not start, or could not follow to its end."""
CANCELLED = 130
RATE_LIMITED = 75
_CONVERSATION = re.compile(r"\w[\w-]{0,99}", re.ASCII)
_MAX_REASON = 500
_MOST_REMARKS = 50
"""The most denials that are kept of one run, and also the most notices."""
_STOP_TIMEOUT = 30
DISK_RETRY = 5


@dataclass(frozen=True)
class Verdict:
    """How a run ended. Each field is stored in the run's record, under the same name."""

    outcome: Status
    exit_code: int
    reason: str = ""
    cut_short: bool = False
    is_plain_exit: bool = False
    lost_connections: bool = False


def _cut_short(how: str) -> Verdict:
    return Verdict(Status.FAILED, LOST, f"the run was cut short: {how}", cut_short=True)


NEVER_LAUNCHED = Verdict(Status.FAILED, LOST)
"""The verdict on a run that a daemon recorded, but was killed before starting. Whoever asked for it is still asking."""
INTERRUPTED = Verdict(Status.CANCELLED, CANCELLED, "interrupted for a message, with which the agent goes on")


class _Ending(BaseModel):
    """What the box says of a job that has exited."""

    exit: int = Field(ge=0, le=255)
    errors: str
    oom_kills: int = 0
    lost_connections: int = 0


class _Joined(BaseModel):
    """The box's first message on the stream of a job that the daemon has joined."""

    ended_at: FiniteFloat | None = None
    """When the job ended, by the box's clock, if it already has. A supervisor of release 270d932 does not say."""
    takes_messages: bool = False


def _added(kept: list[T], more: list[T]) -> list[T]:
    """Returns `kept` followed by `more`, up to the limit. Repeats are left out, since a crash has lines read again."""
    remarks = list(kept)
    for remark in more:
        if len(remarks) < _MOST_REMARKS and remark not in remarks:
            remarks.append(remark)
    return remarks


def _out_of_memory(size: str) -> str:
    memory_mb = SIZES[size].memory_mb
    larger = next((name for name, other in SIZES.items() if other.memory_mb > memory_mb), None)
    advice = f"try --size {larger}" if larger else "there is no larger size, so run less at once"
    return f"out of memory: a process was killed at the {memory_mb // 1024} GiB of a {size} box; {advice}"


@dataclass
class RunMonitor:
    _store: Store
    _layout: Layout
    _machines: Machines
    _secrets: SecretStore
    _typed: TypedText
    _outages: Outages
    _mail: Mail
    _events: Events
    _clock: Clock
    _pace: OutputPace
    _cap: int
    """The most bytes that are kept of a transcript."""
    box: Box
    run: Run
    machine: Box
    """The box itself, or the clean machine that the run is in."""

    def __post_init__(self) -> None:
        self.ended_unwatched_at: float | None = None
        """When the run ended, if that was while it had no link to a daemon."""
        self.last_output = -math.inf
        """When the run last printed anything, by the event loop's clock. An agent's heartbeat does not count."""
        self._adapter = load_adapter(self.run.agent)
        self._stop = anyio.Event()
        self._reported = anyio.Event()
        self._lingered = False
        """Whether the agent was killed because it had given its result but did not exit."""
        self._is_interrupted = False
        self._deadline_passed = False
        self._deadline = self.run.deadline
        self._last_seen = self.run.started_at
        self._exact_end = ExactEnd() if self.run.role in ("check", "refresh") else None
        self._result = AgentResult(self.run)
        if self.run.stopping:
            self._stop.set()
        if self.run.reported_ok is not None:
            self._reported.set()

    @property
    def exact_end(self) -> str | None:
        return self._exact_end.text if self._exact_end else None

    def stop(self) -> None:
        self._stop.set()

    async def watch(self, launch: JobLaunch | None) -> Verdict:
        """Follows the run to its end, and returns the verdict. Each new link is joined where the transcript ends."""
        async with task_group() as group:
            group.start_soon(self._enforce_stop, group.cancel_scope)
            verdict = await self._follow(launch)
            group.cancel_scope.cancel()
            return verdict
        # This is reached only if `_enforce_stop` has run out of time and cancelled the group.
        return replace(self._stopped(), reason="the box did not confirm the stop; rm ends it for certain")

    async def _enforce_stop(self, scope: anyio.CancelScope) -> None:
        """Waits for a stop or the run's deadline. Then it has the box woken, and limits how long that may take."""
        async with until(self._wait_for_deadline):
            await self._stop.wait()
        self._stop_for_the_deadline()
        async for _ in self._events.follow(Topic.machine(self.machine.id)):
            running = self._machines.running.get(self.machine.id)
            if running and not running.suspending:
                break
            await self._store.boxes.set_wake(self.machine.id, True)
        scope.deadline = anyio.current_time() + _STOP_TIMEOUT

    def _stop_for_the_deadline(self) -> None:
        """A stop that was asked for earlier stays the reason."""
        if not self._stop.is_set():
            self._deadline_passed = True
            self._stop.set()

    async def _read_deadline(self) -> None:
        asks = await self._store.asks.of(self.box.id)
        holds = await self._store.holds.of(self.box.id)
        self._deadline = deadline_of(self.run, asks, holds, self._clock())

    async def _note_an_unwatched_end(self, ended_at: float) -> None:
        """The deadline is read here too, since the verdict may come before `_enforce_stop` has had its turn."""
        # The box's word is taken only for the time during which the daemon could not see.
        self.ended_unwatched_at = min(max(ended_at, self._last_seen), self._clock())
        if self.run.deadline is not None:
            await self._read_deadline()
            if self._deadline is not None and self.ended_unwatched_at > self._deadline:
                self._stop_for_the_deadline()

    async def _wait_for_deadline(self) -> None:
        """Returns when the run's time is up. The deadline moves while the box waits for an answer, or at a cap."""
        if self.run.deadline is None:
            await anyio.sleep_forever()
        while True:
            changed = self._events.watch(Topic.rows("asks", self.box.id), Topic.rows("holds", self.box.id))
            await self._read_deadline()
            time_left = None if self._deadline is None else self._deadline - self._clock()
            with anyio.move_on_after(time_left) as waiting:
                await changed.wait()
            if waiting.cancel_called:
                return

    @property
    def _is_to_be_stopped(self) -> bool:
        """Whether a stop is due. A deadline does not stop a run that ended before it, while no daemon was watching."""
        ended_in_time = self.ended_unwatched_at and self.ended_unwatched_at <= (self._deadline or 0)
        return self._stop.is_set() and not (self._deadline_passed and ended_in_time)

    def _stopped(self) -> Verdict:
        if self._deadline_passed:
            return Verdict(Status.TIMED_OUT, TIMED_OUT, timed_out(subject_of(self.run)))
        return Verdict(Status.CANCELLED, CANCELLED, "stopped on request")

    async def _follow(self, launch: JobLaunch | None) -> Verdict:
        while True:
            try:
                link = await self._machines.link(self.machine)
                if launch and takes_mail(self.run):
                    await self._mail.install_attachments(self.box)
                writer = TranscriptWriter(self._layout.run(self.box.id, self.run.number), self._cap)
                request = JoinJob(op="job.join", id=self.run.id, offset=writer.position[0], launch=launch)
                with await link.open(request) as stream:
                    joined = await stream.receive(_MAX_REASON)
                    if joined is not None:
                        launch = None
                        job = _Joined.model_validate(joined)
                        if job.ended_at:
                            await self._note_an_unwatched_end(job.ended_at)
                        if not self.run.launched:
                            await self._update(launched=True)
                        try:
                            await self._copy_output(stream, writer, link if job.takes_messages else None)
                        finally:
                            self._last_seen = self.ended_unwatched_at or self._clock()
                    result = checked(await stream.result(), "start the agent")
                    return await self._conclude(result)
            except StreamClosedError:
                continue
            except BoxDownError as error:
                return _cut_short(error.message)
            except (OSError, UnavailableError) as error:
                # The box keeps what has not been acknowledged, so a full disk only delays the record.
                log.error("cannot write a transcript; trying again", run=self.run.id, error=str(error))
                await anyio.sleep(DISK_RETRY)
            except HopdError as error:
                return Verdict(Status.FAILED, LOST, self._clean(error.message, _MAX_REASON))
            except (ProtocolError, ValidationError):
                return Verdict(Status.FAILED, LOST, "the box lost track of the run")

    async def _copy_output(self, stream: Stream, writer: TranscriptWriter, link_for_messages: LinkToBox | None) -> None:
        """Copies the run's output from the stream to its transcript, masked, until the output ends."""
        cutter = LineCutter(*writer.position)
        if self._exact_end:
            self._exact_end.go_back_to(writer.position[0])
        async with task_group() as group:
            group.start_soon(self._pass_on_stop, stream)
            group.start_soon(self._end_lingering, stream)
            if takes_mail(self.run) and not self.ended_unwatched_at:
                group.start_soon(self._pass_on_messages, stream, link_for_messages)
            while True:
                data = await stream.read()
                await self._pace.wait_to_write(len(data))
                # All that has arrived is taken at once, so that a daemon which has fallen behind catches up.
                while stream.has_data and len(data) < MAX_PAYLOAD:
                    data += await stream.read()
                if self._exact_end:
                    self._exact_end.add(data)
                redactor = self._secrets.redactor(self.box.user_id)
                lines = None
                if not self._adapter.prints_events:
                    self.last_output = anyio.current_time()
                    lines = cutter.feed_block(data, redactor, self._cap)
                if lines is None:
                    lines = await self._take_lines(cutter.feed(data), redactor)
                if cutter.offset != writer.position[0]:
                    writer.append(lines, cutter.offset, cutter.mid_line)
                    stream.note({"acknowledge": cutter.offset})
                    self._events.publish(Topic.run(self.run.id), Topic.output(self.box.id))
                if not data:
                    break
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()

    async def _pass_on_stop(self, stream: Stream) -> None:
        await self._stop.wait()
        if self._is_to_be_stopped:
            stream.note({"kill": "all"})

    async def _pass_on_messages(self, stream: Stream, link: LinkToBox | None) -> None:
        with suppress(StreamClosedError, BoxDownError):
            await self._mail.pass_on(self.box, lambda: self.run, link)
            self._is_interrupted = True
            stream.note({"kill": "all"})

    async def _end_lingering(self, stream: Stream) -> None:
        """Kills an agent that has given its result, has nothing left to wait for, and still has not exited."""
        await self._reported.wait()
        await wait_until_finished(self._store, self._machines, self.machine, lambda: self.run)
        self._lingered = True
        stream.note({"kill": "leader"})

    async def _take_lines(self, raw_lines: Iterable[tuple[bytes, bool]], redactor: Redactor) -> bytes:
        """Returns the lines to store. What they report goes into the run's record, which is never truncated."""
        lines: list[bytes] = []
        facts: dict[str, object] = {}
        denials: list[dict[str, str]] = []
        notices: list[str] = []
        for raw, whole in raw_lines:
            line, event = prepare_line(raw, whole, redactor, self._cap, events=self._adapter.prints_events)
            lines.append(line)
            if not self._adapter.is_heartbeat(event):
                self.last_output = anyio.current_time()
            if report := self._adapter.report(event):
                report = self._result.with_its_summary(report)
                facts |= self._facts_in(report)
                if report.took_message:
                    lines.append(await self._mail.note_taken(self.run, report.took_message))
                for denial in report.denials[:_MOST_REMARKS]:
                    denials.append({key: self._clean(text, 200) for key, text in denial.items()})
            if event.get("type") == NOTICE_EVENT:
                notices.append(self._clean(text_of(event.get("message")), _MAX_REASON))
        if denials or notices:
            facts |= {"denials": _added(self.run.denials, denials), "notices": _added(self.run.notices, notices)}
        if facts:
            await self._update(**facts)
        if facts.get("reported_ok") is not None:
            self._reported.set()
        return b"".join(lines)

    def _facts_in(self, report: Report) -> dict[str, object]:
        """Returns the changes that an agent's report makes to the run's record."""
        facts: dict[str, object] = {"resets_at": report.resets_at} if report.resets_at else {}
        if report.at_work:
            facts["reported_ok"] = None
        if report.background is not None:
            facts["background"] = report.background
        # Nobody goes on with a reviewer's conversation, which ends with its machine.
        if report.conversation and self.run.role != "review" and _CONVERSATION.fullmatch(report.conversation):
            facts["conversation"] = report.conversation
        if report.result is not None:
            facts["result"] = self._clean(report.result, MAX_RESULT)
            if self.run.out:
                is_exact = facts["result"] == report.result
                facts["sealed_result"] = None if is_exact else self._typed.seal(self.box, report.result)
        if report.ok is not None:
            reason = self._clean(report.reason, _MAX_REASON)
            if report.credential_rejected:
                reason = self._rejection_in_words() or reason
            facts |= {"reported_ok": report.ok, "reason": reason, "rate_limited": report.rate_limited}
        return facts

    def _rejection_in_words(self) -> str | None:
        if (endpoint := self.run.options.endpoint) and endpoint != NO_ENDPOINT:
            return f"the endpoint {endpoint} rejected its key — endpoint test {endpoint} says what to change"
        credentials = self._adapter.credentials_for(self.run.options.model)
        payer = self._secrets.payer(self.box.user_id, self.box.workspace, credentials)
        if payer is None:
            return None
        scope = f"-w {payer.workspace} " if payer.workspace else ""
        fix = f"set a valid one with ssh cli@HOST secret set {scope}{payer.name}"
        return f"the model's API rejected the credential — {fix}"

    async def _note_the_refusal(self, refusal: Refusal) -> None:
        """Makes the API's own reason that of a run which it refused, whatever the agent made of it."""
        message = self._clean(refusal.message, _MAX_REASON)
        if refusal.is_a_rate_limit:
            notices = _added(self.run.notices, [f"the model's API said: {message}"] if message else [])
            await self._update(rate_limited=True, notices=notices)
        else:
            await self._update(
                rate_limited=False, reason=f"the model's API refused, and waiting will not help: {message}"
            )

    async def _update(self, **changes: object) -> None:
        self.run = await self._store.runs.update(self.run.id, **changes) or self.run
        self._events.publish(Topic.run(self.run.id))

    async def _conclude(self, result: Message) -> Verdict:
        """Returns the verdict on a job that has ended, and stores the notices that go with that ending."""
        refusal = self._outages.take_refusal(self.run.id)
        if refusal and not self.run.reported_ok:
            await self._note_the_refusal(refusal)
        verdict = self._judge(result)
        notices = []
        if self._lingered and self.run.background:
            notices.append("the agent's background commands had gone quiet, so the run did not wait for them")
        if verdict.is_plain_exit and _Ending.model_validate(result).lost_connections > 0:
            notices.append("its network connections were cut while the daemon was away")
            verdict = replace(verdict, lost_connections=True)
        if "exit" in result and _Ending.model_validate(result).oom_kills > 0:
            shortage = _out_of_memory(self.box.size)
            notices.append(shortage)
            await self._update(memory_shortage=shortage)
            if verdict.outcome in (Status.FAILED, Status.TIMED_OUT):
                verdict = replace(verdict, reason=join_messages(shortage, verdict.reason), is_plain_exit=False)
        if notices:
            await self._update(notices=_added(notices, self.run.notices))
        return verdict

    def _judge(self, result: Message) -> Verdict:
        """Decides how the run ended, from what the box says of its job.

        An agent succeeds only with a clean exit and a last report without an error, as an interrupted one exits 0 too.
        """
        running = self._machines.running.get(self.machine.id)
        if running and running.quiescing:
            return _cut_short(running.reason)
        if self._is_to_be_stopped:
            return self._stopped()
        if result.get("unknown"):
            return _cut_short("the box booted from its disk") if self.run.launched else NEVER_LAUNCHED
        ending = _Ending.model_validate(result)
        code = 0 if self._lingered else ending.exit
        if not self._adapter.prints_events:
            if code == 0:
                return Verdict(Status.DONE, 0)
            return Verdict(Status.FAILED, code, exited(subject_of(self.run), code), is_plain_exit=True)
        # In plan mode, Claude Code exits 1 if it has denied a call, although its turn has succeeded.
        if self.run.reported_ok and (code == 0 or (code == 1 and self.run.denials)):
            return Verdict(Status.DONE, 0)
        if self._is_interrupted:
            return INTERRUPTED
        if self.run.rate_limited:
            when = "later"
            if self.run.resets_at:
                when = time.strftime("after %Y-%m-%d %H:%M UTC", time.gmtime(self.run.resets_at))
            return Verdict(Status.RATE_LIMITED, RATE_LIMITED, f"usage limit reached; continue {self.box.name} {when}")
        return Verdict(Status.FAILED, code or 1, self.run.reason or self._describe_agents_exit(code, ending.errors))

    def _describe_agents_exit(self, code: int, errors: str) -> str:
        """Returns a reason for an agent that failed without giving one: how it exited, and its last line of stderr."""
        reason = f"the agent was killed by signal {code - 128}" if code > 128 else exited("the agent", code)
        if not self.run.reported_ok:
            reason += " and gave no result"
        last_error = self._clean(errors, MAX_RESULT).strip().rpartition("\n")[2][:_MAX_REASON]
        return f"{reason}: {last_error}" if last_error else reason

    def _clean(self, text: str, most: int) -> str:
        """Masks the owner's secrets in text from the box, and cuts it to `most` characters."""
        return self._secrets.mask(self.box.user_id, text)[:most]

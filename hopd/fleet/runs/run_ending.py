"""Records the end of a run: its result, its outcome, and the notice to its owner."""

from contextlib import suppress
from dataclasses import asdict, dataclass

import anyio
import structlog

from box_guest.protocol.requests import ForgetJob
from box_guest.protocol.streams import StreamClosedError
from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.exec import capture
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.fleet.runs.failure_lines import LINES_SEARCHED, failure_lines, known_failures, last_words
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.runs.mail import takes_mail
from hopd.fleet.runs.reasons import subject_of
from hopd.fleet.runs.run_monitor import INTERRUPTED, Verdict
from hopd.fleet.runs.status import ending_of_run
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.transcripts import count_lines, read_page, sync_transcript

log = structlog.get_logger()

_BOX_TIMEOUT = 60
# A shell command's result is the end of its output.
_LAST_LINES = 20
_LAST_CHARACTERS = 4000
_WRITE_RESULT = 'mkdir -p -- "${1%/*}/" && cat > "$1"'


@dataclass
class RunEnding:
    _store: Store
    _layout: Layout
    _machines: Machines
    _asks: Asks
    _notifier: Notifier
    _typed: TypedText
    _clock: Clock

    async def record(self, box: Box, run: Run, verdict: Verdict, ended_at: float | None, exact_end: str | None) -> None:
        """Stores the run's outcome and result, withdraws its questions, and notifies its owner.

        `ended_at` is given for a run that ended while no daemon was watching. `exact_end` is the end of a check's
        output with nothing masked, if the daemon saw that.
        """
        if verdict.outcome is Status.DONE:
            admission = await self._reported(box, run, Status.FAILED)
            if admission is not None:
                gave_up = f"{subject_of(run)} gave up"
                verdict = Verdict(Status.FAILED, 1, f"{gave_up}: {admission}" if admission else gave_up)
        if verdict.outcome is Status.DONE and run.out and not await self._write_out(box, run, run.out):
            reason = f"the agent finished, but {run.out} could not be written; log has the result"
            verdict = Verdict(Status.FAILED, 1, reason)
        folder = self._layout.run(box.id, run.number)
        await anyio.to_thread.run_sync(sync_transcript, folder)
        changes: dict[str, object] = {**asdict(verdict), "sealed_result": None}
        if exact_end and verdict.outcome is not Status.DONE:
            changes["sealed_result"] = self._typed.seal(box, exact_end)
        if run.agent == SHELL:
            changes |= await self._what_it_printed(box, run, verdict.outcome)
        async with self._store.transaction():
            unmet_need = await self._reported(box, run, Status.NEEDS_YOU) or ""
            changes |= {"ended_at": ended_at or self._clock(), "last_message": unmet_need}
            run = await self._store.runs.update(run.id, **changes) or run
            await self._asks.withdraw_of_run(run.id)
            if takes_mail(run):
                await self._store.messages.release(run)
                if run.conversation is None:
                    await self._store.messages.take_back(run)
            # A delegation or a session sends its own notice, since it has more to do first.
            if run.role == "own" and verdict is not INTERRUPTED:
                status, message = ending_of_run(run)
                await self._notifier.notify(box, status, message or run.result or "")
            if not await self._store.runs.under_way(box.id):
                await self._asks.withdraw_of_box(box, only_the_daemons=True)
        log.info("run ended", box=box.id, name=box.name, run=run.number, outcome=verdict.outcome.value)

    async def _what_it_printed(self, box: Box, run: Run, outcome: Status) -> dict[str, object]:
        """Returns a command's result and, if it has failed, the lines that say why."""
        folder = self._layout.run(box.id, run.number)
        has_failed = outcome in (Status.FAILED, Status.TIMED_OUT)
        output = read_page(folder, max(0, count_lines(folder) - (LINES_SEARCHED if has_failed else _LAST_LINES))).lines
        if not has_failed:
            reasons = []
        elif outcome is Status.TIMED_OUT or run.role == "push":
            reasons = last_words(output, 1)
        elif run.role in ("clone", "setup", "prepare"):
            reasons = await anyio.to_thread.run_sync(known_failures, output) or last_words(output, 2)
        else:
            reasons = await anyio.to_thread.run_sync(failure_lines, output)
        return {
            "result": "\n".join(output[-_LAST_LINES:])[-_LAST_CHARACTERS:],
            # A secret that had a colour code in its middle has only now become whole.
            "failure_lines": [self._typed.store(box, reason).masked for reason in reasons],
        }

    async def _reported(self, box: Box, run: Run, status: Status) -> str | None:
        """Returns the message that the box reported with `box-guest status` and this status.

        Returns None if no such report came during the run, or if it was taken back.
        """
        current = await self._store.boxes.get(box.id)
        if current and current.reported_status is status and current.reported_at > run.started_at:
            return current.reported_message
        return None

    async def _write_out(self, box: Box, run: Run, path: str) -> bool:
        """Writes the run's result, unmasked, to `path` in its machine. Returns whether that worked."""
        try:
            result = self._typed.exact(box, run.result or "", run.sealed_result)
        except HopdError:
            return False
        if not result.endswith("\n"):
            result += "\n"
        content = result.encode()
        argv = ["sh", "-c", _WRITE_RESULT, "sh", path]
        with suppress(BoxDownError):
            machine = box.model_copy(update={"id": run.machine_id or box.id})
            done = await capture(self._machines, machine, argv, stdin=content, timeout=_BOX_TIMEOUT, repeatable=True)
            return done.status == 0
        return False

    async def release_job(self, machine: Box, run: Run) -> None:
        """Tells the box that it need not keep the run's output and exit status any longer."""
        with anyio.move_on_after(_BOX_TIMEOUT), suppress(StreamClosedError, BoxDownError):
            link = await self._machines.link(machine)
            await link.call(ForgetJob(op="job.forget", id=run.id))

"""Agent runs: starting, stopping and reading them. A run belongs to the daemon, not to whoever started it."""

import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import anyio
import structlog

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Assignment
from box_guest.streams import Message, StreamClosedError
from hopd.catalog.builds import Catalog
from hopd.egress.gateway import BOX_ENV, URL_IN_BOX
from hopd.errors import HopdError, NotFoundError, RefusedError, UnavailableError, UsageError
from hopd.fleet.asks import Asks
from hopd.fleet.attendant import BoxDownError
from hopd.fleet.changes import Changes
from hopd.fleet.commands import capture
from hopd.fleet.machines import Machines
from hopd.fleet.recorder import DISK_RETRY, LOST, NEVER_LAUNCHED, Recorder, Verdict
from hopd.fleet.secrets import AGENT_CREDENTIALS, Secrets
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box, Options, Role, Run, Status
from hopd.store.transcripts import Page, count_lines, read_page, sync_transcript
from hopd.tasks import Background

log = structlog.get_logger()

HOME = "/home/dev"
SHELL = "shell"
MAX_AT_ONCE = 8
KEPT_PER_BOX = 100
_BOX_PATIENCE = 60
# A shell command's result is the end of its output.
_LAST_LINES, _LAST_CHARACTERS = 20, 4000
_WRITE_RESULT = 'mkdir -p -- "${1%/*}/" && cat > "$1"'


@dataclass(frozen=True)
class RunRequest:
    key: str
    """The same key again gives the same run."""
    task: str
    options: Options
    instructions: str = ""
    env: dict[str, str] = field(default_factory=dict)
    out: str | None = None
    agent: str | None = None
    """The adapter's name, if it is not the image's own."""
    role: Role = "own"
    session_id: str | None = None
    conversation: str | None = None
    timeout: float | None = None


@dataclass
class Runs:
    database: Database
    layout: Layout
    catalog: Catalog
    machines: Machines
    secrets: Secrets
    asks: Asks
    changes: Changes
    background: Background
    cap: int

    def __post_init__(self) -> None:
        self._recorders: dict[str, Recorder] = {}

    def check_can_run(self, box: Box) -> str:
        """Returns the name of the box's agent. The box need not exist yet."""
        agent = self.catalog.recipe(box.image).agent
        if agent is None:
            raise RefusedError(f"the image {box.image} has no agent", "use a box that has one: NAME:claude-code@HOST")
        credentials = load_adapter(agent).credentials
        if not set(credentials) & self.secrets.scope(box.user_id, box.workspace).secrets.keys():
            raise RefusedError("no agent credential", f"set one with ssh cli@HOST secret set {credentials[0]}")
        return agent

    async def start(self, box: Box, request: RunRequest) -> Run:
        """Returns once the box has the run, so that nothing which is acknowledged can be lost."""
        while True:
            run = await self.background.finish(partial(self._start, box, request))
            while (recorder := self._recorders.get(run.id)) and not recorder.run.launched:
                await self.changes.watch(run.id).wait()
            if await self.database.first(Run, "id = ?", run.id):
                return run

    async def _start(self, box: Box, request: RunRequest) -> Run:
        async with self.database.transaction():
            if repeated := await self.database.first(Run, "box_id = ? AND key = ?", box.id, request.key):
                return repeated
            agent, run_id = request.agent or self.check_can_run(box), f"r{secrets.token_hex(8)}"
            launch = self._launch(box, load_adapter(agent), run_id, request)
            if len(await self.under_way(box)) >= MAX_AT_ONCE:
                raise RefusedError(
                    f"this box already has {MAX_AT_ONCE} runs under way", "wait for one, or use another box"
                )
            (latest,) = (await self.database.rows("SELECT max(number) FROM runs WHERE box_id = ?", box.id))[0]
            task = self.secrets.redactor(box.user_id).text(request.task)
            run = Run(
                id=run_id,
                box_id=box.id,
                number=(latest or 0) + 1,
                key=request.key,
                agent=agent,
                task=task,
                out=request.out,
                role=request.role,
                session_id=request.session_id,
                options=request.options,
                deadline=request.timeout and time.time() + request.timeout,
            )
            await self.database.insert(run)
            await self.database.update(Box, "id = ?", box.id, status=Status.WORKING, message="")
            await self._drop_old(box, run.number - KEPT_PER_BOX)
        log.info("run started", box=box.id, name=box.name, run=run.number)
        self._record(box, run, launch)
        return run

    def _launch(self, box: Box, adapter: Adapter, run_id: str, request: RunRequest) -> Message:
        folder = f"/run/hopbox/{run_id}"
        given: dict[str, Any] = request.options.model_dump() | {
            "cwd": request.options.cwd or HOME,
            "gateway": f"{URL_IN_BOX}/{run_id}",
        }
        assignment = Assignment(
            request.task, instructions=request.instructions, conversation=request.conversation, **given
        )
        try:
            launch = adapter.launch(assignment, folder)
        except ValueError as error:
            raise UsageError(*str(error).split("; ", 1)) from None
        # The caller's shell may be older than the latest change of credential.
        inherited = {name: value for name, value in request.env.items() if name not in (*AGENT_CREDENTIALS, *BOX_ENV)}
        env = self.secrets.environment(box) | inherited | launch.env | {"HOPBOX_RUN": run_id}
        return asdict(replace(launch, env=env)) | {"folder": folder, "cwd": assignment.cwd}

    async def _drop_old(self, box: Box, through: int) -> None:
        spare = "role = 'own' OR session_id IN (SELECT id FROM sessions WHERE state != 'active')"
        sql = (
            f"DELETE FROM runs WHERE box_id = ? AND number <= ? AND outcome IS NOT NULL AND ({spare}) RETURNING number"
        )
        for (number,) in await self.database.rows(sql, box.id, through):
            shutil.rmtree(self.layout.run(box.id, number), ignore_errors=True)

    async def recover(self) -> None:
        for run in await self.database.select(Run, "outcome IS NULL"):
            (box,) = await self.database.select(Box, "id = ?", run.box_id)
            self._record(box, run, None)

    def _record(self, box: Box, run: Run, launch: Message | None) -> None:
        folder = self.layout.run(box.id, run.number)
        recorder = Recorder(box, run, folder, self.cap, self.database, self.machines, self.secrets, self.changes)
        self._recorders[run.id] = recorder

        async def see_through() -> None:
            try:
                try:
                    verdict = await recorder.record(launch)
                except Exception:
                    log.exception("recording failed", run=run.id)
                    verdict = Verdict(Status.FAILED, LOST, "hopd met an internal error; its log has the details")
                while True:
                    try:
                        return await self._conclude(recorder, verdict)
                    except (OSError, UnavailableError) as error:
                        log.error("cannot record an outcome; trying again", run=run.id, error=str(error))
                        await anyio.sleep(DISK_RETRY)
            finally:
                del self._recorders[run.id]
                self.changes.announce(run.id)

        self.background.start(see_through)

    async def _conclude(self, recorder: Recorder, verdict: Verdict) -> None:
        box, run = recorder.box, recorder.run
        if verdict is NEVER_LAUNCHED:
            await self.database.delete(Run, "id = ?", run.id)
            return
        result = recorder.result or run.result or ""
        if verdict.outcome is Status.DONE and run.out and not await self._write_result(box, run.out, result):
            verdict = Verdict(
                Status.FAILED, 1, f"the agent finished, but {run.out} could not be written; log has the result"
            )
        await anyio.to_thread.run_sync(sync_transcript, recorder.folder)
        if run.agent == SHELL:
            last = self.read(run, max(0, count_lines(recorder.folder) - _LAST_LINES)).lines
            await self.database.update(Run, "id = ?", run.id, result="\n".join(last)[-_LAST_CHARACTERS:])
        async with self.database.transaction():
            await self.database.update(Run, "id = ?", run.id, ended_at=time.time(), **asdict(verdict))
            await self.database.update(Box, "id = ?", box.id, status=verdict.outcome, message=verdict.reason)
            await self.asks.withdraw(run.id)
            if run.role == "own":  # The others have more to come, and their ends are told where they are known.
                await self.asks.notices.tell(box, verdict.outcome, verdict.reason or run.result or "")
            if not await self.under_way(box):
                await self.asks.withdraw_all(box, only_the_daemons=True)
        log.info("run ended", box=box.id, name=box.name, run=run.number, outcome=verdict.outcome.value)
        self.background.start(partial(self._forget, box, run))

    async def _write_result(self, box: Box, path: str, result: str) -> bool:
        argv, content = ["sh", "-c", _WRITE_RESULT, "sh", path], result.encode() + b"\n" * (not result.endswith("\n"))
        with suppress(BoxDownError):
            return (
                await capture(self.machines, box, argv, stdin=content, timeout=_BOX_PATIENCE, repeatable=True)
            ).status == 0
        return False

    async def _forget(self, box: Box, run: Run) -> None:
        with anyio.move_on_after(_BOX_PATIENCE), suppress(StreamClosedError, BoxDownError):
            await (await self.machines.link(box)).call({"op": "job.forget", "id": run.id})

    async def under_way(self, box: Box) -> list[Run]:
        return await self.database.select(Run, "box_id = ? AND outcome IS NULL", box.id)

    async def stop(self, box: Box, run_id: str | None = None) -> list[Run]:
        """Ends the box's runs, or the one named, with all that they started. Returns them once they have ended."""
        where = "box_id = ? AND outcome IS NULL AND id = coalesce(?, id)"
        with anyio.CancelScope(shield=True):
            runs = await self.database.update(Run, where, box.id, run_id, stopping=True)
            for run in runs:
                if recorder := self._recorders.get(run.id):
                    recorder.stop()
        await self._settled([run.id for run in runs])
        return [await self.find(box, run.number) for run in runs]

    async def ended(self, box: Box, run: Run) -> Run:
        await self._settled([run.id])
        return await self.with_id(box, run.id)

    async def settle(self, box: Box | None = None) -> None:
        """Waits until the runs of a box that is down, or of all boxes, have their outcomes."""
        await self._settled([key for key, it in self._recorders.items() if box is None or it.box.id == box.id])

    async def _settled(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            while run_id in self._recorders:
                await self.changes.watch(run_id).wait()

    async def find(self, box: Box, number: int | None = None) -> Run:
        """The delegated run or else the latest, unless a number is given."""
        where = "box_id = ? AND number = coalesce(?, number) ORDER BY role = 'delegated' DESC, number DESC"
        if run := await self.database.first(Run, where, box.id, number):
            return run
        first, last = (await self.database.rows("SELECT min(number), max(number) FROM runs WHERE box_id = ?", box.id))[
            0
        ]
        if last is None:
            raise NotFoundError(f"{box.name} has no run yet", f"start one: ssh {box.name}@HOST box-guest agent TASK")
        raise NotFoundError(
            f"{box.name} has no run {number}", f"it has {first} to {last}" if first < last else f"it has run {last}"
        )

    async def of(self, box: Box) -> list[Run]:
        """Those that are not a session's turns, the latest first."""
        return await self.database.select(Run, "box_id = ? AND session_id IS NULL ORDER BY number DESC", box.id)

    async def with_id(self, box: Box, run_id: str) -> Run:
        if run := await self.database.first(Run, "box_id = ? AND id = ?", box.id, run_id):
            return run
        raise HopdError("the run's record is gone", f"{box.name} may have been removed")

    def read(self, run: Run, start: int = 0) -> Page:
        return read_page(self.layout.run(run.box_id, run.number), start)

    async def follow(self, run: Run, start: int = 0) -> AsyncIterator[Page]:
        """Pages as they are written, until the run has ended. The first comes at once, even if it is empty."""
        first = True
        while True:
            changed, live = self.changes.watch(run.id), run.id in self._recorders
            page = self.read(run, start)
            start = max(start, page.next)
            if page.lines or first:
                yield page
            if not live:
                return
            first = False
            await changed.wait()

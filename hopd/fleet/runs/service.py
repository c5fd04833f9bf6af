"""Starting and stopping runs. A run belongs to the daemon, not to whoever started it."""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import anyio
import structlog

from box_guest.protocol.requests import JobLaunch
from hopd.api.vocabulary import Status
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, RefusedError, UnavailableError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.runs.launch import SHELL, Launcher, RunRequest
from hopd.fleet.runs.mail import Mail
from hopd.fleet.runs.run_ending import RunEnding
from hopd.fleet.runs.run_monitor import DISK_RETRY, LOST, NEVER_LAUNCHED, RunMonitor, Verdict
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Run

log = structlog.get_logger()

MAX_AT_ONCE = 8
KEPT_PER_BOX = 100


@dataclass
class Runs:
    _store: Store
    _layout: Layout
    _launcher: Launcher
    _new_monitor: Callable[[Box, Run, Box], RunMonitor]
    _ending: RunEnding
    _mail: Mail
    _secrets: SecretStore
    _events: Events
    _background: Background
    _clock: Clock

    def __post_init__(self) -> None:
        self._monitors: dict[str, RunMonitor] = {}

    async def start(self, box: Box, request: RunRequest) -> Run:
        """Starts a run, and returns it once the box has it, so that a run which has been acknowledged cannot be lost.

        A run that a killed daemon recorded but never launched has its record deleted, and is then started again.
        """
        while True:
            run = await self._background.run_to_completion(partial(self._start, box, request))
            while (monitor := self._monitors.get(run.id)) and not monitor.run.launched:
                await self._events.watch(Topic.run(run.id)).wait()
            if await self._store.runs.get(box.id, run.id):
                return run

    async def _start(self, box: Box, request: RunRequest) -> Run:
        async with self._store.transaction():
            if repeated := await self._store.runs.with_key(box.id, request.role, request.key):
                return repeated
            agent = request.agent or self._launcher.check_can_run(box, request.options)
            request = replace(request, options=self._launcher.settled(box, agent, request.options))
            run, request = await self._mail.take_at_the_start(box, await self._draft(box, request, agent), request)
            current_box = await self._store.boxes.get(box.id) or box
            launch = self._launcher.message(current_box, run.agent, run.id, request)
            if len(await self._store.runs.under_way(box.id)) >= MAX_AT_ONCE:
                raise RefusedError(
                    f"this box already has {MAX_AT_ONCE} runs under way", "wait for one, or use another box"
                )
            await self._add(run)
        log.info("run started", box=box.id, name=box.name, run=run.number)
        self._monitor(box, run, request.machine or box, launch)
        return run

    async def record_failure(self, box: Box, request: RunRequest, error: HopdError) -> Run:
        """Records a run that could not be started, so that the box's status shows it."""
        run = await self._draft(box, request, request.options.agent_cli or self._launcher.image_agent(box) or SHELL)
        ending = {"outcome": Status.FAILED, "exit_code": LOST, "reason": str(error), "ended_at": run.started_at}
        run = run.model_copy(update=ending)
        await self._add(run)
        return run

    async def _draft(self, box: Box, request: RunRequest, agent: str) -> Run:
        """Returns the record of a new run, without storing it."""
        if await self._store.boxes.get(box.id) is None:
            raise HopdError(f"{box.name} was removed")
        now = self._clock()
        _, last_number = await self._store.runs.number_range(box.id)
        return Run(
            id=f"r{secrets.token_hex(8)}",
            box_id=box.id,
            number=last_number + 1,
            key=request.key,
            agent=agent,
            task=self._secrets.mask(box.user_id, request.task) if request.shown is None else request.shown,
            out=request.out,
            role=request.role,
            attempt=request.attempt,
            session_id=request.session_id,
            machine_id=request.machine.id if request.machine else None,
            options=request.options,
            notices=request.notices,
            started_at=now,
            deadline=request.timeout and now + request.timeout,
        )

    async def _add(self, run: Run) -> None:
        """Stores the run, and deletes the box's oldest runs with their transcripts."""
        await self._store.runs.add(run)
        for number in await self._store.runs.delete_old(run.box_id, run.number - KEPT_PER_BOX):
            shutil.rmtree(self._layout.run(run.box_id, number), ignore_errors=True)

    async def pause_timeouts(self) -> None:
        """Pauses the --timeout of every run, so that the time until the next daemon starts does not count.

        A stopping daemon calls this once it has suspended its boxes.
        """
        await self._store.runs.pause_deadlines(self._clock())

    async def recover(self) -> None:
        """Takes up the runs that were under way when the last daemon ended."""
        await self._store.runs.resume_deadlines(self._clock())
        for run in await self._store.runs.all_under_way():
            if box := await self._store.boxes.get_even_if_removed(run.box_id):
                # A clean machine may have been swept away. Its run then ends like any other whose machine is gone.
                machine = box.model_copy(update={"id": run.machine_id or box.id})
                self._monitor(box, run, machine, None)

    def _monitor(self, box: Box, run: Run, machine: Box, launch: JobLaunch | None) -> None:
        """Follows the run in the background, and records its end. `launch` is None for a run that is rejoined."""
        monitor = self._new_monitor(box, run, machine)
        self._monitors[run.id] = monitor

        async def monitor_to_the_end() -> None:
            try:
                try:
                    verdict = await monitor.watch(launch)
                except Exception:
                    log.exception("recording failed", run=run.id)
                    verdict = Verdict(Status.FAILED, LOST, "hopd met an internal error; its log has the details")
                await self._record_end(monitor, verdict)
            finally:
                del self._monitors[run.id]
                self._events.publish(Topic.run(run.id))

        self._background.start(monitor_to_the_end)

    async def _record_end(self, monitor: RunMonitor, verdict: Verdict) -> None:
        while True:
            try:
                if verdict is NEVER_LAUNCHED:
                    async with self._store.transaction():
                        await self._store.messages.take_back(monitor.run)
                        await self._store.runs.delete(monitor.run.id)
                    return
                ended_at = monitor.ended_unwatched_at
                await self._ending.record(monitor.box, monitor.run, verdict, ended_at, monitor.exact_end)
                self._background.start(partial(self._ending.release_job, monitor.machine, monitor.run))
                return
            except (OSError, UnavailableError) as error:
                log.error("cannot record an outcome; trying again", run=monitor.run.id, error=str(error))
                await anyio.sleep(DISK_RETRY)

    async def stop(self, box: Box, run_id: str | None = None) -> list[Run]:
        """Ends the box's runs, or the one named, with all that they started. Returns them once they have ended."""
        with anyio.CancelScope(shield=True):
            runs = await self._store.runs.mark_stopping(box.id, run_id)
            for run in runs:
                if monitor := self._monitors.get(run.id):
                    monitor.stop()
        await self._wait_for([run.id for run in runs])
        return [ended for run in runs if (ended := await self._store.runs.get(box.id, run.id))]

    def last_output(self, run: Run) -> float:
        """Returns when the run last printed anything, by the event loop's clock, or now if it has ended."""
        monitor = self._monitors.get(run.id)
        return monitor.last_output if monitor else anyio.current_time()

    async def ended(self, box: Box, run: Run) -> Run:
        """Waits for the run to end, and returns its final record."""
        await self._wait_for([run.id])
        if ended := await self._store.runs.get(box.id, run.id):
            return ended
        raise HopdError("the run's record is gone", f"{box.name} may have been removed")

    async def wait_for_outcomes(self, box: Box | None = None) -> None:
        """Waits until the runs of a box whose machine has ended have their outcomes. With None, waits for all runs."""
        run_ids = [
            run_id
            for run_id, monitor in self._monitors.items()
            if box is None or box.id in (monitor.box.id, monitor.machine.id)
        ]
        await self._wait_for(run_ids)

    async def _wait_for(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            while run_id in self._monitors:
                await self._events.watch(Topic.run(run_id)).wait()

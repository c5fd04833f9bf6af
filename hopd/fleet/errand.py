"""One delegated task, from the queue to the archive. Each phase is on record, and can be done again after a crash."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from hopd.drivers import NoRoomError, OutOfReachError
from hopd.errors import HopdError, NotFoundError, UnavailableError
from hopd.fleet.boxes import Boxes
from hopd.fleet.folders import Folder, Folders
from hopd.fleet.runs import SHELL, RunRequest, Runs
from hopd.store.records import Box, Delegation, Phase, Run, State, Status

_CHECK_TIMEOUT = 3600
_ROOM_RETRY = 2


@dataclass
class Errand:
    box: Box
    delegation: Delegation
    boxes: Boxes
    runs: Runs
    folders: Folders
    starting: anyio.Semaphore
    saved: Path | None
    """What a queued box is to be a copy of."""
    failure: HopdError | None
    _folder: Folder | None = None
    _clients_before_saving: int = 0
    _ending: tuple[Status, str] | None = None

    async def run(self) -> None:
        steps = {
            Phase.QUEUED: (self._make, Phase.PREPARING),
            Phase.PREPARING: (self._prepare, Phase.RUNNING),
            Phase.RUNNING: (self._work, Phase.SAVING),
            Phase.SAVING: (self._save, Phase.CHECKING),
            Phase.CHECKING: (self._check, Phase.CLOSING),
            Phase.CLOSING: (self._close, Phase.FINISHED),
        }
        with suppress(NotFoundError):  # The box has been removed.
            await self._note()
            while (phase := self.delegation.phase) is not Phase.FINISHED:
                step, following = steps[phase]
                try:
                    await step()
                except HopdError as error:
                    await self._note()
                    if self.boxes.machines.capacity.closed:
                        await anyio.sleep_forever()  # The next daemon does this step again.
                    self.failure = error
                    if phase is Phase.SAVING:
                        await self._note(unsaved=error.message)
                async with self.boxes.database.transaction():
                    await self._note(phase=following)
                    if self._ending:
                        await self.runs.asks.notices.tell(self.box, *self._ending)

    async def _note(self, **changes: object) -> None:
        where = "box_id = (SELECT id FROM boxes WHERE id = ? AND NOT removing)"
        found = await self.boxes.database.update(Delegation, where, self.box.id, user_id=self.box.user_id, **changes)
        if not found:
            raise NotFoundError(f"{self.box.name} was removed")
        self.delegation = found[0]

    @property
    def _is_over(self) -> bool:
        return self.delegation.cancelled or self.failure is not None

    async def _run_of(self, role: str) -> Run | None:
        key = f"{role} {self.delegation.attempt}"
        return await self.boxes.database.first(Run, "box_id = ? AND key = ? AND role = ?", self.box.id, key, role)

    async def _make(self) -> None:
        async def make(box: Box) -> None:
            if box.state is State.QUEUED:
                await self.boxes.machines.furnish(box, self.saved)
                await self.boxes.machines.start(box)

        async def take_turn() -> None:
            async with self.starting:
                await self._note()
                if not self._is_over:
                    await self.boxes.with_lock(self.box, make)

        await self._when_there_is_room(take_turn)

    async def _resume(self) -> None:
        await self._when_there_is_room(partial(self.boxes.resume, self.box))

    async def _when_there_is_room(self, work: Callable[[], Awaitable[None]]) -> None:
        """A node may stay away for good, so a stop ends the wait for one."""
        while True:
            try:
                return await work()
            except OutOfReachError as error:
                await self._note()
                if self.delegation.cancelled:
                    raise
                await self.boxes.database.update(Box, "id = ?", self.box.id, message=error.message)
            except NoRoomError:
                pass
            await anyio.sleep(_ROOM_RETRY)

    async def _prepare(self) -> None:
        if not self._is_over:
            await self._resume()
            self._folder = await self.folders.describe(self.box, self.delegation.options.cwd, begin=True)
            await self._note(options=self.delegation.options.model_copy(update={"cwd": self._folder.cwd}))

    async def _work(self) -> None:
        wanted, run = self.delegation, await self._run_of("delegated")
        if (run is None or not run.launched) and not self._is_over:
            await self._resume()
            folder = self._folder or await self.folders.describe(self.box, wanted.options.cwd)
            where = "box_id = ? AND role = 'delegated' AND conversation IS NOT NULL ORDER BY number DESC"
            earlier = await self.boxes.database.first(Run, where, self.box.id)
            request = RunRequest(
                f"delegated {wanted.attempt}",
                self.runs.secrets.unmask(self.box, wanted.prompt),
                wanted.options,
                folder.instructions,
                agent=wanted.agent,
                role="delegated",
                conversation=earlier.conversation if earlier else None,
                timeout=wanted.timeout,
            )
            run = await self._start(request)
        if run:
            await self.runs.ended(self.box, run)

    async def _start(self, request: RunRequest) -> Run:
        run = await self.runs.start(self.box, request)
        await self._note()
        if self.delegation.cancelled:  # The stop came just before there was a run to stop.
            await self.runs.stop(self.box, run.id)
        return run

    async def _save(self) -> None:
        if await self._run_of("delegated"):
            await self._resume()
            activity = self.boxes.activity[self.box.id]
            self._clients_before_saving = activity.clients_so_far - activity.under_way["client"]
            files, unsaved = await self.folders.save(self.box, self.delegation.options.cwd)
            await self._note(files=files, unsaved=unsaved)

    async def _check(self) -> None:
        """It comes after the save, so that what it builds is not taken for the work."""
        wanted, run, check = self.delegation, await self._run_of("delegated"), await self._run_of("check")
        if (
            wanted.check_command
            and run
            and run.outcome is Status.DONE
            and not (check and check.launched)
            and not self._is_over
        ):
            await self._resume()
            command, timeout = (
                self.runs.secrets.unmask(self.box, wanted.check_command),
                wanted.timeout or _CHECK_TIMEOUT,
            )
            key = f"check {wanted.attempt}"
            check = await self._start(
                RunRequest(key, command, wanted.options, agent=SHELL, role="check", timeout=timeout)
            )
        if check:
            await self.runs.ended(self.box, check)

    async def _outcome(self) -> tuple[Status, str]:
        run, check = await self._run_of("delegated"), await self._run_of("check")
        if run is None or run.outcome is None:
            if self.delegation.cancelled:
                return Status.CANCELLED, "stopped before it began"
            return Status.FAILED, self.failure.message if self.failure else "it could not be started"
        if (
            run.outcome is Status.DONE
            and self.delegation.check_command
            and not (check and check.outcome is Status.DONE)
        ):
            return Status.FAILED, f"its check failed: {check.reason}" if check else "its check did not run"
        return run.outcome, run.reason

    async def _touched_since_saving(self) -> str:
        run = await self._run_of("delegated")
        where = "box_id = ? AND role IN ('own', 'turn') AND ended_at > ?"
        visited = self.boxes.activity[self.box.id].clients_so_far > self._clients_before_saving
        touched = run and (visited or await self.boxes.database.first(Run, where, self.box.id, run.ended_at))
        return "it was used after its diff was saved" if touched else ""

    async def _close(self) -> None:
        status, message = await self._outcome()

        async def close(box: Box) -> None:
            activity = self.boxes.activity[box.id]
            session = await self.boxes.database.rows(
                "SELECT 1 FROM sessions WHERE box_id = ? AND state = 'active'", box.id
            )
            in_use = activity.under_way["client"] or session or await self.runs.under_way(box)
            why = self.delegation.unsaved or ("it is in use" if in_use else await self._touched_since_saving())
            told = "; ".join(filter(None, (message, why and f"kept, because {why}")))
            await self.boxes.database.update(Box, "id = ?", box.id, status=status, message=told)
            self._ending = status, told or (run.result if (run := await self._run_of("delegated")) else "") or ""
            never_went_on = self.delegation.attempt > 1 and not await self._run_of("delegated")
            wanted = self.delegation.keep or status is Status.RATE_LIMITED or never_went_on
            if box.state in (State.QUEUED, State.ARCHIVED) or not (why or wanted):
                await self.boxes.archive_held(box)
                await self.runs.asks.withdraw_all(box, only_the_daemons=False)
            elif not in_use:
                with suppress(UnavailableError):
                    await self.boxes.suspend_held(box, "when its task ended")

        await self.boxes.with_lock(self.box, close)

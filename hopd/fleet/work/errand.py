"""An errand under way: its records, and the runs that it starts. Each run is started once, whatever crashes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import anyio

from hopd.drivers import NoRoomError, OutOfReachError
from hopd.errors import NotFoundError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.work.history import History
from hopd.fleet.work.launch import SHELL, RunRequest
from hopd.fleet.work.phases import Facts
from hopd.fleet.work.runs import Runs
from hopd.fleet.work.stalls import StallWatch
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run
from hopd.store.task_records import Attempt, Errand, Phase, Plan, Task
from hopd.tasks import task_group

_STEP_TIMEOUT = 3600
_ROOM_RETRY = 2
_DONE_FOR_EACH_ERRAND: tuple[Role, ...] = ("clone", "setup", "push")
"""The other steps are done once for each attempt, however often it is pushed."""


class ErrandOverError(NotFoundError):
    """The box has been removed, or another errand has taken this one's place."""


@dataclass
class ErrandUnderWay:
    _store: Store
    _lifecycle: BoxLifecycle
    _runs: Runs
    _stalls: StallWatch
    _typed: TypedText
    _clock: Clock
    box: Box
    record: Errand

    async def refresh(self) -> None:
        """Reads all the records again. It has to be called once, before they are used."""
        async with self._store.transaction(write=False):
            delegation = await self._store.delegations.of(self.box.id)
            errand = delegation and delegation.errand
            if not (delegation and errand) or errand.number != self.record.number or errand.phase is Phase.FINISHED:
                raise ErrandOverError(f"{self.box.name} was removed")
            self.task: Task = delegation.task
            self.attempt: Attempt = delegation.attempt
            self.record = errand
            self.history = await History.read(self._store, self.box)

    async def update(self, **changes: object) -> None:
        if (changed := await self._store.delegations.update_errand(self.record, **changes)) is None:
            raise ErrandOverError(f"{self.box.name} was removed")
        self.record = changed

    async def go_on_with(self, attempt: Attempt, phase: Phase) -> None:
        """Begins the next attempt, in the same machine. Call it in a transaction."""
        await self._store.delegations.add(attempt)
        await self.update(number=self.record.number + 1, attempt=attempt.number, phase=phase, resume_at=None)
        await self.update(makes_a_machine=False, restores=None, notice="")

    @property
    def facts(self) -> Facts:
        """As of the last `refresh`."""
        steps = {
            run.role: run
            for run in self.history.steps_of(self.attempt)
            if run.role not in _DONE_FOR_EACH_ERRAND or run.key == self._key(run.role)
        }
        return Facts(self.task, self.attempt, self.record, self.history.save_of(self.attempt), steps)

    def _key(self, role: Role) -> str:
        return f"{role} {self.record.number}"

    def exact(self, masked: str | None, sealed: bytes | None) -> str:
        return self._typed.exact(self.box, masked or "", sealed)

    @property
    def exact_plan(self) -> Plan:
        sealed = self.task.sealed_plan
        return self.task.plan if sealed is None else Plan.model_validate_json(self.exact("", sealed))

    async def resume(self) -> None:
        await self.when_there_is_room(partial(self._lifecycle.resume, self.box))

    async def when_there_is_room(self, work: Callable[[], Awaitable[object]]) -> None:
        """A lost node may never come back, so a stop ends the wait for one."""
        while True:
            try:
                await work()
                return
            except OutOfReachError as error:
                await self.refresh()
                if self.record.cancelled:
                    raise
                await self._store.boxes.set_note(self.box.id, error.message, self._clock())
            except NoRoomError:
                await self.refresh()
            await anyio.sleep(_ROOM_RETRY)

    async def run_command(self, role: Role, command: str, shown: str, cwd: str | None, **env: str) -> Run | None:
        """A step that is a shell command, such as the check."""
        options = self.attempt.options.model_copy(update={"cwd": cwd})
        timeout = self.attempt.timeout or _STEP_TIMEOUT
        return await self.run(
            RunRequest("", command, options, env=env, agent=SHELL, role=role, timeout=timeout, shown=shown)
        )

    async def run(self, request: RunRequest) -> Run | None:
        """Starts the run of that step, unless it has been started before, and waits for its end."""
        await self.refresh()
        run = self.facts.runs.get(request.role)
        if not (run and (run.launched or run.outcome)) and not self.record.is_abandoned:
            await self.resume()
            own = replace(request, key=self._key(request.role), attempt=self.attempt.number)
            run = await self._runs.start(self.box, own)
        if run is None:
            return None
        await self.refresh()
        if self.record.cancelled:  # The stop may have come before there was a run, or just before a crash.
            await self._runs.stop(self.box, run.id)
        async with task_group() as group:
            if run.role == "delegated" and self.task.plan.stall:
                group.start_soon(self._stalls.watch, self.box, run, self.task.plan.stall)
            run = await self._runs.ended(self.box, run)
            group.cancel_scope.cancel()
        await self.refresh()
        return run

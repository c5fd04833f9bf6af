"""A delegation's current attempt: its record, and the runs that it starts. Each is started once, whatever crashes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import anyio

from hopd.drivers import NoRoomError, OutOfReachError
from hopd.errors import NotFoundError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.work.launch import SHELL, RunRequest
from hopd.fleet.work.runs import Runs
from hopd.fleet.work.stalls import StallWatch
from hopd.store.queries import Store
from hopd.store.records import Box, Delegation, Plan, Role, Run
from hopd.tasks import task_group

_STEP_TIMEOUT = 3600
_ROOM_RETRY = 2


@dataclass
class Attempt:
    _store: Store
    _lifecycle: BoxLifecycle
    _runs: Runs
    _stalls: StallWatch
    _typed: TypedText
    _clock: Clock
    box: Box
    record: Delegation

    async def update(self, **changes: object) -> None:
        """With no changes it only reads the record again."""
        delegations, box = self._store.delegations, self.box
        found = await (delegations.update(box.id, **changes) if changes else delegations.of(box.id))
        if found is None:
            raise NotFoundError(f"{box.name} was removed")
        self.record = found

    @property
    def is_abandoned(self) -> bool:
        """If so no run is started, but what has been done is still saved."""
        return self.record.cancelled or bool(self.record.failure)

    def exact(self, masked: str | None, sealed: bytes | None) -> str:
        return self._typed.exact(self.box, masked or "", sealed)

    @property
    def exact_plan(self) -> Plan:
        sealed = self.record.sealed_plan
        return self.record.plan if sealed is None else Plan.model_validate_json(self.exact("", sealed))

    def key(self, role: Role) -> str:
        """An attempt that only pushes shares the runs of the one that did the work, and so does not repeat them."""
        it = self.record
        shared = {"delegated": it.push_of, **dict.fromkeys(("check", "then"), it.checked_in or it.push_of)}
        return f"{role} {shared.get(role) or it.attempt}"

    async def run_of(self, role: Role) -> Run | None:
        return await self._store.runs.with_key(self.box.id, role, self.key(role))

    async def resume(self) -> None:
        await self.when_there_is_room(partial(self._lifecycle.resume, self.box))

    async def when_there_is_room(self, work: Callable[[], Awaitable[object]]) -> None:
        """A lost node may never come back, so a stop ends the wait for one."""
        while True:
            try:
                await work()
                return
            except OutOfReachError as error:
                await self.update()
                if self.record.cancelled:
                    raise
                await self._store.boxes.set_note(self.box.id, error.message, self._clock())
            except NoRoomError:
                pass
            await anyio.sleep(_ROOM_RETRY)

    async def run_command(self, role: Role, command: str, shown: str, cwd: str | None, **env: str) -> Run | None:
        """A step that is a shell command, such as the check."""
        options, timeout = self.record.options.model_copy(update={"cwd": cwd}), self.record.timeout or _STEP_TIMEOUT
        return await self.run(
            RunRequest("", command, options, env=env, agent=SHELL, role=role, timeout=timeout, shown=shown)
        )

    async def run(self, request: RunRequest) -> Run | None:
        """Starts this attempt's run of that role, unless an earlier daemon did, and waits for its end."""
        run = await self.run_of(request.role)
        if not (run and (run.launched or run.outcome)) and not self.is_abandoned:
            await self.resume()
            run = await self._runs.start(self.box, replace(request, key=self.key(request.role)))
        if run is None:
            return None
        await self.update()
        if self.record.cancelled:  # The stop may have come before there was a run, or just before a crash.
            await self._runs.stop(self.box, run.id)
        async with task_group() as group:
            if run.role == "delegated" and self.record.plan.stall:
                group.start_soon(self._stalls.watch, self.box, run, self.record.plan.stall)
            run = await self._runs.ended(self.box, run)
            group.cancel_scope.cancel()
        return run

"""Takes one delegated task from the queue to the archive. Each phase is stored, and can be done again after a crash."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from hopd.drivers import NoRoomError, OutOfReachError
from hopd.errors import HopdError, NotFoundError, UnavailableError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.work.launch import SHELL, RunRequest
from hopd.fleet.work.runs import Runs
from hopd.fleet.work.status import join_messages
from hopd.fleet.work.workdir import Workdirs
from hopd.store.queries import Store
from hopd.store.records import Box, Delegation, Phase, Role, Run, State, Status

_CHECK_TIMEOUT = 3600
_ROOM_RETRY = 2
_VISITS = {"": "", "before": "it was used before its run began", "after": "it was used after its diff was saved"}


@dataclass
class DelegationRunner:
    _store: Store
    _machines: Machines
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _activity: Activities
    _runs: Runs
    _workdirs: Workdirs
    _homes: HomeInstaller
    _asks: Asks
    _notifier: Notifier
    _typed: TypedText
    _clock: Clock
    _boot_slots: anyio.Semaphore
    _box: Box
    _delegation: Delegation
    _source: Path | None
    """The template or snapshot that a queued box is to be a copy of."""

    def __post_init__(self) -> None:
        self._kept_because = ""

    async def run(self) -> None:
        steps: dict[Phase, tuple[Callable[[], Awaitable[None]], Phase]] = {
            Phase.QUEUED: (self._create_box, Phase.PREPARING),
            Phase.PREPARING: (self._prepare, Phase.RUNNING),
            Phase.RUNNING: (self._run_task, Phase.SAVING),
            Phase.SAVING: (self._save, Phase.CHECKING),
            Phase.CHECKING: (self._run_check, Phase.CLOSING),
            Phase.CLOSING: (partial(self._lifecycle.with_lock, self._box, self._archive_or_keep), Phase.FINISHED),
        }
        with suppress(NotFoundError):  # The box has been removed.
            await self._update()
            while (phase := self._delegation.phase) is not Phase.FINISHED:
                step, following = steps[phase]
                changes: dict[str, object] = {}
                try:
                    await step()
                except HopdError as error:
                    await self._update()
                    if self._capacity.closed:
                        await anyio.sleep_forever()  # The next daemon does this step again.
                    changes = {"failure": error.message} | ({"unsaved": error.message} if phase is Phase.SAVING else {})
                await self._advance(following, changes)

    async def _advance(self, phase: Phase, changes: dict[str, object]) -> None:
        async with self._store.transaction():
            await self._update(phase=phase, **changes)
            if phase is Phase.SAVING and self._activity[self._box.id].under_way["client"]:
                await self._store.delegations.mark_visited(self._box.id)  # A client that comes later does this itself.
            if phase is Phase.FINISHED:
                await self._record_outcome()

    async def _update(self, **changes: object) -> None:
        """With no changes it only reads the record again."""
        delegations, box = self._store.delegations, self._box
        found = await (delegations.update(box.id, **changes) if changes else delegations.of(box.id))
        if found is None:
            raise NotFoundError(f"{box.name} was removed")
        self._delegation = found

    @property
    def _is_abandoned(self) -> bool:
        """If so no run is started, but what has been done is still saved."""
        return self._delegation.cancelled or bool(self._delegation.failure)

    def _key(self, role: Role) -> str:
        return f"{role} {self._delegation.attempt}"

    async def _run_of(self, role: Role) -> Run | None:
        return await self._store.runs.with_key(self._box.id, role, self._key(role))

    async def _create_box(self) -> None:
        async def create(box: Box) -> None:
            if box.state is State.QUEUED:
                await self._machines.create_folder(box, self._source)
                await self._machines.start(box)

        async def create_in_turn() -> None:
            async with self._boot_slots:
                await self._update()
                if not self._is_abandoned:
                    await self._lifecycle.with_lock(self._box, create)

        await self._when_there_is_room(create_in_turn)

    async def _resume(self) -> None:
        await self._when_there_is_room(partial(self._lifecycle.resume, self._box))

    async def _when_there_is_room(self, work: Callable[[], Awaitable[object]]) -> None:
        """A lost node may never come back, so a stop ends the wait for one."""
        while True:
            try:
                await work()
                return
            except OutOfReachError as error:
                await self._update()
                if self._delegation.cancelled:
                    raise
                await self._store.boxes.set_note(self._box.id, error.message, self._clock())
            except NoRoomError:
                pass
            await anyio.sleep(_ROOM_RETRY)

    async def _prepare(self) -> None:
        if not self._is_abandoned:
            await self._resume()
            if self._delegation.snapshot_id is None:
                await self._homes.install(self._box)
            workdir = await self._workdirs.describe(self._box, self._delegation.options.cwd, begin=True)
            await self._update(options=self._delegation.options.model_copy(update={"cwd": workdir.cwd}))

    async def _run_task(self) -> None:
        async def request() -> RunRequest:
            it, box = self._delegation, self._box
            earlier = await self._store.runs.latest_with_a_conversation(box.id, "delegated")
            return RunRequest(
                self._key("delegated"),
                self._typed.exact(box, it.prompt, it.sealed_prompt),
                it.options,
                agent=it.agent,
                role="delegated",
                conversation=earlier.conversation if earlier else None,
                timeout=it.timeout,
                shown=it.prompt,
            )

        await self._run_once("delegated", request)

    async def _run_check(self) -> None:
        """The check comes after the save, so that what it builds is not taken for the task's work."""
        it, run = self._delegation, await self._run_of("delegated")

        async def request() -> RunRequest:
            command = self._typed.exact(self._box, it.check_command or "", it.sealed_check)
            timeout = it.timeout or _CHECK_TIMEOUT
            return RunRequest(
                self._key("check"),
                command,
                it.options,
                agent=SHELL,
                role="check",
                timeout=timeout,
                shown=it.check_command,
            )

        if it.check_command and run and run.outcome is Status.DONE:
            await self._run_once("check", request)

    async def _run_once(self, role: Role, request: Callable[[], Awaitable[RunRequest]]) -> None:
        """Starts this attempt's run of that role, unless an earlier daemon did, and waits for its end."""
        run = await self._run_of(role)
        if not (run and (run.launched or run.outcome)) and not self._is_abandoned:
            await self._resume()
            run = await self._runs.start(self._box, await request())
        if run:
            await self._update()
            if self._delegation.cancelled:  # The stop may have come before there was a run, or just before a crash.
                await self._runs.stop(self._box, run.id)
            await self._runs.ended(self._box, run)

    async def _save(self) -> None:
        if await self._run_of("delegated"):
            await self._resume()
            files, unsaved = await self._workdirs.save(self._box, self._delegation.options.cwd)
            await self._update(files=files, unsaved=unsaved)

    async def _archive_or_keep(self, box: Box) -> None:
        await self._update()
        run, (outcome, _) = await self._run_of("delegated"), await self._outcome()
        if box.state not in (State.QUEUED, State.ARCHIVED):
            in_use = await self._is_in_use()
            ran_later = run and await self._store.runs.owner_ran_one_after(box.id, run.ended_at or 0)
            visit = _VISITS["after" if ran_later else self._delegation.visited]
            self._kept_because = self._delegation.unsaved or ("it is in use" if in_use else visit)
            # A `continue` that never got its run leaves the box as it was, which is kept.
            wanted = (
                self._delegation.keep or outcome is Status.RATE_LIMITED or (self._delegation.attempt > 1 and not run)
            )
            if self._kept_because or wanted:
                if not in_use:
                    with suppress(UnavailableError):
                        await self._lifecycle.suspend_locked(box, "when its task ended")
                return
        await self._machines.archive(box)
        await self._asks.withdraw_of_box(box, only_the_daemons=False)

    async def _is_in_use(self) -> bool:
        box_id = self._box.id
        has_other_work = await self._store.sessions.active(box_id) or await self._store.runs.under_way(box_id)
        return bool(has_other_work or self._activity[box_id].under_way["client"])

    async def _outcome(self) -> tuple[Status, str]:
        it, run, check = self._delegation, await self._run_of("delegated"), await self._run_of("check")
        if run is None or run.outcome is None:
            if it.cancelled:
                return Status.CANCELLED, "stopped before it began"
            return Status.FAILED, it.failure or "it could not be started"
        if run.outcome is not Status.DONE or not it.check_command or (check and check.outcome is Status.DONE):
            return run.outcome, run.reason
        if check and check.outcome is Status.CANCELLED:
            return Status.CANCELLED, "stopped during its check"
        if check:
            return Status.FAILED, f"its check failed: {check.reason}"
        if it.cancelled:
            return Status.CANCELLED, "stopped before its check"
        return Status.FAILED, f"its check did not run{it.failure and f': {it.failure}'}"

    async def _record_outcome(self) -> None:
        (outcome, reason), run = await self._outcome(), await self._run_of("delegated")
        kept = self._kept_because and f"kept, because {self._kept_because}"
        reason = join_messages(reason, run.last_message if run else None, kept)
        await self._update(outcome=outcome, reason=reason, ended_at=self._clock())
        await self._notifier.notify(self._box, outcome, reason or (run and run.result) or "")

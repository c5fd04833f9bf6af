"""An errand under way: its records, and the runs that it starts. Each run is started once, whatever crashes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from hopd.core.concurrency import task_group
from hopd.core.errors import NotFoundError
from hopd.drivers import NoRoomError, OutOfReachError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.phases import Facts
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.fleet.runs.launch import SHELL, RunRequest
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.stalls import StallWatch
from hopd.fleet.saves.history import History
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run
from hopd.store.task_records import Attempt, Errand, Phase, Plan, Task

STEP_TIMEOUT = 3600
ROOM_RETRY = 2
_MOST_TIPS = 200
_MOST_REPEATS = 3
_DONE_FOR_EACH_ERRAND: tuple[Role, ...] = ("clone", "setup", "review", "hook", "push")
"""The steps that each errand does anew. The others are done once for each attempt, however often it is pushed."""


async def is_in_use(store: Store, activity: Activities, box: Box) -> bool:
    """Returns whether someone is in the box, or it has work of its own that is no part of its task."""
    has_own_runs = any(run.machine_id is None for run in await store.runs.under_way(box.id))
    return bool(has_own_runs or await store.sessions.active(box.id) or activity[box.id].under_way["client"])


@dataclass(frozen=True)
class Command:
    """A step that is a shell command, such as the check."""

    role: Role
    text: str
    shown: str
    """The command with its secrets masked, which is what the run's record holds."""
    cwd: str | None
    machine: Box | None = None
    """The clean machine to run it in, which must be running. If None, it runs in the task's own machine."""
    step: str = ""
    """A word that tells apart the commands of one role in one clean machine."""
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    is_a_set_up: bool = False
    without_secrets: bool = False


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
    missing_file: str = ""
    """A file that the check's machine lacks, because it was in no commit. It is used only in a notice."""

    async def refresh(self) -> None:
        """Reads all the records again. Call it once before using them. Raises ErrandOverError if the errand is over."""
        async with self._store.transaction(write=False):
            delegation = await self._store.delegations.of(self.box.id)
            if delegation is None:
                raise ErrandOverError(f"{self.box.name} was removed")
            errand = delegation.errand
            if errand.number != self.record.number or errand.phase is Phase.FINISHED:
                raise ErrandOverError(f"{self.box.name} was removed")
            self.task: Task = delegation.task
            self.attempt: Attempt = delegation.attempt
            self.record = errand
            self.history = await History.read(self._store, self.box)
            undelivered = [] if self.task.agent == SHELL else await self._store.messages.undelivered(self.box.id)
            self.messages = [message for message in undelivered if message.state == "waiting"]

    async def update(self, **changes: object) -> None:
        changed = await self._store.delegations.update_errand(self.record, **changes)
        if changed is None:
            raise ErrandOverError(f"{self.box.name} was removed")
        self.record = changed

    async def go_on_with(self, attempt: Attempt, phase: Phase) -> None:
        """Begins the next attempt, in the same machine. Call it in a transaction."""
        await self._store.delegations.add(attempt)
        await self.update(number=self.record.number + 1, attempt=attempt.number, phase=phase, resume_at=None)
        await self.update(makes_a_machine=False, restores=None, notice="")

    @property
    def facts(self) -> Facts:
        """The records that the rules in `phases.py` decide on, as of the last `refresh`."""
        steps = {
            run.role: run
            for run in self.history.steps_of(self.attempt)
            if run.role not in _DONE_FOR_EACH_ERRAND or self._has_started(run)
        }
        return Facts(
            self.task, self.attempt, self.record, self.history.save_of(self.attempt), steps, bool(self.messages)
        )

    @property
    def branch_on_origin(self) -> str:
        return self.record.remote_branch or self.task.branch

    @property
    def own_tips(self) -> list[str]:
        """The commits that a push may replace: the last that hopd pushed, and those that the task saved or pushed.

        A commit that someone else pushed is not among them, even if an attempt added nothing to it.
        """
        tips = [self.record.pushed_commit]
        for save in self.history.saves[-_MOST_TIPS:]:
            tips += [save.head_commit, *save.pushed_by_the_run]
        return [tip for tip in dict.fromkeys(tips) if tip and tip != self.record.their_commit]

    def _key(self, role: Role) -> str:
        return f"{role} {self.record.number}"

    def key_in(self, machine: Box, role: Role, step: str = "") -> str:
        """Returns the key of a step's run in a clean machine."""
        return f"{self._key(role)} {machine.id} {step}".strip()

    def _has_started(self, run: Run) -> bool:
        """Returns whether this errand started the run. The second word of a run's key is its errand's number."""
        return run.key.split()[1:2] == [str(self.record.number)]

    def exact(self, masked: str | None, sealed: bytes | None) -> str:
        """Returns a stored text as it was typed, with its secrets unmasked."""
        return self._typed.exact(self.box, masked or "", sealed)

    @property
    def exact_plan(self) -> Plan:
        """The task's plan as it was typed, with its secrets unmasked."""
        return self._typed.exact_plan(self.box, self.task)

    def now(self) -> float:
        return self._clock()

    async def resume(self) -> None:
        """Wakes the task's own machine, as soon as there is room for it."""
        await self.when_there_is_room(partial(self._lifecycle.resume, self.box))

    async def when_there_is_room(self, work: Callable[[], Awaitable[object]]) -> None:
        """Calls `work` again and again, until there is room for the machine that it needs.

        A lost node may never come back, so a stop ends the wait for one.
        """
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
            await anyio.sleep(ROOM_RETRY)

    def roles_run_in(self, machine: Box) -> set[Role]:
        """Returns the roles of the runs that a clean machine has had since it was made ready."""
        return {run.role for run in self.history.runs if run.machine_id == machine.id} - {"prepare"}

    async def run_command(self, command: Command) -> Run | None:
        """Runs a step that is a shell command, as `run` does. Raises BoxDownError if a clean machine ends under it.

        A step that fails after the daemon's absence has cut its connections is run again, unless it is --then. In a
        clean machine that raises BoxDownError too, so that the step's first try leaves nothing for its second.
        """
        machine = command.machine
        key = self.key_in(machine, command.role, command.step) if machine else ""
        request = RunRequest(
            key,
            command.text,
            self.attempt.options.model_copy(update={"cwd": command.cwd}),
            env=command.env,
            agent=SHELL,
            role=command.role,
            timeout=self.attempt.timeout or STEP_TIMEOUT,
            shown=command.shown,
            notices=command.notices,
            machine=machine,
            files=command.files,
            is_a_set_up=command.is_a_set_up,
            without_secrets=command.without_secrets,
        )
        run = await self.run(request)
        if machine and run and (run.cut_short or self._is_to_be_repeated(run)):
            raise BoxDownError(run.reason)
        for _ in range(_MOST_REPEATS):
            if run and self._is_to_be_repeated(run):
                repeat = replace(request, key=f"{self._key(command.role)} after {run.number}")
                run = await self.run(repeat, in_place_of=run)
        return run

    def _is_to_be_repeated(self, run: Run) -> bool:
        return run.lost_connections and run.role != "then" and not self.record.is_abandoned

    async def run(self, request: RunRequest, *, in_place_of: Run | None = None) -> Run | None:
        """Starts the run of that step, unless it has been started before, and waits for its end.

        In the task's own machine a step is known by its role. In a clean one it is known by the request's key.
        Returns None if the errand was abandoned before the step had a run.
        """
        await self.refresh()
        if request.machine:
            run = next((run for run in self.history.runs if run.key == request.key), None)
        else:
            run = self.facts.runs.get(request.role)
        is_replaced = run is not None and in_place_of is not None and run.id == in_place_of.id
        has_begun = run is not None and (run.launched or run.outcome is not None) and not is_replaced
        if not has_begun and not self.record.is_abandoned:
            if not request.machine:
                await self.resume()
            key = request.key or self._key(request.role)
            run = await self._runs.start(self.box, replace(request, key=key, attempt=self.attempt.number))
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

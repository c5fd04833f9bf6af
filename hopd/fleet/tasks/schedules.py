"""Task files that are applied again and again. A time that was missed is made up for once.

A task is skipped while an earlier run of it is still at work, unless its schedule allows them to overlap.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import anyio

from box_guest.protocol.text import decode
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, NotFoundError, RefusedError, suggest
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.names import check_name
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.fleet.tasks.delegations import Accepted, Delegations
from hopd.fleet.tasks.task_file import TaskFile, read_task_file
from hopd.store.queries import Store
from hopd.store.records import Schedule, Skip, Timing
from hopd.store.sealing import Sealer, schedule_place

MAX_SCHEDULES = 100


@dataclass
class ScheduleRun:
    """What came of applying a schedule's file once."""

    started: list[Accepted]
    skipped: list[Accepted]
    """The tasks that were left out, each with the box in which an earlier run of it is still at work."""


@dataclass
class ScheduleRunner:
    _store: Store
    _delegations: Delegations
    _projects: ProjectDefinitions
    _capacity: Capacity
    _secrets: SecretStore
    _sealer: Sealer
    _notifier: Notifier
    _locks: Locks
    _events: Events
    _clock: Clock

    async def run_forever(self) -> None:
        while not self._capacity.closed:
            changed = self._events.watch(Topic.rows("schedules"))
            async with task_group() as group:
                for schedule in await self._store.schedules.due(self._clock()):
                    group.start_soon(self._apply_due, schedule)
            soonest = await self._store.schedules.next_due()
            wait = None if soonest is None else min(soonest - self._clock(), LONGEST_WAIT)
            with anyio.move_on_after(wait):
                await changed.wait()

    async def _apply_due(self, schedule: Schedule) -> None:
        """Starts the tasks of a schedule whose time has come, or tells its owner why it could not.

        The schedule's next time is stored together with its tasks, so that no crash starts them twice or not at all.
        """
        timetable = Timetable(schedule.timing)
        now = self._clock()
        schedules = self._store.schedules
        advance = partial(schedules.advance, schedule, timetable.next_after(now, schedule.next_at))
        user = await self._store.users.get(schedule.user_id)
        try:
            if user is None:
                raise NotFoundError("the schedule's owner is gone")
            who = replace(Principal.of_user(user, None), tokens=tuple(schedule.tokens))
            await self.apply(who, schedule, ignore_progress, advance)
        except HopdError as error:
            if self._capacity.closed:
                return
            failure = self._secrets.mask(schedule.user_id, str(error))[:500]
            async with self._store.transaction():
                await advance()
                await schedules.record(schedule, now, failure)
                await self._notifier.notify_user(
                    schedule.user_id, f"the schedule {schedule.name} started nothing", failure
                )

    async def apply(
        self,
        who: Principal,
        schedule: Schedule,
        progress: Progress,
        advance: Callable[[], Awaitable[None]] | None = None,
    ) -> ScheduleRun:
        """Delegates the tasks in the schedule's file. `advance` is called in the transaction that accepts them."""
        data = self._sealer.open(schedule.sealed, schedule_place(schedule.user_id, schedule.name))
        file = read_task_file(data, await self._projects.finder(who))

        async def record(skipped: list[Accepted], _started: list[Accepted]) -> None:
            now = self._clock()
            skips = [Skip(key=task.request.key or "", box=task.boxes[0].name, skipped_at=now) for task in skipped]
            await self._store.schedules.record(schedule, now, "")
            await self._store.schedules.add_skips(schedule, skips)
            if advance:
                await advance()

        async def delegate() -> ScheduleRun:
            stamp = await self._free_stamp(who, schedule, file)
            at_work = {} if schedule.overlap else await self._store.schedules.boxes_at_work(schedule)
            for request in file.requests:  # A task that comes after a skipped one has nothing to start from.
                if request.key and request.plan.after in at_work:
                    at_work.setdefault(request.key, at_work[request.plan.after])
            skipped = [
                Accepted(request, [at_work[request.key]], is_new=False)
                for request in file.requests
                if request.key in at_work
            ]
            requests = [
                request for request in file.stamped(schedule.name, stamp) if request.key_in_schedule not in at_work
            ]
            started = await self._delegations.delegate(who, requests, progress, file.limits, partial(record, skipped))
            return ScheduleRun(started, skipped)

        return await self._locks.run_locked(("schedules", who.user_id), delegate)

    async def _free_stamp(self, who: Principal, schedule: Schedule, file: TaskFile) -> str:
        """Returns a time stamp that gives the file's tasks keys which have not been used.

        The stamp names the minute, and the second too if that minute has been used.
        """
        while True:
            moment = Timetable(schedule.timing).local(self._clock())
            for stamp in (f"{moment:%Y%m%d-%H%M}", f"{moment:%Y%m%d-%H%M%S}"):
                keys = [request.key for request in file.stamped(schedule.name, stamp)]
                if not await self._store.delegations.any_key(who.user_id, keys):
                    return stamp
            await anyio.sleep(1)


@dataclass
class Schedules(Operations):
    _store: Store
    _delegations: Delegations
    _projects: ProjectDefinitions
    _runner: ScheduleRunner
    _secrets: SecretStore
    _sealer: Sealer
    _clock: Clock

    @operation(Action.ACCOUNT, Action.CREATE, Action.WORK)
    async def set(self, who: Principal, name: str, timing: Timing, data: bytes, *, overlap: bool = False) -> Schedule:
        """Stores or replaces a schedule. Its file is checked now, so that a mistake shows before the night."""
        name = check_name(name, "schedule")
        file = read_task_file(data, await self._projects.finder(who))
        now = self._clock()
        await self._delegations.plan(who, file.stamped(name, "00000000-000000"), file.limits)
        schedule = Schedule(
            user_id=who.user_id,
            name=name,
            timing=timing,
            sealed=self._sealer.seal(data, schedule_place(who.user_id, name)),
            tasks=len(file.requests),
            tokens=list(who.tokens),
            next_at=Timetable(timing).next_after(now, now),
            overlap=overlap,
        )
        async with self._store.transaction():
            others = [other for other in await self._store.schedules.of(who.user_id) if other.name != name]
            if len(others) >= MAX_SCHEDULES:
                raise RefusedError(f"a user may have {MAX_SCHEDULES} schedules", "remove one with schedule rm")
            if earlier := await self._store.schedules.get(who.user_id, name):
                schedule = self._in_place_of(earlier, schedule, data, file)
            await self._store.schedules.put(schedule)
        return schedule

    def _in_place_of(self, earlier: Schedule, schedule: Schedule, data: bytes, file: TaskFile) -> Schedule:
        """Returns the schedule with as much of the earlier one's state as is still true.

        Above all it keeps its next time unless its times have changed. Otherwise a script that sets it more often
        than it is due would keep it from ever running.
        """
        keys = {request.key for request in file.requests}
        kept: dict[str, object] = {
            "last_at": earlier.last_at,
            "is_paused": earlier.is_paused,
            "skips": [skip for skip in earlier.skips if skip.key in keys],
        }
        has_the_same_period = schedule.timing.every is not None and schedule.timing.every == earlier.timing.every
        if has_the_same_period or schedule.timing == earlier.timing:
            kept["next_at"] = earlier.next_at
        if earlier.failure and self._sealer.open(earlier.sealed, schedule_place(earlier.user_id, earlier.name)) == data:
            kept["failure"] = earlier.failure
        return schedule.model_copy(update=kept)

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[Schedule]:
        return await self._store.schedules.of(who.user_id)

    @operation(Action.ACCOUNT, Action.CREATE, Action.WORK)
    async def run(self, who: Principal, name: str, progress: Progress) -> ScheduleRun:
        """Starts the schedule's tasks now, in addition to its usual times."""
        return await self._runner.apply(who, await self._find(who, name), progress)

    @operation(Action.ACCOUNT)
    async def with_its_file(self, who: Principal, name: str) -> tuple[Schedule, str]:
        """Returns the schedule, and its task file with secrets masked."""
        schedule = await self._find(who, name)
        data = self._sealer.open(schedule.sealed, schedule_place(who.user_id, schedule.name))
        return schedule, self._secrets.mask(who.user_id, decode(data))

    @operation(Action.ACCOUNT)
    async def pause(self, who: Principal, name: str) -> Schedule:
        async with self._store.transaction():
            paused = (await self._find(who, name)).model_copy(update={"is_paused": True})
            await self._store.schedules.put(paused)
        return paused

    @operation(Action.ACCOUNT, Action.CREATE, Action.WORK)
    async def resume(self, who: Principal, name: str) -> Schedule:
        """Lets the schedule go on. The times that it has been paused over are not made up for."""
        async with self._store.transaction():
            schedule = await self._find(who, name)
            now = self._clock()
            next_at = schedule.next_at
            if schedule.is_paused and next_at <= now:
                next_at = Timetable(schedule.timing).next_after(now, next_at)
            schedule = schedule.model_copy(update={"is_paused": False, "next_at": next_at})
            await self._store.schedules.put(schedule)
        return schedule

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, name: str) -> None:
        await self._store.schedules.delete(await self._find(who, name))

    async def _find(self, who: Principal, name: str) -> Schedule:
        by_name = {schedule.name: schedule for schedule in await self._store.schedules.of(who.user_id)}
        if name.lower() not in by_name:
            raise NotFoundError(f"there is no schedule {name[:60]!r}", suggest(name, by_name, "schedule ls lists them"))
        return by_name[name.lower()]

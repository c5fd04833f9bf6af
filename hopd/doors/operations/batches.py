"""Handles task files, schedules, the digest and usage."""

import time

from hopd.api import batches
from hopd.api.batches import AppliedView
from hopd.api.fields import Removed
from hopd.core.errors import blaming
from hopd.doors.operations.call import Call, handler
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.timetable import parse_timing
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.tasks.delegations import Accepted
from hopd.fleet.tasks.task_file import read_task_file
from hopd.fleet.views.models import view_schedule

_MOST_NAMED = 20
_USUAL_PERIOD = "24h"


@handler
async def apply(call: Call, request: batches.Apply) -> list[AppliedView]:
    find_project = await call.fleet.projects.finder(call.who)
    with blaming("file"):
        file = read_task_file(request.file, find_project)
    if request.dry_run:
        accepted = await call.fleet.delegations.plan(call.who, file.requests, file.limits)
    else:
        accepted = await call.fleet.delegations.delegate(call.who, file.requests, call.tell, file.limits)
    return await _report(call, accepted, is_dry_run=request.dry_run)


async def _report(call: Call, accepted: list[Accepted], *, is_dry_run: bool = False) -> list[AppliedView]:
    """Returns what became of each task, and tells of those that were skipped although their owner may want them."""
    views = await call.fleet.reports.applied(call.who, accepted)
    if not is_dry_run:
        call.subject.extend(view.name for view in views if view.created)
    skipped = [view for view in views if not view.created]
    failed = [view.name for view in skipped if view.status in BAD_OUTCOMES and not view.differs]
    if failed:
        command = f"retry {' '.join(failed)}" if len(failed) <= _MOST_NAMED else "retry --label K=V --status failed"
        call.tell(f"skipped {_some_of(failed)}, which failed before; to run that work again: {command}")
    different = [view.name for view in skipped if view.differs]
    if different:
        advice = "to run the new one, give it a new key, or rm the box"
        call.tell(f"skipped {_some_of(different)}, whose key now names a different task; {advice}")
    return views


def _some_of(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    return listed if len(names) <= _MOST_NAMED else f"{listed} and {len(names) - _MOST_NAMED} more"


@handler
async def set_schedule(call: Call, request: batches.SetSchedule) -> batches.ScheduleView:
    timing = parse_timing(request.every, request.at, request.days, request.tz)
    schedule = await call.fleet.schedules.set(call.who, request.name, timing, request.file, overlap=request.overlap)
    return view_schedule(schedule)


@handler
async def list_schedules(call: Call, request: batches.ListSchedules) -> list[batches.ScheduleView]:
    return [view_schedule(schedule) for schedule in await call.fleet.schedules.all(call.who)]


@handler
async def show_schedule(call: Call, request: batches.ShowSchedule) -> batches.ScheduleDetail:
    schedule, file = await call.fleet.schedules.with_its_file(call.who, request.name)
    started = await call.fleet.reports.batches_of_a_schedule(call.who, schedule.name)
    return batches.ScheduleDetail(**dict(view_schedule(schedule)), file=file, batches=started)


@handler
async def pause_schedule(call: Call, request: batches.PauseSchedule) -> batches.ScheduleView:
    return view_schedule(await call.fleet.schedules.pause(call.who, request.name))


@handler
async def resume_schedule(call: Call, request: batches.ResumeSchedule) -> batches.ScheduleView:
    return view_schedule(await call.fleet.schedules.resume(call.who, request.name))


@handler
async def run_schedule(call: Call, request: batches.RunSchedule) -> list[AppliedView]:
    run = await call.fleet.schedules.run(call.who, request.name, call.tell)
    started = await _report(call, run.started)
    skipped = await call.fleet.reports.applied(call.who, run.skipped)
    return started + [view.model_copy(update={"still_at_work": True}) for view in skipped]


@handler
async def remove_schedule(call: Call, request: batches.RemoveSchedule) -> Removed:
    await call.fleet.schedules.remove(call.who, request.name)
    return Removed(removed=[request.name.lower()])


def period_of(request: batches.ReadDigest) -> float:
    """Returns how many seconds the digest looks back. `never` sets no limit."""
    since = _USUAL_PERIOD if request.since is None else request.since
    return seconds(since, "--since") or time.time()


@handler
async def read_digest(call: Call, request: batches.ReadDigest) -> batches.Digest:
    return await call.fleet.digests.digest(call.who, period_of(request), parse_labels(request.labels))


@handler
async def read_usage(call: Call, request: batches.ReadUsage) -> batches.Spending:
    return await call.fleet.ledger.spending(call.who, request.since, request.month, request.by)

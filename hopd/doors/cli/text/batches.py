"""The text of the commands for task files and their schedules."""

import time

from box_guest.protocol.durations import duration_in_words
from hopd.api import batches
from hopd.api.batches import AppliedView, ScheduleView
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter
from hopd.fleet.base.timetable import Timetable, parse_timing


@presenter
def apply(screen: Screen, request: batches.Apply, applied: list[AppliedView]) -> str:
    return _table_of(screen, applied, "would be queued" if request.dry_run else "queued")


@presenter
def run_schedule(screen: Screen, request: batches.RunSchedule, applied: list[AppliedView]) -> str:
    return _table_of(screen, applied, "queued")


def _table_of(screen: Screen, applied: list[AppliedView], if_new: str) -> str:
    def fate_of(box: AppliedView) -> str:
        if box.created:
            return if_new
        if box.still_at_work:
            return "still at work, so its task was skipped"
        if box.differs:
            return f"applied before, as a different task: {box.status}"
        return f"applied before: {box.status}"

    return rendering.table(("BOX", "IS", "KEY"), ((box.name, fate_of(box), box.key) for box in applied), screen.width)


@presenter
def set_schedule(screen: Screen, request: batches.SetSchedule, schedule: ScheduleView) -> str:
    timetable = Timetable(parse_timing(request.every, request.at, request.days, request.tz))
    seconds_left = max(1, round(schedule.next_at - time.time()))
    whole_minutes = seconds_left // 60 * 60
    next_run = (
        f"{timetable.local(schedule.next_at):%a %Y-%m-%d %H:%M}, in {duration_in_words(whole_minutes or seconds_left)}"
    )
    return f"{schedule.name} runs {schedule.when}; next on {next_run}\n"


@presenter
def list_schedules(screen: Screen, request: batches.ListSchedules, schedules: list[ScheduleView]) -> str:
    rows = []
    for schedule in schedules:
        last_run = f"{rendering.age(schedule.last_at)} ago" if schedule.last_at else ""
        if schedule.skipped:
            last_run += f"; skipped {rendering.count_of(len(schedule.skipped), 'task')}, still at work"
        when = f"{schedule.when}, and may overlap" if schedule.overlap else schedule.when
        next_run = f"in {rendering.time_until(schedule.next_at)}"
        rows.append((schedule.name, schedule.tasks, when, next_run, schedule.failure or last_run))
    return rendering.table(("NAME", "TASKS", "WHEN", "NEXT", "LAST"), rows, screen.width, wrap=True)

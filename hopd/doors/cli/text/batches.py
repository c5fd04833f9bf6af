"""The text of the commands for task files and their schedules."""

import time

from box_guest.protocol.durations import duration_in_words
from box_guest.protocol.text import block, line
from hopd.api import batches
from hopd.api.batches import AppliedView, ScheduleView
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter
from hopd.fleet.base.timetable import Timetable, parse_timing

_BOXES_NAMED = 20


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
    if schedule.is_paused:
        return f"{_how_it_stands(schedule)}\n"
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
        next_run = "paused" if schedule.is_paused else f"in {rendering.time_until(schedule.next_at)}"
        rows.append((schedule.name, schedule.tasks, when, next_run, schedule.failure or last_run))
    return rendering.table(("NAME", "TASKS", "WHEN", "NEXT", "LAST"), rows, screen.width, wrap=True)


def _how_it_stands(schedule: ScheduleView) -> str:
    if schedule.is_paused:
        return f"{schedule.name} is paused; schedule resume {schedule.name} has it run {schedule.when} again"
    return f"{schedule.name} runs {schedule.when}; next in {rendering.time_until(schedule.next_at)}"


@presenter
def pause_schedule(screen: Screen, request: batches.PauseSchedule, schedule: ScheduleView) -> str:
    return f"{_how_it_stands(schedule)}\n"


@presenter
def resume_schedule(screen: Screen, request: batches.ResumeSchedule, schedule: ScheduleView) -> str:
    return f"{_how_it_stands(schedule)}\n"


@presenter
def show_schedule(screen: Screen, request: batches.ShowSchedule, schedule: batches.ScheduleDetail) -> str:
    """All but the file is in comments, so that the output can go back into `schedule set`."""
    sentences = [_how_it_stands(schedule)]
    if schedule.failure:
        sentences.append(f"The last time, it started nothing: {schedule.failure}")
    for batch in schedule.batches:
        boxes = [f"{box.name} ({box.status})" for box in batch.boxes[:_BOXES_NAMED]]
        rest = f" and {len(batch.boxes) - len(boxes)} more" if len(batch.boxes) > len(boxes) else ""
        sentences.append(f"{rendering.age(batch.started_at)} ago: {', '.join(boxes)}{rest}")
    comments = "".join(f"# {line(sentence)}\n" for sentence in sentences)
    return comments + block(schedule.file).rstrip("\n") + "\n"

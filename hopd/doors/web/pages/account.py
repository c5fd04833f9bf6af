"""The pages about what a user has beside their boxes: projects, schedules, the trash and spending."""

import time
from typing import NamedTuple

from hopd.api.batches import Spending
from hopd.doors.web.live import View, Visit
from hopd.doors.web.pages.lists import PAGE, pager, skipped
from hopd.fleet.views.models import view_schedule

_DAY = 24 * 3600
_PERIODS = (7, 30, 90)
_USUAL_PERIOD = 30
_MOST_ROWS = 20


async def projects(visit: Visit) -> View:
    views = await visit.fleet.projects.all(visit.who)
    cards = {view.name: visit.parts.project(view) for view in views} or {"none": visit.parts.no_projects()}
    return View("list", {"title": "Projects", "place": "projects"}, {"items": cards})


async def project(visit: Visit) -> View:
    detail = await visit.fleet.projects.show(visit.who, visit["name"])
    items = {"project": visit.parts.project(detail), "file": visit.parts.project_file(detail)}
    return View("list", {"title": detail.name, "place": "projects"}, {"items": items})


async def schedules(visit: Visit) -> View:
    views = [view_schedule(schedule) for schedule in await visit.fleet.schedules.all(visit.who)]
    cards = {view.name: visit.parts.schedule(view) for view in views} or {"none": visit.parts.no_schedules()}
    return View("list", {"title": "Schedules", "place": "schedules"}, {"items": cards})


async def schedule(visit: Visit) -> View:
    stored, file = await visit.fleet.schedules.with_its_file(visit.who, visit["name"])
    batches = await visit.fleet.reports.batches_of_a_schedule(visit.who, stored.name)
    items = {
        "schedule": visit.parts.schedule(view_schedule(stored)),
        "batches": visit.parts.scheduled_batches(batches),
        "file": visit.parts.file_card("Its task file", file),
    }
    return View("list", {"title": stored.name, "place": "schedules"}, {"items": items})


async def trash(visit: Visit) -> View:
    boxes = await visit.fleet.trash.contents(visit.who, PAGE + 1, skipped(visit))
    cards = {box.id: visit.parts.trashed(box) for box in boxes[:PAGE]} or {"none": visit.parts.empty_trash()}
    return View("list", {"title": "Trash", "place": "trash"}, {"items": cards | pager(visit, len(boxes) > PAGE)})


class Day(NamedTuple):
    date: str
    cost_usd: float


def _every_day(by_day: Spending, count: int) -> list[Day]:
    """Returns each of the last days in UTC, with those on which nothing was spent."""
    costs = {getattr(row, "day", ""): row.cost_usd for row in by_day.rows}
    moments = [by_day.until - days_ago * _DAY for days_ago in reversed(range(count))]
    dates = [time.strftime("%Y-%m-%d", time.gmtime(moment)) for moment in moments]
    return [Day(date, costs.get(date, 0)) for date in dates]


async def spending(visit: Visit) -> View:
    ledger = visit.fleet.ledger
    count = visit.number("days") or _USUAL_PERIOD
    count = count if count in _PERIODS else _USUAL_PERIOD
    since_midnight = f"{(count - 1) * _DAY + int(time.time() % _DAY) + 1}s"
    by_day = await ledger.spending(visit.who, since_midnight, None, ["day"])
    items = {"chart": visit.parts.cost_chart(by_day, _every_day(by_day, count), _PERIODS)}
    for key in ("project", "model"):
        rows = (await ledger.spending(visit.who, since_midnight, None, [key])).rows
        items[key] = visit.parts.costs_by(key, rows[:_MOST_ROWS], len(rows))
    return View("list", {"title": "Spending", "place": "spending"}, {"items": items})

"""Pages about many boxes: the digest, the list and batches, and the form for a new task."""

from hopd.api.boxes import MAX_SEARCH
from hopd.api.tasks import MAX_COPIES
from hopd.api.vocabulary import State
from hopd.core.errors import UsageError
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.lists import PAGE, ask_cards, pager, skipped
from hopd.fleet.views.digest import SECTIONS, Brief, forge_in_words, skips_in_words, with_the_same_reason

_DIGEST_PERIOD = 24 * 3600
_MOST_IN_A_SECTION = 20
_MOST_IN_ONE_SECTION = 200
"""The limit on a page that has only one section, and on the failures that are searched for like ones."""


async def first_page(visit: Visit) -> View:
    """Shows the digest or, if the query has a search or a page number, the list of boxes."""
    if visit.text("q").strip() or visit.text("page"):
        return await _listing(visit)
    return await _digest(visit)


async def _digest(visit: Visit) -> View:
    only = visit.text("section")
    limit = _MOST_IN_ONE_SECTION if only else _MOST_IN_A_SECTION
    brief = await visit.fleet.digests.brief(visit.who, _DIGEST_PERIOD, limit, limit_of_failures=_MOST_IN_ONE_SECTION)
    rows: Region = {
        f"schedule {schedule.name}": visit.parts.failed_schedule(schedule) for schedule in brief.failed_schedules
    }
    rows |= {f"forge {text}": visit.parts.failing_forge(text) for text in map(forge_in_words, brief.failing_forges)}
    rows |= {f"skip {text}": visit.parts.skipped_task(text) for text in skips_in_words(brief.skipped_tasks)}
    for name, title in (SECTIONS | {"others": "Other boxes"}).items():
        if only in ("", name):
            rows |= _section(visit, brief, name, title, limit)
    if not rows:
        _, archived = await visit.fleet.reports.recent(visit.who, {}, 0)
        rows = {"none": visit.parts.no_match() if only else visit.parts.no_boxes(archived)}
    removed = (
        await visit.fleet.trash.among(visit.who, visit.text("removed").split(",")) if visit.text("removed") else []
    )
    regions = {
        "counts": {"counts": visit.parts.digest_counts(brief)},
        "undo": {"undo": visit.parts.undo(removed)} if removed else {},
        "asks": {} if only else await ask_cards(visit, await visit.fleet.inbox.open(visit.who)),
        "boxes": rows,
    }
    return View("fleet", {"search": ""}, regions)


def _section(visit: Visit, brief: Brief, name: str, title: str, limit: int) -> Region:
    entries = getattr(brief, name)
    if not entries:
        return {}
    groups = (with_the_same_reason(entries) if name == "failed" else [[entry] for entry in entries])[:limit]
    has_all = "all" if visit.text("section") else name
    rows = {name: visit.parts.section(title, brief.counts[name], sum(map(len, groups)), has_all)}
    can_be_chosen = {entry.id for entry in entries if name == "ready" and entry.branch and entry.files}
    rows |= {entry.id: visit.parts.box_row(entry, alike, entry.id in can_be_chosen) for entry, *alike in groups}
    if can_be_chosen:
        rows["chosen"] = visit.parts.with_the_chosen(brief.counts[name] - len(groups), has_all)
    return rows


async def _listing(visit: Visit) -> View:
    """Lists the boxes that match the search. Questions are left out, or they would push these off a small screen."""
    search = visit.text("q").strip()
    skip = skipped(visit)
    if len(search) > MAX_SEARCH:
        raise UsageError(f"a search is at most {MAX_SEARCH} characters")
    boxes, counts = await visit.fleet.reports.most_urgent(visit.who, search, PAGE, skip)
    rows = {box.id: visit.parts.box_row(box) for box in boxes} or {"none": visit.parts.no_match()}
    regions = {
        "counts": {"counts": visit.parts.counts(*counts)},
        "undo": {},
        "asks": {},
        "boxes": rows | pager(visit, skip + PAGE < sum(counts)),
    }
    return View("fleet", {"search": search}, regions)


async def ask(visit: Visit) -> View:
    question = await visit.fleet.inbox.find(visit.who, visit["ask"])
    box = await visit.fleet.boxes.find(visit.who, question.box_id)
    return View("ask", {"box": box}, {"asks": await ask_cards(visit, [question])})


async def new_task(visit: Visit) -> View:
    images = [image["name"] for image in visit.fleet.images.all(visit.who) if image["agent"]]
    boxes, _ = await visit.fleet.reports.recent(visit.who, {}, 0)
    sources = [box.name for box in boxes if box.state not in (State.ARCHIVED, State.QUEUED) and box.image in images]
    projects = [project.name for project in await visit.fleet.projects.all(visit.who)]
    choices = {"projects": projects, "images": images, "sources": sorted(sources), "most_copies": MAX_COPIES}
    return View("new_task", choices | {"given": await _given(visit)}, {})


async def _given(visit: Visit) -> dict[str, str]:
    """Returns what the form begins with: a project, or what was asked of an earlier task."""
    if not visit.text("like"):
        return {"project": visit.text("project")} if visit.text("project") else {}
    delegation = await visit.fleet.delegations.of(
        visit.who, await visit.fleet.boxes.find(visit.who, visit.text("like"))
    )
    if delegation is None:
        return {}
    plan = delegation.task.plan
    own = {"repo": plan.repo, "check": delegation.attempt.check_command, "model": delegation.attempt.options.model}
    given = {name: value or "" for name, value in own.items() if name not in plan.from_project}
    return {"repo": "", "check": "", **given, "text": delegation.task.text, "project": plan.project or ""}


async def batch(visit: Visit) -> View:
    """Shows a batch's boxes side by side. If all of those shown have the same task, it is shown once, above them."""
    fleet = visit.fleet
    skip = skipped(visit)
    boxes = await fleet.delegations.batch(visit.who, visit["batch"])
    shown = await fleet.reports.receipts(visit.who, boxes[skip : skip + PAGE] or boxes[-PAGE:])
    shared_task = shown[0].task if len({box.task for box in shown}) == 1 else None
    may_be_busy = len(boxes) > len(shown) or any(box.busy for box in shown)
    regions = {
        "heading": {"heading": visit.parts.batch_heading(visit["batch"], len(boxes), shared_task, may_be_busy)},
        "attempts": {box.id: visit.parts.attempt(box, shared_task is None) for box in shown},
        "pager": pager(visit, skip + PAGE < len(boxes)),
    }
    return View("batch", {}, regions)

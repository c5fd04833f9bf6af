"""Pages about many boxes: the digest, the list, batches and schedules, and those that start or remove boxes."""

from box_guest.protocol.durations import duration_in_words
from hopd.api.tasks import MAX_COPIES
from hopd.api.vocabulary import State
from hopd.core.errors import UsageError
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.lists import PAGE, ask_cards, pager, skipped
from hopd.fleet.views.digest import SECTIONS, forge_in_words, skips_in_words
from hopd.fleet.views.models import view_schedule
from hopd.store.records import Box

_DIGEST_PERIOD = 24 * 3600
_MOST_IN_A_SECTION = 20
_LONGEST_SEARCH = 200


async def first_page(visit: Visit) -> View:
    """Shows the digest or, if the query has a search or a page number, the list of boxes."""
    if visit.text("q").strip() or visit.text("page"):
        return await _listing(visit)
    return await _digest(visit)


async def _digest(visit: Visit) -> View:
    brief = await visit.fleet.digests.brief(visit.who, _DIGEST_PERIOD, _MOST_IN_A_SECTION)
    rows: Region = {
        f"schedule {schedule.name}": visit.parts.failed_schedule(schedule) for schedule in brief.failed_schedules
    }
    rows |= {f"forge {text}": visit.parts.failing_forge(text) for text in map(forge_in_words, brief.failing_forges)}
    rows |= {f"skip {text}": visit.parts.skipped_task(text) for text in skips_in_words(brief.skipped_tasks)}
    for name, title in (SECTIONS | {"others": "Other boxes"}).items():
        if entries := getattr(brief, name):
            rows[name] = visit.parts.section(title, brief.counts[name], len(entries))
            rows |= {entry.id: visit.parts.box_row(entry) for entry in entries}
    if not rows:
        _, archived = await visit.fleet.reports.recent(visit.who, {}, 0)
        rows = {"none": visit.parts.no_boxes(archived)}
    regions = {
        "counts": {"counts": visit.parts.digest_counts(brief)},
        "asks": await ask_cards(visit, await visit.fleet.inbox.open(visit.who)),
        "boxes": rows,
    }
    return View("fleet", {"search": ""}, regions)


async def _listing(visit: Visit) -> View:
    """Lists the boxes that match the search. Questions are left out, or they would push these off a small screen."""
    search = visit.text("q").strip()
    skip = skipped(visit)
    if len(search) > _LONGEST_SEARCH:
        raise UsageError(f"a search is at most {_LONGEST_SEARCH} characters")
    boxes, counts = await visit.fleet.reports.most_urgent(visit.who, search, PAGE, skip)
    rows = {box.id: visit.parts.box_row(box) for box in boxes} or {"none": visit.parts.no_match()}
    regions = {
        "counts": {"counts": visit.parts.counts(*counts)},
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
    return View("new_task", choices, {})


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


async def schedules(visit: Visit) -> View:
    views = [view_schedule(schedule) for schedule in await visit.fleet.schedules.all(visit.who)]
    cards = {view.name: visit.parts.schedule(view) for view in views} or {"none": visit.parts.no_schedules()}
    return View("schedules", {}, {"schedules": cards})


async def _removal(visit: Visit, boxes: list[Box], address: str) -> View:
    """Asks whether to remove the boxes, and says what would be lost. `address` is the path of the box or the batch."""
    losses = await visit.fleet.reports.at_stake(visit.who, boxes)
    kept_for = duration_in_words(visit.fleet.trash.kept_for(visit.who))
    return View("removal", {"boxes": boxes, "losses": losses, "address": address, "kept_for": kept_for}, {})


async def box_removal(visit: Visit) -> View:
    box = await visit.box()
    return await _removal(visit, [box], f"/boxes/{box.id}")


async def batch_removal(visit: Visit) -> View:
    boxes = await visit.fleet.delegations.batch(visit.who, visit["batch"])
    return await _removal(visit, boxes, f"/batches/{visit['batch']}")

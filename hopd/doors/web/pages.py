"""What each page of the dashboard shows."""

from contextlib import suppress
from urllib.parse import urlencode

from hopd.doors import narration
from hopd.doors.receipts import receipt
from hopd.doors.web.conversation import Events, conversation, cut
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.patches import split_patch
from hopd.errors import NotFoundError
from hopd.fleet.work.launch import SHELL
from hopd.store.records import Ask, Box, Run, Session, State

PAGE = 50


async def _asks(visit: Visit, asks: list[Ask]) -> Region:
    region: Region = {}
    for ask in asks[:PAGE]:
        with suppress(NotFoundError):
            region[ask.id] = visit.parts.ask(ask, await visit.fleet.boxes.find(visit.who, ask.box_id))
    return region


def _pager(visit: Visit, has_more: bool) -> Region:
    number = visit.number("page") or 0
    before, after = ("?" + urlencode({"q": visit.text("q"), "page": number + step}) for step in (-1, 1))
    return {"pager": visit.parts.pager(number and before, has_more and after)} if number or has_more else {}


async def fleet(visit: Visit) -> View:
    search, skip = visit.text("q").strip(), PAGE * (visit.number("page") or 0)
    boxes, counts = await visit.fleet.reports.most_urgent(visit.who, search, PAGE, skip)
    rows = {box.id: visit.parts.box_row(box) for box in boxes} or {"none": visit.parts.no_boxes(search or skip)}
    regions = {
        "counts": {"counts": visit.parts.counts(*counts)},
        "asks": await _asks(visit, await visit.fleet.inbox.open(visit.who)),
        "boxes": rows | _pager(visit, skip + PAGE < sum(counts)),
    }
    return View("fleet", {"search": search}, regions)


async def ask(visit: Visit) -> View:
    found = await visit.fleet.inbox.find(visit.who, visit["ask"])
    box = await visit.fleet.boxes.find(visit.who, found.box_id)
    return View("ask", {"box": box}, {"asks": await _asks(visit, [found])})


async def _frame(visit: Visit, box: Box) -> dict[str, Region]:
    """What every page of one box has."""
    fleet, parts = visit.fleet, visit.parts
    detail = await fleet.reports.detail(visit.who, box)
    facts = receipt(detail, detail.run) if detail.run else {}
    if detail.run and detail.run.ended_at is None:
        del facts["took"]
    surfaces = await fleet.surfaces.all(visit.who, box)
    asks = [it for it in await fleet.inbox.open(visit.who) if it.box_id == box.id]
    return {
        "heading": {"heading": parts.box_heading(detail)},
        "asks": await _asks(visit, asks),
        "facts": {
            "receipt": parts.receipt(detail, {name: value for name, value in facts.items() if value}),
            "links": parts.links(surfaces, detail.ports),
            "about": parts.about(detail),
        },
    }


async def box(visit: Visit) -> View:
    fleet = visit.fleet
    found = await fleet.boxes.find(visit.who, visit["box"])
    runs, sessions = await fleet.logs.runs(visit.who, found), await fleet.logs.sessions(visit.who, found)
    shown = await _choose(visit, found, runs, sessions)
    regions = await _frame(visit, found)
    regions["choices"] = {"choices": visit.parts.choices(found, runs, sessions, shown)}
    agent = fleet.logs.agent_of(visit.who, found)
    if isinstance(shown, Run):
        regions["talk"] = await _run(visit, found, shown)
    elif shown:
        regions["talk"] = await _session(visit, found, shown, agent or SHELL)
    else:
        delegation = await fleet.delegations.of(visit.who, found)
        regions["talk"] = {"none": visit.parts.no_run(found, agent, delegation and cut(delegation.task))}
    active = next((it for it in sessions if it.state == "active"), None)
    is_free = found.state not in (State.ARCHIVED, State.QUEUED) and all(run.outcome for run in runs)
    can_talk = shown == active if active else agent and is_free
    regions["turn"] = {"turn": visit.parts.turn(found, active)} if can_talk else {}
    return View("box", {"box": found, "tab": "talk"}, regions)


async def _choose(visit: Visit, box: Box, runs: list[Run], sessions: list[Session]) -> Run | Session | None:
    if number := visit.number("run"):
        return await visit.fleet.logs.find_run(visit.who, box, number)
    if wanted := visit.text("session"):
        if session := next((it for it in sessions if it.id == wanted), None):
            return session
        raise NotFoundError(f"{box.name} has no such session", "open the box to see those that it has")
    run = next((it for it in runs if it.role != "check"), None)
    if sessions and (run is None or sessions[0].state == "active" or sessions[0].created_at > run.started_at):
        return sessions[0]
    return run


async def _run(visit: Visit, box: Box, run: Run) -> Region:
    async def read(start: int) -> tuple[Events, int]:
        page = visit.fleet.logs.read_run(visit.who, box, run, start)
        return list(enumerate(page.lines, page.first)), page.next

    ending = narration.outcome_line(run, await visit.fleet.logs.bill(visit.who, box, run))
    return {
        "task": visit.parts.task(cut(run.task), run.agent == SHELL),
        **await conversation(visit, run.id, run.agent, read, f"?run={run.number}"),
        "ending": visit.parts.ending(run.outcome or "working", ending if run.outcome else "Working…"),
    }


async def _session(visit: Visit, box: Box, session: Session, agent: str) -> Region:
    async def read(start: int) -> tuple[Events, int]:
        page = await visit.fleet.logs.read_session(visit.who, box, session, start)
        return page.events, page.next

    region = await conversation(visit, session.id, agent, read, f"?session={session.id}")
    if session.state != "active":
        reason = f": {session.reason}" * bool(session.reason)
        region["ending"] = visit.parts.ending("cancelled", f"This session has {session.state}{reason}")
    elif await visit.fleet.logs.has_turn_due(visit.who, box, session):
        region["ending"] = visit.parts.ending("working", "Working…")
    return region


async def diff(visit: Visit) -> View:
    found = await visit.fleet.boxes.find(visit.who, visit["box"])
    delegation = await visit.fleet.delegations.of(visit.who, found)
    if visit.memo.get("stage") != (stage := (delegation and delegation.attempt, delegation and delegation.phase)):
        try:
            patch, ignored = visit.fleet.work.diff(visit.who, found)
            shown = visit.parts.diff(found, *split_patch(patch), bool(ignored))
        except NotFoundError:
            shown = visit.parts.no_diff(delegation)
        visit.memo |= {"stage": stage, "diff": shown}
    regions = await _frame(visit, found) | {"choices": {}, "talk": {"diff": visit.memo["diff"]}, "turn": {}}
    return View("box", {"box": found, "tab": "diff"}, regions)


async def surfaces(visit: Visit) -> View:
    found = await visit.fleet.surfaces.all(visit.who, None, PAGE + 1, PAGE * (visit.number("page") or 0))
    cards = {it.id: visit.parts.surface_card(it) for it in found[:PAGE]} or {"none": visit.parts.no_surfaces()}
    return View("surfaces", {}, {"surfaces": cards, "pager": _pager(visit, len(found) > PAGE)})


async def surface(visit: Visit) -> View:
    found = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    view = await visit.fleet.surfaces.view(visit.who, found)
    regions = {
        "heading": {"heading": visit.parts.surface_heading(view, found.box_id)},
        "canvas": {"canvas": visit.parts.canvas(view)},
    }
    return View("surface", {"surface": view}, regions)

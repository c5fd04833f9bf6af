"""The pages of one box: its conversation, its changes and its trace."""

import re

import anyio

from hopd.core.errors import NotFoundError
from hopd.doors import narration
from hopd.doors.trace_story import tell_trace
from hopd.doors.web.conversation import Events, conversation, cut
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.box_frame import BoxPage
from hopd.doors.web.patches import split_patch
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.views.models import STEPS
from hopd.store.records import Box, Run, Session, Status


async def talk(visit: Visit) -> View:
    page, parts = await BoxPage.read(visit), visit.parts
    shown, box = await _choose(visit, page), page.box
    if isinstance(shown, Session):
        run = await visit.fleet.logs.latest_turn(visit.who, box, shown)
        region = await _session(visit, box, shown, page.agent or SHELL)
    elif run := shown:
        region = await _run(visit, page, run)
    else:
        region = {"none": parts.no_run(page.detail, page.agent, page.delegation and cut(page.delegation.task.text))}
    attempt = page.delegation.attempt if page.delegation else None
    if attempt and attempt.parent and attempt.prompt and not _has_a_run(page, attempt.number):
        region["undelivered"] = parts.undelivered(cut(attempt.prompt), attempt.outcome is None)
    turn = {"turn": parts.turn(box, page.session, bool(shown))} if page.takes_a_follow_up else {}
    choices = {"choices": parts.choices(page.runs, page.sessions, shown)}
    return await page.view(visit, "talk", run, choices=choices, talk=region, turn=turn)


def _has_a_run(page: BoxPage, attempt: int) -> bool:
    return any(run.role == "delegated" and run.attempt == attempt for run in page.runs)


async def _choose(visit: Visit, page: BoxPage) -> Run | Session | None:
    if number := visit.number("run"):
        return await visit.fleet.logs.find_run(visit.who, page.box, number)
    if wanted := visit.text("session"):
        if session := next((it for it in page.sessions if it.id == wanted), None):
            return session
        raise NotFoundError(f"{page.box.name} has no such session")
    run = next((it for it in page.runs if it.role not in (*STEPS, "check")), page.runs[0] if page.runs else None)
    if page.sessions and (run is None or page.session or page.sessions[0].created_at > run.started_at):
        return page.sessions[0]
    return run


async def _run(visit: Visit, page: BoxPage, run: Run) -> Region:
    box, detail = page.box, page.detail

    async def read(start: int) -> tuple[Events, int]:
        found = visit.fleet.logs.read_run(visit.who, box, run, start)
        return list(enumerate(found.lines, found.first)), found.next

    status, words = run.outcome, narration.outcome_line(run, await visit.fleet.logs.bill(visit.who, box, run))
    # An agent's "done" is not the task's: the check, the save and the push come after it.
    if status is Status.DONE and page.delegation and detail.run and detail.run.number == run.number:
        status = page.delegation.errand.outcome
        words = words if status is Status.DONE else f"✗ {status}: {page.delegation.errand.reason}"
    return {
        "task": visit.parts.task(cut(run.task), run.agent == SHELL),
        **await conversation(visit, run.id, run.agent, read, f"?run={run.number}"),
        "ending": visit.parts.ending(status or "working", words if status else "Working…"),
    }


async def _session(visit: Visit, box: Box, session: Session, agent: str) -> Region:
    logs = visit.fleet.logs

    async def read(start: int) -> tuple[Events, int]:
        page = await logs.read_session(visit.who, box, session, start)
        return page.events, page.next

    region = await conversation(visit, session.id, agent, read, f"?session={session.id}")
    for turn in await logs.untaken_turns(visit.who, box, session):
        if (key := f"{session.id} {turn.seq}.0") in region:
            region[key] = visit.parts.untaken_turn(turn, cut(turn.text))
    if session.state != "active":
        reason = f": {session.reason}" * bool(session.reason)
        region["ending"] = visit.parts.ending("cancelled", f"This session has {session.state}{reason}")
    elif await logs.has_turn_due(visit.who, box, session):
        region["ending"] = visit.parts.ending("working", "Working…")
    return region


async def _main_run(visit: Visit, page: BoxPage) -> Run | None:
    return await visit.fleet.logs.find_run(visit.who, page.box, page.detail.run.number) if page.detail.run else None


async def changes(visit: Visit) -> View:
    page, parts = await BoxPage.read(visit), visit.parts
    box, delegation = page.box, page.delegation
    save = delegation.save if delegation else None
    if visit.memo.get("saved") != (saved := save.attempt if save else 0):
        try:
            patch, ignored = await visit.fleet.saved.diff(visit.who, box)
            shown = parts.diff(box, *await anyio.to_thread.run_sync(split_patch, patch), bool(ignored))
        except NotFoundError:
            shown = None
        visit.memo |= {"saved": saved, "diff": shown}
    if delegation is None or save is None or visit.memo["diff"] is None:
        nothing = parts.no_diff(delegation.errand if delegation else None)
        return await page.view(visit, "diff", await _main_run(visit, page), talk={"diff": nothing})
    saved_at = save.saved_at or delegation.errand.ended_at
    region = {
        "covers": parts.coverage(
            page.detail, delegation.errand, saved_at, await _has_worked_since(visit, page, saved_at)
        ),
        "commits": parts.commits(save.commits),
        "diff": visit.memo["diff"],
    }
    turn = {"review": parts.review(box)} if page.takes_a_follow_up else {}
    return await page.view(visit, "diff", await _main_run(visit, page), talk=region, turn=turn)


async def _has_worked_since(visit: Visit, page: BoxPage, moment: float | None) -> bool:
    turn = await visit.fleet.logs.latest_turn(visit.who, page.box, page.sessions[0]) if page.sessions else None
    runs = [it for it in (*page.runs, turn) if it and it.role in ("own", "turn", "delegated")]
    return any(it.started_at > (moment or 0) for it in runs)


async def trace(visit: Visit) -> View:
    page, logs, start = await BoxPage.read(visit), visit.fleet.logs, visit.number("from") or 0
    number = await logs.find_trace(visit.who, page.box, visit.number("run"))
    found = logs.read_trace(visit.who, page.box, number, start)
    if visit.memo.get("position") != (position := (number, found.next)):
        story = await anyio.to_thread.run_sync(tell_trace, found, start, "")
        requests = filter(None, re.split(r"(?m)^(?=── request )", story))
        visit.memo["position"] = position
        visit.memo["trace"] = {f"{number} {place}": visit.parts.request(it) for place, it in enumerate(requests)}
    region = dict(visit.memo["trace"]) or {"none": visit.parts.no_trace()}
    if logs.read_trace(visit.who, page.box, number, found.next).lines:
        region["later"] = visit.parts.more(f"?run={number}&from={found.next}")
    run = await logs.find_run(visit.who, page.box, number) if number else None
    choices = {"choices": visit.parts.choices([it for it in page.runs if it.agent != SHELL], [], run)} if run else {}
    return await page.view(visit, "trace", run, choices=choices, talk=region)

"""The pages of one box: its conversation, its steps and its trace."""

import re

import anyio

from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError, NotFoundError
from hopd.doors import narration
from hopd.doors.trace_story import tell_trace
from hopd.doors.web.conversation import Events, conversation, cut
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.box_frame import BoxPage
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.views.models import STEPS
from hopd.store.records import Box, Run, Session


async def talk(visit: Visit) -> View:
    """Shows the conversation of one of the box's runs or sessions."""
    page = await BoxPage.read(visit)
    parts = visit.parts
    box = page.box
    shown = await _choose(visit, page)
    if isinstance(shown, Session):
        run = await visit.fleet.logs.latest_turn(visit.who, box, shown)
        region = await _session_region(visit, box, shown, page.agent or SHELL)
    elif shown:
        run = shown
        region = await _run_region(visit, page, run)
    else:
        run = None
        waiting_task = cut(page.delegation.task.text) if page.delegation else None
        region = {"none": parts.no_run(page.detail, page.agent, waiting_task)}
    attempt = page.delegation.attempt if page.delegation else None
    # A follow-up whose attempt has no run has not reached the agent.
    if attempt and attempt.parent and attempt.prompt and not _has_a_run(page, attempt.number):
        region["undelivered"] = parts.undelivered(cut(attempt.prompt), attempt.outcome is None)
    # The reply to a message appears in the latest run, so a page that is held to another one is left for that.
    leaves = any(map(visit.text, ("run", "session", "until")))
    turn = {}
    if page.takes_a_message:
        turn = {"say": parts.say(box, leaves)}
    elif page.takes_a_follow_up:
        turn = {"turn": parts.turn(box, page.session, bool(shown), parts.attaching(), leaves)}
    choices = {"choices": parts.choices(page.runs, page.sessions, shown)}
    return await page.view(visit, "talk", run, choices=choices, talk=region, turn=turn)


def _has_a_run(page: BoxPage, attempt: int) -> bool:
    return any(run.role == "delegated" and run.attempt == attempt for run in page.runs)


async def _choose(visit: Visit, page: BoxPage) -> Run | Session | None:
    """Returns the run or session that the query names.

    If it names none, this returns the latest session or the latest run, preferring a run that is not a step or a
    check. The session is chosen if it is the later of the two, or if any session is active. A task that has had only
    steps has no run to show, since the ending of its clone would pass for its own.
    """
    if number := visit.number("run"):
        return await visit.fleet.logs.find_run(visit.who, page.box, number)
    if session_id := visit.text("session"):
        for session in page.sessions:
            if session.id == session_id:
                return session
        raise NotFoundError(f"{page.box.name} has no such session")
    candidates = [run for run in page.runs if run.role not in (*STEPS, "check")]
    if not candidates and page.delegation is None:
        candidates = page.runs
    latest_run = candidates[0] if candidates else None
    if not page.sessions:
        return latest_run
    latest_session = page.sessions[0]
    if latest_run is None or page.session or latest_session.created_at > latest_run.started_at:
        return latest_session
    return latest_run


async def _run_region(visit: Visit, page: BoxPage, run: Run) -> Region:
    box = page.box

    async def read(start: int) -> tuple[Events, int]:
        transcript = visit.fleet.logs.read_run(visit.who, box, run, start)
        return list(enumerate(transcript.lines, transcript.first)), transcript.next

    bill = await visit.fleet.logs.bill(visit.who, box, run)
    status = run.outcome
    ending = narration.outcome_line(run, bill)
    is_main_run = page.detail.run is not None and page.detail.run.number == run.number
    # An agent's "done" is not the task's: the check, the save and the push come after it.
    if status is Status.DONE and page.delegation and is_main_run:
        status = page.delegation.errand.outcome
        if status is not Status.DONE:
            ending = f"✗ {status}: {page.delegation.errand.reason}"
    return {
        "task": visit.parts.task(cut(run.task), run.agent == SHELL),
        **await conversation(visit, run.id, run.agent, read, f"?run={run.number}"),
        "ending": visit.parts.ending(status, ending) if status else visit.parts.ending("working", "Working…"),
    }


async def _session_region(visit: Visit, box: Box, session: Session, agent: str) -> Region:
    logs = visit.fleet.logs

    async def read(start: int) -> tuple[Events, int]:
        page = await logs.read_session(visit.who, box, session, start)
        return page.events, page.next

    region = await conversation(visit, session.id, agent, read, f"?session={session.id}")
    for turn in await logs.untaken_turns(visit.who, box, session):
        key = f"{session.id} {turn.seq}.0"  # This is the key that `conversation` gives to the turn's entry.
        if key in region:
            region[key] = visit.parts.untaken_turn(turn, cut(turn.text))
    if session.state != "active":
        reason = f": {session.reason}" if session.reason else ""
        region["ending"] = visit.parts.ending("cancelled", f"This session has {session.state}{reason}")
    elif await logs.has_turn_due(visit.who, box, session):
        region["ending"] = visit.parts.ending("working", "Working…")
    return region


async def steps(visit: Visit) -> View:
    """Shows the task's steps. They are read again only when it ends, since reading them may mean asking the box."""
    page = await BoxPage.read(visit)
    is_at_work = page.detail.busy
    if visit.memo.get("is_at_work") != is_at_work:
        try:
            listed = await visit.fleet.steps.listed(visit.who, page.box)
            shown = visit.parts.steps(page.box, listed, is_at_work)
            form = {} if is_at_work else {"rewind": visit.parts.rewind(page.box, len(listed))}
        except HopdError as error:
            shown, form = visit.parts.no_steps(error), {}
        visit.memo |= {"is_at_work": is_at_work, "regions": {"talk": {"steps": shown}, "turn": form}}
    return await page.view(visit, "steps", await page.main_run(visit), **visit.memo["regions"])


async def trace(visit: Visit) -> View:
    """Shows a stretch of one run's requests to its model, with an item for each request."""
    page = await BoxPage.read(visit)
    logs = visit.fleet.logs
    start = visit.number("from") or 0
    number = await logs.find_trace(visit.who, page.box, visit.number("run"))
    stretch = logs.read_trace(visit.who, page.box, number, start)
    position = (number, stretch.next)
    if visit.memo.get("position") != position:
        story = await anyio.to_thread.run_sync(tell_trace, stretch, start, "")
        requests = filter(None, re.split(r"(?m)^(?=── request )", story))
        visit.memo["position"] = position
        visit.memo["trace"] = {
            f"{number} {index}": visit.parts.request(request) for index, request in enumerate(requests)
        }
    region = dict(visit.memo["trace"]) or {"none": visit.parts.no_trace()}
    if logs.read_trace(visit.who, page.box, number, stretch.next).lines:
        region["later"] = visit.parts.more(f"?run={number}&from={stretch.next}")
    shown_run = await logs.find_run(visit.who, page.box, number) if number else None
    agent_runs = [run for run in page.runs if run.agent != SHELL]
    choices = {"choices": visit.parts.choices(agent_runs, [], shown_run)} if shown_run else {}
    return await page.view(visit, "trace", shown_run, choices=choices, talk=region)

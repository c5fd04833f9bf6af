"""Handles the operations on runs, their questions, and sessions."""

from collections.abc import AsyncIterator

from hopd.api import runs
from hopd.api.fields import Door
from hopd.core.errors import UsageError
from hopd.doors.operations.call import Call, handler
from hopd.fleet.sessions.session_log import EventPage
from hopd.fleet.tasks.task_options import agent_options_of
from hopd.fleet.views.models import view_events
from hopd.store.records import Box, Run
from hopd.store.transcripts import Page

_BEYOND_THE_END = 2**62


async def find_run(call: Call, request: runs.ReadLog) -> tuple[Box, Run]:
    if request.run is not None and request.attempt is not None:
        raise UsageError("--run and --attempt each choose the run", "give one of them", field="attempt")
    box = await call.find(request.box)
    if request.follow and request.run is None:
        await call.fleet.work.wait_for_start(call.who, box)
    if request.attempt is None:
        return box, await call.fleet.logs.find_run(call.who, box, request.run)
    return box, await call.fleet.logs.run_of_attempt(call.who, box, request.attempt)


@handler
async def read_log(call: Call, request: runs.ReadLog) -> None:
    box, run = await find_run(call, request)
    async for page in call.fleet.logs.follow_run(call.who, box, run, request.start):
        await call.send(view_events(page).model_copy(update={"run": run.number}))
        if not request.follow:
            return


async def find_trace(call: Call, request: runs.ReadTrace) -> tuple[Box, int]:
    """Returns the box, and the number of the run whose trace is meant."""
    box = await call.find(request.box)
    if request.follow and request.run is None:
        await call.fleet.work.wait_for_start(call.who, box)
    return box, await call.fleet.logs.find_trace(call.who, box, request.run, wait=request.follow)


async def trace_pages(call: Call, request: runs.ReadTrace, box: Box, run: int) -> AsyncIterator[Page]:
    logs = call.fleet.logs
    async for page in logs.follow_trace(call.who, box, run, request.start):
        yield page
        if not request.follow:
            break
    if request.run is None and run and logs.read_trace(call.who, box, 0, _BEYOND_THE_END).next:
        call.tell(f"{box.name} has also made requests outside any run: trace {box.name} --run 0")


@handler
async def read_trace(call: Call, request: runs.ReadTrace) -> None:
    box, run = await find_trace(call, request)
    async for page in trace_pages(call, request, box, run):
        await call.send(runs.TraceEvents(**view_events(page).model_dump(), run=run))


@handler
async def stop(call: Call, request: runs.Stop) -> runs.Stopped:
    boxes = await call.select(request)
    if request.labels or len(boxes) > 1:
        names = [box.name for box in await call.fleet.work.stop_all(call.who, boxes)]
        call.subject.extend(names)
        return runs.Stopped(stopped=[*names])
    stopped = await call.fleet.work.stop(call.who, boxes[0])
    reply = runs.Stopped(stopped=[run.number for run in stopped.runs], children=stopped.children or None)
    if stopped.turns_waiting:
        reply.session = stopped.session_id
        reply.turns_waiting = stopped.turns_waiting
        call.tell(stopped.notice("session_stop" if call.door is Door.MCP else "session stop"))
    return reply


@handler
async def list_asks(call: Call, request: runs.ListAsks) -> None:
    async for asks in call.fleet.reports.follow_asks(call.who):
        await call.send(asks)
        if not request.follow:
            return


@handler
async def answer(call: Call, request: runs.Answer) -> runs.Answered:
    ask = await call.fleet.inbox.answer(call.who, request.id, request.answer, is_over_mcp=call.door is Door.MCP)
    return runs.Answered(id=ask.id, answer=ask.answer)


@handler
async def start_session(call: Call, request: runs.StartSession) -> runs.SessionRef:
    options = agent_options_of(request)
    box = await call.find(request.box)
    session = await call.fleet.sessions.start(call.who, box, options, request.prompt, request.session_file)
    return runs.SessionRef(session=session.id)


@handler
async def send_turn(call: Call, request: runs.SendTurn) -> runs.SessionRef:
    session = await call.fleet.sessions.send(call.who, request.session, request.text)
    return runs.SessionRef(session=session.id)


@handler
async def list_sessions(call: Call, request: runs.ListSessions) -> list[runs.SessionView]:
    return await call.fleet.reports.sessions(call.who)


async def session_pages(call: Call, request: runs.ReadSession) -> AsyncIterator[EventPage]:
    """Yields all that the session has so far, and at least one page. With `follow`, it goes on to the session's end."""
    fleet, who = call.fleet, call.who
    box, _ = await fleet.sessions.find(who, request.session)
    start = request.start
    is_first_page = True
    async for _change in fleet.reports.changes(who, box):
        _, session = await fleet.sessions.find(who, request.session)
        # This is decided before the reading, so that the last events of a session that ends meanwhile are not missed.
        goes_on = request.follow and (session.state == "active" or await fleet.logs.has_turn_due(who, box, session))
        while True:
            page = await fleet.logs.read_session(who, box, session, start)
            if page.next <= start and not is_first_page:
                break
            yield page
            start = max(start, page.next)
            is_first_page = False
        if not goes_on:
            return


@handler
async def read_session(call: Call, request: runs.ReadSession) -> None:
    async for page in session_pages(call, request):
        await call.send(view_events(page))
        if not request.follow:
            return


@handler
async def stop_session(call: Call, request: runs.StopSession) -> runs.SessionRef:
    session = await call.fleet.sessions.stop(call.who, request.session)
    return runs.SessionRef(session=session.id)

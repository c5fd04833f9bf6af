"""The text of the commands for runs, their questions, and sessions."""

import textwrap

from box_guest.protocol.text import block, line
from hopd.api import runs
from hopd.doors import narration, rendering
from hopd.doors.cli.text.screen import Screen, narrator, presenter
from hopd.doors.operations.runs import find_run, find_trace, session_pages, trace_pages
from hopd.doors.trace_story import tell_trace
from hopd.fleet.runs.launch import SHELL
from hopd.store.records import Run

_TASK_SHOWN = 2000
_KINDS_OF_ANSWER = {"choice": "OPTION", "text": "TEXT", "approve": "yes|no"}


@narrator
async def read_log(screen: Screen, request: runs.ReadLog) -> None:
    call, logs, print_text = screen.call, screen.call.fleet.logs, screen.terminal.print
    box, run = await find_run(call, request)
    start = request.start
    if start == 0:
        await print_text(_heading(box.name, run))
    last_printed = ""
    async for page in logs.follow_run(call.who, box, run, start):
        text = narration.narrate(run, page, start)
        await print_text(text)
        start = max(start, page.next)
        last_printed = text or last_printed
        if not request.follow:
            break
    if request.follow:
        run = await logs.find_run(call.who, box, run.number)
    result = block(run.result or "").strip()
    # The transcript may have lost the result, to truncation or to --from.
    if run.reported_ok and result not in last_printed:
        await print_text(f"{result}\n")
    await print_text(narration.outcome_line(run, await logs.bill(call.who, box, run)))


def _heading(box_name: str, run: Run) -> str:
    task = run.task if len(run.task) <= _TASK_SHOWN else f"{run.task[:_TASK_SHOWN]} …"
    return f"run {run.number} in {box_name}, started {rendering.age(run.started_at)} ago\n{narration.quoted(task)}\n\n"


@narrator
async def read_trace(screen: Screen, request: runs.ReadTrace) -> None:
    box, run = await find_trace(screen.call, request)
    start = request.start
    if start == 0:
        subject = f"run {run}" if run else "requests outside any run"
        await screen.terminal.print(f"{subject} in {box.name}\n")
    async for page in trace_pages(screen.call, request, box, run):
        await screen.terminal.print(tell_trace(page, start))
        start = max(start, page.next)
    if start == 0:
        screen.call.tell("nothing has crossed the gateway")


@presenter
async def stop(screen: Screen, request: runs.Stop, reply: runs.Stopped) -> str:
    if request.labels or len(request.box) > 1:
        return "".join(f"stopped {name}\n" for name in reply.stopped) or "none was at work\n"
    call, logs = screen.call, screen.call.fleet.logs
    box = await call.find(request.box[0])
    lines = []
    for number in reply.stopped:
        run = await logs.find_run(call.who, box, int(number))
        bill = await logs.bill(call.who, box, run)
        lines.append(f"run {run.number} in {box.name}: {narration.outcome_line(run, bill)}")
    lines += [f"stopped {name}\n" for name in reply.children or ()]
    return "".join(lines) or f"stopped {box.name}\n"


@presenter
def list_asks(screen: Screen, request: runs.ListAsks, asks: list[runs.AskView]) -> str:
    if not asks:
        screen.terminal.complain("No open questions yet.\n" if request.follow else "No open questions.\n")
    return "".join(map(_ask_in_words, asks))


def _ask_in_words(ask: runs.AskView) -> str:
    heading = f"{ask.id}  {ask.box}  {rendering.age(ask.created_at)} ago"
    if ask.expires_at:
        heading += f", for {rendering.time_until(ask.expires_at)} more"
        if ask.default:
            heading += f", and then: {line(ask.default, 60)}"
    # Every line is indented, so that a question cannot pose as another box's.
    lines = [heading, textwrap.indent(block(ask.question), "  | ", lambda _: True)]
    if ask.kind == "choice":
        lines += [f"  {number}) {line(option)}" for number, option in enumerate(ask.options, 1)]
    lines.append(f"  → answer {ask.id} {_KINDS_OF_ANSWER[ask.kind]}")
    return "\n".join(lines) + "\n\n"


@presenter
def answer(screen: Screen, request: runs.Answer, ask: runs.Answered) -> str:
    return f"answered {ask.id}: {line(ask.answer or '', 200)}\n"


@presenter
def start_session(screen: Screen, request: runs.StartSession, reply: runs.SessionRef) -> str:
    return f"{reply.session}\n"


@presenter
def send_turn(screen: Screen, request: runs.SendTurn, reply: runs.SessionRef) -> str:
    return f"sent; follow it with: session log {reply.session} --follow\n"


@presenter
def list_sessions(screen: Screen, request: runs.ListSessions, sessions: list[runs.SessionView]) -> str:
    rows = (
        (view.session, view.box, view.state, view.turns_waiting, rendering.age(view.created_at), view.reason)
        for view in sessions
    )
    return rendering.table(("SESSION", "BOX", "STATE", "WAITING", "AGE", "WHY"), rows, screen.width, wrap=True)


@narrator
async def read_session(screen: Screen, request: runs.ReadSession) -> None:
    call = screen.call
    box, _ = await call.fleet.sessions.find(call.who, request.session)
    agent = call.fleet.logs.agent_of(call.who, box) or SHELL
    async for page in session_pages(call, request):
        await screen.terminal.print(narration.narrate_session(agent, page))


@presenter
def stop_session(screen: Screen, request: runs.StopSession, reply: runs.SessionRef) -> str:
    return f"stopped {reply.session}\n"

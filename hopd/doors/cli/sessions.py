"""Conversations with an agent."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import narration, rendering
from hopd.doors.cli.caller import BoxName, Caller, Cwd, Effort, Follow, Json, Model, Start, Tools, TrustRepo, app
from hopd.doors.usage import make_app
from hopd.fleet.runs.launch import SHELL, parse_tools
from hopd.fleet.views.models import view_events
from hopd.store.records import Options

session = make_app("session", "Holds conversations with the boxes' agents.")
app.command(session)
SessionId = Annotated[str, Parameter(help="The session's id, from session ls.")]


@session.command
async def start(
    box: BoxName,
    text: Annotated[str | None, Parameter(help="The first turn. With -, it is read from stdin.")] = None,
    /,
    *,
    cwd: Cwd = None,
    model: Model = None,
    effort: Effort = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Start a conversation with a box's agent"""
    options = Options(cwd=cwd, model=model, effort=effort, tools=parse_tools(tools), trust_repo=trust_repo)
    prompt = text and await caller.text(text, "the prompt")
    started = await caller.fleet.sessions.start(caller.who, await caller.find(box), options, prompt)
    await caller.show(json, {"session": started.id}, f"{started.id}\n")


@session.command
async def send(
    id: SessionId,
    text: Annotated[str, Parameter(help="With -, it is read from stdin.")],
    /,
    *,
    json: Json = False,
    caller: Caller,
) -> None:
    """Give the agent its next turn"""
    await caller.fleet.sessions.find(caller.who, id)  # Before stdin is read.
    found = await caller.fleet.sessions.send(caller.who, id, await caller.text(text, "the turn"))
    await caller.show(json, {"session": found.id}, f"sent; follow it with: session log {found.id} --follow\n")


@session.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your sessions"""
    found = await caller.fleet.reports.sessions(caller.who)
    rows = ((it.session, it.box, it.state, it.turns_waiting, rendering.age(it.created_at), it.reason) for it in found)
    headings = ("SESSION", "BOX", "STATE", "WAITING", "AGE", "WHY")
    await caller.show(json, found, rendering.table(headings, rows, caller.width, wrap=True))


@session.command
async def log(
    id: SessionId, /, *, start: Start = 0, follow: Follow = False, json: Json = False, caller: Caller
) -> None:
    """Show a conversation"""
    fleet, who, first = caller.fleet, caller.who, True
    box, _ = await fleet.sessions.find(who, id)
    agent = fleet.logs.agent_of(who, box) or SHELL
    async for _change in fleet.reports.changes(who, box):
        _, found = await fleet.sessions.find(who, id)
        over = not follow or (found.state != "active" and not await fleet.logs.has_turn_due(who, box, found))
        while (page := await fleet.logs.read_session(who, box, found, start)).next > start or first:
            await caller.show(json, view_events(page), narration.narrate_session(agent, page))
            start, first = max(start, page.next), False
            if json and not follow:
                return
        if over:
            return


@session.command
async def stop(id: SessionId, /, *, json: Json = False, caller: Caller) -> None:
    """End a conversation, and its turn"""
    found = await caller.fleet.sessions.stop(caller.who, id)
    await caller.show(json, {"session": found.id}, f"stopped {found.id}\n")

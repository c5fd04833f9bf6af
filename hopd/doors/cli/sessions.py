"""Conversations with an agent."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import narration, rendering
from hopd.doors.cli.caller import BoxName, Caller, Cwd, Effort, Follow, Json, Model, Start, app
from hopd.doors.usage import make_app
from hopd.fleet.runs import SHELL
from hopd.fleet.views import view_events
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
    json: Json = False,
    caller: Caller,
) -> None:
    """Start a conversation with a box's agent"""
    prompt, options = text and await caller.text(text, "the prompt"), Options(cwd=cwd, model=model, effort=effort)
    started = await caller.fleet.sessions.start(await caller.find(box), options, prompt)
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
    found = await caller.fleet.sessions.find(caller.user, id)
    await caller.fleet.sessions.send(found, await caller.text(text, "the turn"))
    await caller.show(json, {"session": found.id}, f"sent; follow it with: session log {found.id} --follow\n")


@session.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your sessions"""
    found = await caller.fleet.reports.list_sessions(caller.user)
    rows = ((it.session, it.box, it.state, it.turns_waiting, rendering.age(it.created_at), it.reason) for it in found)
    headings = ("SESSION", "BOX", "STATE", "WAITING", "AGE", "WHY")
    await caller.show(json, found, rendering.table(headings, rows, caller.width, wrap=True))


@session.command
async def log(
    id: SessionId, /, *, start: Start = 0, follow: Follow = False, json: Json = False, caller: Caller
) -> None:
    """Show a conversation"""
    sessions, first = caller.fleet.sessions, True
    async for _ in caller.fleet.changes.glances():
        found = await sessions.find(caller.user, id)
        agent = caller.fleet.catalog.recipe((await sessions.box_of(found)).image).agent or SHELL
        over = not follow or (found.state != "active" and found.box_id not in sessions.at_work)
        while (page := await sessions.log(found).read(start)).next > start or first:
            await caller.show(json, view_events(page), narration.narrate_session(agent, page))
            start, first = max(start, page.next), False
            if json and not follow:
                return
        if over:
            return


@session.command
async def stop(id: SessionId, /, *, json: Json = False, caller: Caller) -> None:
    """End a conversation, and its turn"""
    found = await caller.fleet.sessions.find(caller.user, id)
    await caller.fleet.sessions.stop(found)
    await caller.show(json, {"session": found.id}, f"stopped {found.id}\n")

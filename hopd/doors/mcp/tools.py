"""The tools for boxes, sessions, questions and surfaces. Their docstrings are what a model reads."""

from typing import Annotated

from pydantic import Field

from hopd.doors.mcp import attached, resources
from hopd.doors.mcp.fleet_toolbox import (
    TOOLS,
    BoxName,
    BoxNames,
    Cwd,
    Duration,
    Egress,
    Image,
    Labels,
    Size,
    Spawn,
    Tools,
    TrustRepo,
    select,
)
from hopd.doors.mcp.paging import brief
from hopd.doors.mcp.toolbox import Caller, Effect
from hopd.egress.policy import Policy
from hopd.fleet.base.names import spell_login
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.options import BoxOptions, Lifetime, parse_env, parse_labels
from hopd.fleet.tasks.task_options import TaskOptions, pairs_of, spelled


@TOOLS.tool(Effect.ADDS)
async def box_new(
    caller: Caller,
    box: Annotated[str, Field(description="The new box's name.")],
    image: Image = None,
    workspace: str | None = None,
    size: Size = None,
    snapshot: str | None = None,
    egress: Egress = None,
    labels: dict[str, str] | None = None,
    env: dict[str, str] | None = None,
    pip: list[str] | None = None,
    ttl: Duration = None,
    delete_after: Duration = None,
    always_on: bool = False,
    ports: Annotated[list[int] | None, Field(description="HTTP ports to give URLs, for your user alone.")] = None,
    spawn: Spawn = 0,
) -> object:
    """Makes a box that stays until it is removed: to prepare and fork, to run commands in, or for a session."""
    options = BoxOptions(
        spell_login(box, workspace, image, size),
        None if egress is None else Policy.parse(egress),
        parse_labels(pairs_of(labels)),
        parse_env(pairs_of(env)),
        tuple(pip or ()),
        Lifetime.parse(spelled(ttl), spelled(delete_after), always_on),
        tuple(ports or ()),
        spawn,
    )
    if snapshot is None:
        made = await caller.fleet.boxes.create(caller.who, options, ignore_progress)
    else:
        made = await caller.fleet.snapshots.create_box(caller.who, snapshot, options, ignore_progress)
    return await caller.fleet.reports.detail(caller.who, made)


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def box_exec(caller: Caller, box: BoxName, command: str, timeout: attached.Timeout = 1800) -> object:
    """Runs a bash command in a box, waking it if need be. Returns its output, stderr included, and its exit code."""
    return await attached.run_command(caller, box, command, timeout)


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def box_suspend(caller: Caller, box: BoxName) -> object:
    """Puts a box to sleep. Idle boxes do that by themselves, and any use wakes them."""
    await caller.fleet.boxes.suspend(caller.who, found := await caller.find(box))
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def box_resume(caller: Caller, box: BoxName) -> object:
    """Wakes a box."""
    await caller.fleet.boxes.resume(caller.who, found := await caller.find(box))
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool(Effect.ADDS)
async def box_fork(caller: Caller, box: BoxName, names: Annotated[list[str], Field(max_length=100)]) -> object:
    """Copies a box as it is now, once for each name. To run a task in copies, use box_delegate's `fork` instead."""
    made = await caller.fleet.snapshots.fork(caller.who, box, names, ignore_progress)
    return await caller.fleet.reports.view(caller.who, made)


@TOOLS.tool(Effect.ADDS)
async def box_attach(caller: Caller, box: BoxName) -> object:
    """Gives the URL and token of an MCP server for that box alone, with a shell and file tools."""
    async with caller.fleet.boxes.connect(caller.who, found := await caller.find(box)):
        return await attached.attach(caller.fleet, caller.who, found)


@TOOLS.tool(Effect.MAY_DESTROY)
async def box_rm(caller: Caller, box: BoxNames | None = None, labels: Labels = None) -> object:
    """Stops boxes and moves them to the trash, from which trash_restore brings one back for some days."""
    boxes = await select(caller, box, labels)
    await caller.fleet.trash.put(caller.who, boxes)
    return {"removed": [it.name for it in boxes]}


@TOOLS.tool(Effect.READS)
async def trash_list(caller: Caller) -> object:
    """Lists the 100 boxes that were removed last, and can still be restored."""
    return (await caller.fleet.trash.contents(caller.who))[:100]


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def trash_restore(
    caller: Caller, box: BoxName, name: Annotated[str | None, Field(description="Another name to give it.")] = None
) -> object:
    """Brings a removed box back, with its disk, its record and its saved work."""
    restored = await caller.fleet.trash.restore(caller.who, box, name)
    return brief(await caller.fleet.reports.view_one(caller.who, restored))


@TOOLS.tool(Effect.ADDS)
async def session_start(
    caller: Caller,
    box: BoxName,
    prompt: str | None = None,
    model: str | None = None,
    effort: str | None = None,
    cwd: Cwd = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
) -> object:
    """Starts a lasting conversation with the agent of an existing box. Read hopbox://session/ID/events for replies."""
    options = TaskOptions(cwd=cwd, model=model, effort=effort, tools=tools, trust_repo=trust_repo).agent_options()
    return {"session": (await caller.fleet.sessions.start(caller.who, await caller.find(box), options, prompt)).id}


@TOOLS.tool(Effect.ADDS)
async def session_send(caller: Caller, session: str, text: str) -> object:
    """Gives a session its next turn, which waits for those before it. Returns at once: follow it with box_wait."""
    return {"session": (await caller.fleet.sessions.send(caller.who, session, text)).id}


@TOOLS.tool(Effect.READS, from_boxes=True)
async def session_list(caller: Caller) -> object:
    """Lists your latest sessions."""
    return brief((await caller.fleet.reports.sessions(caller.who))[-100:], 200)


@TOOLS.tool(Effect.MAY_DESTROY)
async def session_stop(caller: Caller, session: str) -> object:
    """Ends a session and its turn. The box and the events stay."""
    return {"session": (await caller.fleet.sessions.stop(caller.who, session)).id}


@TOOLS.tool(Effect.MAY_DESTROY)
async def ask_answer(caller: Caller, id: str, answer: str) -> object:
    """Answers an open question from hopbox://asks: with an option, yes or no for an approval, or any text."""
    ask = await caller.fleet.inbox.answer(caller.who, id, answer)
    return brief({"id": ask.id, "answer": ask.answer})


@TOOLS.tool(Effect.MAY_DESTROY)
async def surface_render(caller: Caller, name: str, html: str, box: BoxName | None = None) -> object:
    """Shows your user a page, at the URL returned. The same name again updates it, in open viewers too.

    It must be whole in itself: inline scripts and styles work, and nothing is fetched. Clicks on buttons, submitted
    forms and calls of hopbox.send(value) become events, which hopbox://surface/NAME/events gives. Add
    ?version=current for only those of the page as it is now. localStorage lasts only until the page is loaded again.
    """
    found = await caller.find(box) if box else None
    return await caller.fleet.surfaces.publish(caller.who, found, name, html.encode(errors="replace"))


@TOOLS.tool(Effect.READS, from_boxes=True)
async def read_resource(caller: Caller, uri: str) -> object:
    """Reads hopbox://guide, hopbox://fleet, hopbox://asks, hopbox://home, hopbox://version, hopbox://box/BOX/log,
    hopbox://box/BOX/trace, hopbox://session/ID/events or hopbox://surface/NAME/events?box=BOX.

    For the last four, add ?from=N with the `next` of the page before.
    """
    return await resources.read(caller, uri)

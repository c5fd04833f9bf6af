"""The fleet's tools. Their docstrings are what a model reads."""

from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from hopd.doors.mcp import attached, resources
from hopd.doors.mcp.paging import MAX_TEXT, brief, start_that_fits
from hopd.doors.mcp.toolbox import Caller, Toolbox
from hopd.egress.policy import Policy
from hopd.errors import TimedOutError
from hopd.fleet.base.names import spell_login
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.options import BoxOptions, Lifetime, parse_env, parse_labels, seconds
from hopd.fleet.work.delegations import DelegationRequest
from hopd.fleet.work.launch import parse_tools
from hopd.store.records import Options
from hopd.tasks import until

TOOLS = Toolbox()

BoxName = Annotated[str, Field(description="A box's name or id.")]
BoxNames = Annotated[
    str | Annotated[list[str], Field(min_length=1, max_length=100)], Field(description="One box, or a list.")
]
Duration = Annotated[str | float | None, Field(description="Seconds, or text such as 10m or 1h30m.")]
Egress = Annotated[str | None, Field(description="What it may reach: open, none, ask, or hosts with commas.")]
Image = Annotated[str | None, Field(description="base, claude-code or codex.")]
Size = Annotated[str | None, Field(description="small, medium or large.")]
Cwd = Annotated[str | None, Field(description="By default, the one repository in the box's home, or else the home.")]
Tools = Annotated[list[str] | str | None, Field(description="Only these of the agent's tools, as Read or Bash(git *).")]
TrustRepo = Annotated[
    bool, Field(description="Also run the repository's hooks and MCP servers, if your user trusts it.")
]


def _options(
    cwd: str | None, model: str | None, effort: str | None, tools: list[str] | str | None, trust_repo: bool
) -> Options:
    rules = parse_tools(",".join(tools) if isinstance(tools, list) else tools)
    return Options(cwd=cwd, model=model, effort=effort, tools=rules, trust_repo=trust_repo)


def _spelled(duration: str | float | None) -> str | None:
    return f"{duration:f}" if isinstance(duration, float | int) else duration


def _pairs(fields: dict[str, str] | None) -> list[str]:
    return [f"{key}={value}" for key, value in (fields or {}).items()]


def _listed(boxes: str | list[str]) -> list[str]:
    return [boxes] if isinstance(boxes, str) else boxes


@TOOLS.tool()
async def box_delegate(
    caller: Caller,
    task: Annotated[str, Field(description="Complete instructions for an agent, or else a shell command.")],
    agent: Annotated[bool, Field(description="Give the task to a coding agent, not to a shell.")] = False,
    keep: Annotated[bool, Field(description="Keep the box afterwards, to continue or look around in.")] = False,
    name: str | None = None,
    image: Image = None,
    workspace: str | None = None,
    size: Size = None,
    fork: Annotated[str | None, Field(description="A prepared box, to work in a copy of.")] = None,
    copies: Annotated[int, Field(description="How many attempts to make at once.")] = 1,
    egress: Egress = None,
    labels: dict[str, str] | None = None,
    check: Annotated[str | None, Field(description="A shell command that judges the work, such as make test.")] = None,
    timeout: Duration = None,
    max_cost: Annotated[
        float | None, Field(description="US dollars. At this much, the box asks before going on.")
    ] = None,
    cwd: Cwd = None,
    model: str | None = None,
    effort: str | None = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
) -> object:
    """Runs a task unattended, in a new box. Returns a list of the boxes at once: follow it with box_wait."""
    request = DelegationRequest(
        *(task, agent, keep, name, workspace, image, size, fork, copies),
        egress=None if egress is None else Policy.parse(egress),
        labels=parse_labels(_pairs(labels)),
        check=check or None,
        timeout=seconds(_spelled(timeout), "timeout"),
        max_cost=max_cost,
        options=_options(cwd, model, effort, tools, trust_repo),
    )
    boxes = await caller.fleet.delegations.delegate(caller.who, request, ignore_progress)
    return brief(await caller.fleet.reports.view(caller.who, boxes), 200)


class Wanted(BaseModel):
    model_config = ConfigDict(extra="forbid")
    key: str = Field(min_length=1, max_length=200, description="Your own name for this piece of work.")
    task: str | None = Field(None, description="Without one, an empty box is made and kept.")
    agent: bool = False
    image: Image = None
    keep: bool = False


@TOOLS.tool(from_boxes=True)
async def fleet_apply(caller: Caller, boxes: Annotated[list[Wanted], Field(max_length=100)]) -> object:
    """Delegates many tasks. A key that was applied before starts nothing and gives its box, so it is safe to repeat."""
    delegations, applied = caller.fleet.delegations, []
    requests = [
        DelegationRequest(
            it.task or "true",
            it.agent and bool(it.task),
            it.keep or not it.task,
            image=it.image or ("claude-code" if it.agent else None),
            key=it.key,
        )
        for it in boxes
    ]
    fresh = {it.key: it for it in reversed(requests) if not await delegations.box_with_key(caller.who, it.key)}
    for request in fresh.values():  # All are checked before any is started.
        await delegations.plan(caller.who, request)
    for request in requests:
        (box,) = await delegations.delegate(caller.who, request, ignore_progress)
        view = brief(await caller.fleet.reports.view_one(caller.who, box), 200)
        applied.append({"key": request.key, "created": fresh.get(request.key) is request, **view})
    return applied


@TOOLS.tool(from_boxes=True)
async def box_wait(caller: Caller, box: BoxNames, timeout: Duration = 50) -> object:
    """Waits until the boxes have finished, one has a question, or the timeout. Gives `finished` and receipts."""
    fleet, found = caller.fleet, [await caller.find(reference) for reference in _listed(box)]

    async def a_question() -> None:
        async for asks in fleet.reports.follow_asks(caller.who):
            if {ask.box for ask in asks} & {it.name for it in found}:
                return

    finished = False
    async with until(a_question):
        with suppress(TimedOutError):
            await fleet.work.wait(caller.who, found, seconds(_spelled(timeout), "timeout"))
            finished = True
    receipts = await fleet.reports.receipts(caller.who, found)
    for run in (it.run for it in receipts if it.run):
        share = max(3, 200 // len(found))
        run.denials = run.denials[:share]
        run.files, run.hosts, run.asks = run.files and run.files[:share], run.hosts[:share], run.asks[-share:]
    return {"finished": finished, "boxes": brief(receipts, max(100, MAX_TEXT // 10 // len(found)))}


@TOOLS.tool(from_boxes=True)
async def box_stop(caller: Caller, box: BoxName) -> object:
    """Ends a box's run and all that it started. What a delegated run had done is kept, for box_diff."""
    stopped = await caller.fleet.work.stop(caller.who, found := await caller.find(box))
    view = brief(await caller.fleet.reports.view_one(caller.who, found))
    return view | {"notice": stopped.notice.replace("session stop", "session_stop")} if stopped.notice else view


@TOOLS.tool(from_boxes=True)
async def box_continue(caller: Caller, box: BoxName, text: str | None = None) -> object:
    """Picks up the agent's conversation in a box that was kept or rate-limited, perhaps with new instructions."""
    await caller.fleet.work.continue_run(caller.who, found := await caller.find(box), text, ignore_progress)
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool(from_boxes=True)
async def box_diff(
    caller: Caller,
    box: BoxName,
    offset: Annotated[int, Field(ge=0)] = 0,
    all: Annotated[bool, Field(description="Include the files that git ignores.")] = False,
) -> object:
    """What a finished delegated run changed, as a patch. If `next` is not null, call again with it as the offset."""
    main, ignored = caller.fleet.work.diff(caller.who, await caller.find(box))
    patch = (main + ignored if all else main).decode(errors="replace")
    end = offset + len(start_that_fits(patch[offset : offset + MAX_TEXT]))
    return {"diff": patch[offset:end], "next": end if end < len(patch) else None}


@TOOLS.tool()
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
) -> object:
    """Makes a box that stays until it is removed: to prepare and fork, to run commands in, or for a session."""
    options = BoxOptions(
        spell_login(box, workspace, image, size),
        None if egress is None else Policy.parse(egress),
        parse_labels(_pairs(labels)),
        parse_env(_pairs(env)),
        tuple(pip or ()),
        Lifetime.parse(_spelled(ttl), _spelled(delete_after), always_on),
        tuple(ports or ()),
    )
    if snapshot is None:
        made = await caller.fleet.boxes.create(caller.who, options, ignore_progress)
    else:
        made = await caller.fleet.snapshots.create_box(caller.who, snapshot, options, ignore_progress)
    return await caller.fleet.reports.detail(caller.who, made)


@TOOLS.tool(from_boxes=True)
async def box_exec(caller: Caller, box: BoxName, command: str, timeout: attached.Timeout = 1800) -> object:
    """Runs a bash command in a box, waking it if need be. Returns its output, stderr included, and its exit code."""
    return await attached.run_command(caller, box, command, timeout)


@TOOLS.tool(from_boxes=True)
async def box_suspend(caller: Caller, box: BoxName) -> object:
    """Puts a box to sleep. Idle boxes do that by themselves, and any use wakes them."""
    await caller.fleet.boxes.suspend(caller.who, found := await caller.find(box))
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool(from_boxes=True)
async def box_resume(caller: Caller, box: BoxName) -> object:
    """Wakes a box."""
    await caller.fleet.boxes.resume(caller.who, found := await caller.find(box))
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool()
async def box_fork(caller: Caller, box: BoxName, names: Annotated[list[str], Field(max_length=100)]) -> object:
    """Copies a box as it is now, once for each name. To run a task in copies, use box_delegate's `fork` instead."""
    made = await caller.fleet.snapshots.fork(caller.who, await caller.find(box), names, ignore_progress)
    return await caller.fleet.reports.view(caller.who, made)


@TOOLS.tool()
async def box_attach(caller: Caller, box: BoxName) -> object:
    """Gives the URL and token of an MCP server for that box alone, with a shell and file tools."""
    async with caller.fleet.boxes.connect(caller.who, found := await caller.find(box)):
        return await attached.attach(caller.fleet, caller.who, found)


@TOOLS.tool()
async def box_rm(caller: Caller, box: BoxNames) -> object:
    """Removes boxes for good, with their disks, logs and diffs. Fetch any diff that you want first."""
    return {"removed": await caller.fleet.boxes.remove(caller.who, _listed(box))}


@TOOLS.tool()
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
    options = _options(cwd, model, effort, tools, trust_repo)
    return {"session": (await caller.fleet.sessions.start(caller.who, await caller.find(box), options, prompt)).id}


@TOOLS.tool()
async def session_send(caller: Caller, session: str, text: str) -> object:
    """Gives a session its next turn, which waits for those before it. Returns at once: follow it with box_wait."""
    return {"session": (await caller.fleet.sessions.send(caller.who, session, text)).id}


@TOOLS.tool(from_boxes=True)
async def session_list(caller: Caller) -> object:
    """Lists your latest sessions."""
    return brief((await caller.fleet.reports.sessions(caller.who))[-100:], 200)


@TOOLS.tool()
async def session_stop(caller: Caller, session: str) -> object:
    """Ends a session and its turn. The box and the events stay."""
    return {"session": (await caller.fleet.sessions.stop(caller.who, session)).id}


@TOOLS.tool()
async def ask_answer(caller: Caller, id: str, answer: str) -> object:
    """Answers an open question from hopbox://asks: with an option, yes or no for an approval, or any text."""
    ask = await caller.fleet.inbox.answer(caller.who, id, answer)
    return brief({"id": ask.id, "answer": ask.answer})


@TOOLS.tool()
async def surface_render(caller: Caller, name: str, html: str, box: BoxName | None = None) -> object:
    """Shows your user a page, at the URL returned. The same name again updates it, in open viewers too.

    It must be whole in itself: inline scripts and styles work, and nothing is fetched. Clicks on buttons, submitted
    forms and calls of hopbox.send(value) become events, which hopbox://surface/NAME/events gives.
    """
    found = await caller.find(box) if box else None
    return await caller.fleet.surfaces.publish(caller.who, found, name, html.encode(errors="replace"))


@TOOLS.tool(from_boxes=True)
async def read_resource(caller: Caller, uri: str) -> object:
    """Reads hopbox://guide, hopbox://fleet, hopbox://asks, hopbox://home, hopbox://version, hopbox://box/BOX/log,
    hopbox://box/BOX/trace, hopbox://session/ID/events or hopbox://surface/NAME/events?box=BOX.

    For the last four, add ?from=N with the `next` of the page before.
    """
    return await resources.read(caller, uri)

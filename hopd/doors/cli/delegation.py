"""Handing out tasks, and reading what came of them."""

import time
from typing import Annotated

from cyclopts import Parameter

from box_guest.durations import duration_in_words, format_duration
from box_guest.text import block
from hopd.doors import narration, rendering
from hopd.doors.cli.caller import BoxName, Caller, Cwd, Effort, Json, Model, Tools, TrustRepo, app
from hopd.egress.policy import Policy
from hopd.errors import UsageError
from hopd.fleet.boxes.options import dollars, parse_labels, seconds
from hopd.fleet.views.models import BoxDetail
from hopd.fleet.work.delegations import DelegationRequest
from hopd.fleet.work.launch import parse_tools
from hopd.store.records import Options, Status


@app.command
async def delegate(
    text: Annotated[str, Parameter(help="The task. With -, it is read from stdin.")],
    /,
    *,
    agent: Annotated[bool, Parameter(help="Give it to an agent, not a shell.", show_default=False)] = False,
    keep: Annotated[bool, Parameter(help="Suspend the box afterwards; do not archive it.", show_default=False)] = False,
    name: Annotated[str | None, Parameter(help="The box's name. Copies are numbered.")] = None,
    image: Annotated[str | None, Parameter(help="By default, base; or claude-code for an agent.")] = None,
    workspace: Annotated[
        str | None, Parameter(name=["--workspace", "-w"], help="Whose /wrk and secrets it has.")
    ] = None,
    size: Annotated[str | None, Parameter(help="small, medium or large.")] = None,
    fork: Annotated[str | None, Parameter(help="Work in a copy of this box.")] = None,
    copies: Annotated[int, Parameter(help="How many attempts to make at once.")] = 1,
    egress: Annotated[str | None, Parameter(help="open, none, ask, or hosts with commas.")] = None,
    label: Annotated[list[str] | None, Parameter(help="KEY=VALUE, for ps --label. May repeat.")] = None,
    check: Annotated[str | None, Parameter(help="A command that judges the work. Put -- before the task.")] = None,
    timeout: Annotated[str | None, Parameter(help="Kill the run after this long.")] = None,
    max_cost: Annotated[str | None, Parameter(help="Ask before spending more US dollars than this.")] = None,
    cwd: Cwd = None,
    model: Model = None,
    effort: Effort = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Run a task in a box of its own, unattended"""
    task = await caller.text(text, "the task")
    request = DelegationRequest(
        # A script may have been saved on Windows, and bash would take each CR for part of a word.
        task.replace("\r\n", "\n") if text == "-" and not agent else task,
        agent=agent,
        keep=keep,
        name=name,
        workspace=workspace,
        image=image,
        size=size,
        fork=fork,
        copies=copies,
        egress=None if egress is None else Policy.parse(egress),
        labels=parse_labels(label or ()),
        check=check,
        timeout=seconds(timeout, "--timeout"),
        max_cost=dollars(max_cost, "--max-cost"),
        options=Options(cwd=cwd, model=model, effort=effort, tools=parse_tools(tools), trust_repo=trust_repo),
    )
    boxes = await caller.fleet.delegations.delegate(caller.who, request, caller.tell)
    caller.subject.extend(box.name for box in boxes)
    views = await caller.fleet.reports.view(caller.who, boxes)
    await caller.show(json, views, "".join(f"{box.name}\n" for box in boxes))
    if request.timeout:
        caller.tell(f"the run will be stopped in {duration_in_words(request.timeout)}, counted from its start")


@app.command
async def wait(
    *box: Annotated[str, Parameter(help="Names or ids.")],
    timeout: Annotated[str | None, Parameter(help="Give up after this long, with status 124.")] = None,
    json: Json = False,
    caller: Caller,
) -> int:
    """Wait for boxes' work, and compare it"""
    if not box:
        raise UsageError("wait needs a box", "name one; ps lists them")
    found = [await caller.find(reference) for reference in box]
    await caller.fleet.work.wait(caller.who, found, seconds(timeout, "--timeout"))
    details = await caller.fleet.reports.receipts(caller.who, found)
    headings = ("NAME", "STATUS", "TOOK", "COST", "FILES", "CHECK", "RESULT")
    await caller.show(json, details, rendering.table(headings, map(_compared, details), caller.width))
    return int(any(it.failed or it.status is Status.WORKING for it in details))


def _compared(box: BoxDetail) -> tuple[object, ...]:
    said = (box.message or box.result or "")[:1000].replace("\n", " ")
    if (run := box.run) is None:
        return box.name, box.status, "", "", "", "", said
    took = format_duration((run.ended_at or time.time()) - run.started_at)
    cost = "unknown" if run.unpriced_models else narration.cost(box.cost_usd, [])
    files = "" if run.files is None else len(run.files)
    return box.name, box.status, took, cost, files, run.check.state if run.check else "", said


@app.command
async def diff(
    box: BoxName,
    /,
    *,
    all: Annotated[bool, Parameter(help="Include the files that git ignores.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Print a delegated run's changes, for git apply"""
    patch, ignored = caller.fleet.work.diff(caller.who, await caller.find(box))
    if all:
        patch += ignored
    elif ignored:
        caller.tell("files that git ignores were changed too; --all includes them")
    if json or caller.terminal.width:
        readable = patch.decode(errors="replace")
        await caller.show(json, {"diff": readable}, block(readable))
    else:
        await caller.terminal.write(patch)

"""The tools that hand out work and follow it. Their docstrings are what a model reads."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from hopd.core.concurrency import until
from hopd.core.errors import TimedOutError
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
    TaskFileText,
    Tools,
    TrustRepo,
    select,
)
from hopd.doors.mcp.paging import MAX_TEXT, brief
from hopd.doors.mcp.toolbox import Caller, Effect
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.base.timetable import parse_timing
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.tasks.task_file import MAX_TASKS, read_task_file
from hopd.fleet.tasks.task_options import BatchLimits, TaskOptions, pairs_of, spelled
from hopd.fleet.views.models import view_schedule


@TOOLS.tool(Effect.ADDS)
async def box_delegate(
    caller: Caller,
    task: Annotated[str, Field(description="Complete instructions for an agent, or else a shell command.")],
    agent: Annotated[bool, Field(description="Give the task to a coding agent, not to a shell.")] = False,
    keep: Annotated[bool, Field(description="Keep the box afterwards, to continue or look around in.")] = False,
    name: str | None = None,
    image: Image = None,
    workspace: str | None = None,
    size: Size = None,
    fork: Annotated[
        str | None, Field(description="A prepared box, to work in a copy of. From a box, . is itself.")
    ] = None,
    copies: Annotated[int, Field(description="How many attempts to make at once.")] = 1,
    egress: Egress = None,
    labels: dict[str, str] | None = None,
    check: Annotated[str | None, Field(description="A shell command that judges the work, such as make test.")] = None,
    check_in_place: Annotated[bool, Field(description="Check in the task's own box, not a clean machine.")] = False,
    timeout: Duration = None,
    max_cost: Annotated[
        float | None, Field(description="US dollars. At this much, the box asks before going on.")
    ] = None,
    cwd: Cwd = None,
    model: str | None = None,
    effort: str | None = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
    repo: Annotated[str | None, Field(description="A URL to clone first, and work in.")] = None,
    ref: str | None = None,
    snapshot: str | None = None,
    env: dict[str, str] | None = None,
    setup: Annotated[str | None, Field(description="A shell command to run first, such as an install.")] = None,
    retries: Annotated[int, Field(description="How often to hand a failed check back to the agent.")] = 0,
    push: Annotated[bool, Field(description="Push good work to origin, as the branch hopd/NAME.")] = False,
    then: Annotated[str | None, Field(description="A shell command to run last, if all went well.")] = None,
    wait_for_limit: Annotated[bool, Field(description="Go on by itself when a usage limit is reset.")] = False,
    answer_within: Duration = None,
    stall: Duration = None,
    each: Annotated[bool, Field(description="Each line of `task` is a task of its own.")] = False,
    parallel: Annotated[int | None, Field(description="Run at most this many of the boxes at once.")] = None,
    batch_cost: Annotated[float | None, Field(description="As max_cost, for all the boxes together.")] = None,
    spawn: Spawn = 0,
) -> object:
    """Runs a task unattended, in a new box. Returns a list of the boxes at once: follow it with box_wait."""
    given = {key: value for key, value in locals().items() if key in TaskOptions.model_fields}
    options = TaskOptions.model_validate(given | {"label": labels})
    lines = [line.strip() for line in task.split("\n") if line.strip()][: MAX_TASKS + 1]
    requests = options.each(lines) if each and lines else [options.request(task)]
    accepted = await caller.fleet.delegations.delegate(
        caller.who, requests, ignore_progress, BatchLimits.parse(parallel, batch_cost)
    )
    return brief(await caller.fleet.reports.view(caller.who, [box for it in accepted for box in it.boxes]), 200)


class Wanted(BaseModel):
    model_config = ConfigDict(extra="forbid")
    key: str = Field(min_length=1, max_length=200, description="Your own name for this piece of work.")
    task: str | None = Field(None, description="Without one, an empty box is made and kept.")
    agent: bool = False
    image: Image = None
    keep: bool = False


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def fleet_apply(caller: Caller, boxes: Annotated[list[Wanted], Field(max_length=100)]) -> object:
    """Delegates many tasks. A key that was applied before starts nothing and gives its box, so it is safe to repeat."""
    requests = {
        it.key: replace(
            TaskOptions(
                agent=it.agent and bool(it.task),
                keep=it.keep or not it.task,
                image=it.image or ("claude-code" if it.agent else None),
            ).request(it.task or "true"),
            key=it.key,
        )
        for it in reversed(boxes)
    }
    wanted = [requests[key] for key in dict.fromkeys(it.key for it in boxes)]
    accepted = await caller.fleet.delegations.delegate(caller.who, wanted, ignore_progress)
    views, applied = {it.key: it for it in await caller.fleet.reports.applied(caller.who, accepted)}, []
    for it in boxes:
        applied.append(brief(views[it.key], 200))
        views[it.key].created = False
    return applied


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def tasks_apply(caller: Caller, file: TaskFileText, dry_run: bool = False) -> object:
    """Delegates the tasks of a TOML file, which hopbox://guide describes. A key applied before starts nothing."""
    tasks, delegations = read_task_file(file.encode(errors="replace")), caller.fleet.delegations
    if dry_run:
        accepted = await delegations.plan(caller.who, tasks.requests, tasks.limits)
    else:
        accepted = await delegations.delegate(caller.who, tasks.requests, ignore_progress, tasks.limits)
    return brief(await caller.fleet.reports.applied(caller.who, accepted), 200)


@TOOLS.tool(Effect.MAY_DESTROY)
async def schedule_set(
    caller: Caller,
    name: str,
    file: TaskFileText,
    every: Duration = None,
    at: Annotated[str | None, Field(description="In place of `every`: a time of day, as HH:MM.")] = None,
    days: Annotated[str | None, Field(description="Such as mon-fri.")] = None,
    tz: str | None = None,
) -> object:
    """Applies a task file at set times. hopbox://schedules lists them."""
    timing = parse_timing(spelled(every), at, days, tz)
    return view_schedule(await caller.fleet.schedules.set(caller.who, name, timing, file.encode(errors="replace")))


@TOOLS.tool(Effect.ADDS)
async def schedule_run(caller: Caller, name: str) -> object:
    """Applies a schedule's file now."""
    accepted = await caller.fleet.schedules.run(caller.who, name, ignore_progress)
    return brief(await caller.fleet.reports.applied(caller.who, accepted), 200)


@TOOLS.tool(Effect.MAY_DESTROY)
async def schedule_rm(caller: Caller, name: str) -> object:
    """Removes a schedule. Its boxes stay."""
    await caller.fleet.schedules.remove(caller.who, name)
    return {"removed": [name.lower()]}


@TOOLS.tool(Effect.READS, from_boxes=True)
async def fleet_digest(caller: Caller, since: Duration = "24h", labels: Labels = None) -> object:
    """What needs your user, what failed and why, what is ready and on which branch, and the cost."""
    period = seconds(spelled(since), "since") or time.time()
    found = await caller.fleet.digests.digest(caller.who, period, parse_labels(pairs_of(labels)))
    return brief(found, 300)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def fleet_usage(
    caller: Caller,
    since: Duration = None,
    month: Annotated[str | None, Field(description="In place of `since`: a month, as YYYY-MM.")] = None,
    by: Annotated[list[str] | None, Field(description="Any of day, model, box, project and label:KEY.")] = None,
) -> object:
    """Tokens and US dollars spent, removed boxes included. By default, in the last 30 days, for each model.

    It gives the totals, and the first 100 rows.
    """
    spending = await caller.fleet.ledger.spending(caller.who, spelled(since), month, by or [])
    del spending.rows[100:]
    return brief(spending, 200)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def box_wait(
    caller: Caller, box: BoxNames | None = None, timeout: Duration = 50, labels: Labels = None
) -> object:
    """Waits until the boxes have finished, one has a question, or the timeout. Gives `finished` and receipts."""
    fleet, found = caller.fleet, await select(caller, box, labels)

    async def a_question() -> None:
        async for asks in fleet.reports.follow_asks(caller.who):
            if {ask.box for ask in asks} & {it.name for it in found}:
                return

    finished = False
    async with until(a_question):
        with suppress(TimedOutError):
            await fleet.work.wait(caller.who, found, seconds(spelled(timeout), "timeout"))
            finished = True
    receipts = await fleet.reports.receipts(caller.who, found)
    for run in (it.run for it in receipts if it.run):
        share = max(3, 200 // len(found))
        run.outputs = run.outputs[:share]
        run.denials, run.commits = run.denials[:share], run.commits[-share:]
        run.files, run.hosts, run.asks = run.files and run.files[:share], run.hosts[:share], run.asks[-share:]
    for receipt in receipts:
        receipt.attempts = []  # box_attempts has them.
    return {"finished": finished, "boxes": brief(receipts, max(100, MAX_TEXT // 10 // len(found)))}


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def box_stop(caller: Caller, box: BoxName | None = None, labels: Labels = None) -> object:
    """Ends a box's run and all that it started. What a delegated run had done is kept, for box_diff."""
    found, *others = await select(caller, box, labels)
    if labels:
        return {"stopped": [it.name for it in await caller.fleet.work.stop_all(caller.who, [found, *others])]}
    stopped = await caller.fleet.work.stop(caller.who, found)
    view = brief(await caller.fleet.reports.view_one(caller.who, found))
    if notice := stopped.notice("session_stop"):
        view["notice"] = notice
    return view

"""Taking up work that has ended: following it up, running it again, and pushing it."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors.cli.caller import BoxName, Caller, Json, Labels, app
from hopd.fleet.runs.status import parse_statuses
from hopd.fleet.tasks.attempt_changes import Changes

Fork = Annotated[str | None, Parameter(help="Rebuild an archived box from a copy of this one.")]
NewModel = Annotated[str | None, Parameter(help="Another model, from this attempt on.")]
NewTimeout = Annotated[str | None, Parameter(help="Another time limit, or never.")]
NewCheck = Annotated[str | None, Parameter(help="Another check. Put -- after it.")]
NewBudget = Annotated[str | None, Parameter(help="Another budget in US dollars, for all its attempts together.")]
NewBatchBudget = Annotated[str | None, Parameter(help="Another budget for its whole batch.")]


@app.command(name="continue")
async def continue_(
    box: BoxName,
    text: Annotated[str | None, Parameter(help="What to tell the agent. With -, it is read from stdin.")] = None,
    /,
    *,
    fork: Fork = None,
    model: NewModel = None,
    timeout: NewTimeout = None,
    check: NewCheck = None,
    max_cost: NewBudget = None,
    batch_cost: NewBatchBudget = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Pick up an agent's run where it ended"""
    changes = Changes.parse(model, timeout, check, max_cost, batch_cost)
    found = await caller.find(box)
    message = text and await caller.text(text, "the message")
    await caller.fleet.work.continue_run(caller.who, found, message, caller.tell, fork, changes)
    await caller.show_box(json, found, f"{found.name} goes on; follow it with: log {found.name} --follow")


@app.command
async def retry(
    *box: Annotated[str, Parameter(help="Names or ids.")],
    label: Labels = None,
    status: Annotated[
        list[str] | None, Parameter(help="Only those with this status, such as failed. May repeat.")
    ] = None,
    fork: Annotated[str | None, Parameter(help="Start from a copy of this box, as it is now.")] = None,
    model: NewModel = None,
    timeout: NewTimeout = None,
    check: NewCheck = None,
    max_cost: NewBudget = None,
    batch_cost: NewBatchBudget = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Run tasks again, each as a new attempt"""
    changes, statuses = Changes.parse(model, timeout, check, max_cost, batch_cost), parse_statuses(status or [])
    found = await caller.select("retry", box, label)
    retried = await caller.fleet.work.retry(
        caller.who, found, statuses, changes, caller.tell, are_named=bool(box), fork=fork
    )
    if label:
        caller.subject.extend(it.name for it in retried)
    views = await caller.fleet.reports.view(caller.who, retried)
    await caller.show(json, views, "".join(f"{it.name}\n" for it in retried))
    if not retried:
        caller.tell("none of those boxes has a task to run again")


@app.command
async def push(
    box: BoxName,
    /,
    *,
    fork: Fork = None,
    no_verify: Annotated[
        bool, Parameter(help="Push what a secret or a hook holds back.", show_default=False, negative=())
    ] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Push a finished task's branch to origin"""
    found = await caller.find(box)
    branch = await caller.fleet.work.push(caller.who, found, caller.tell, fork, no_verify=no_verify)
    await caller.show_box(json, found, f"{found.name} is pushing {branch}; follow it with: wait {found.name}")

"""Reading and stopping agent runs."""

from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.text import block
from hopd.core.errors import UsageError
from hopd.doors import narration, rendering
from hopd.doors.cli.caller import COUNT, AttemptNumber, BoxName, Caller, Follow, Json, Labels, Start, app
from hopd.doors.trace_story import tell_trace
from hopd.fleet.views.models import view_events
from hopd.store.records import Run

_TASK_SHOWN = 2000


@app.command
async def log(
    box: BoxName,
    /,
    *,
    run: Annotated[
        int | None, Parameter(help="A run's number, instead of the delegated or latest.", validator=COUNT)
    ] = None,
    attempt: AttemptNumber = None,
    start: Start = 0,
    follow: Follow = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show a run's transcript"""
    if run is not None and attempt is not None:
        raise UsageError("--run and --attempt each choose the run", "give one of them")
    logs, out = caller.fleet.logs, caller.terminal.print
    found = await caller.find(box)
    if follow and run is None:
        await caller.fleet.work.wait_for_start(caller.who, found)
    record = await (
        logs.find_run(caller.who, found, run) if attempt is None else logs.run_of_attempt(caller.who, found, attempt)
    )
    if not json and start == 0:
        await out(_heading(found.name, record))
    last_words = ""
    async for page in logs.follow_run(caller.who, found, record, start):
        told = rendering.as_json(view_events(page)) if json else narration.narrate(record, page, start)
        start, last_words = max(start, page.next), told or last_words
        await out(told)
        if not follow:
            break
    if not json:
        record = await logs.find_run(caller.who, found, record.number) if follow else record
        result = block(record.result or "").strip()
        # The transcript may have lost it, to truncation or to --from.
        await out(f"{result}\n" if record.reported_ok and result not in last_words else "")
        await out(narration.outcome_line(record, await logs.bill(caller.who, found, record)))


def _heading(box: str, run: Run) -> str:
    task = narration.quoted(run.task[:_TASK_SHOWN] + " …" * (len(run.task) > _TASK_SHOWN))
    return f"run {run.number} in {box}, started {rendering.age(run.started_at)} ago\n{task}\n\n"


@app.command
async def trace(
    box: BoxName,
    /,
    *,
    run: Annotated[
        int | None, Parameter(help="A run's number, or 0 for requests outside any run.", validator=COUNT)
    ] = None,
    start: Start = 0,
    follow: Follow = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show what the model was sent, and said"""
    logs, who, found = caller.fleet.logs, caller.who, await caller.find(box)
    if follow and run is None:
        await caller.fleet.work.wait_for_start(who, found)
    number = await logs.find_trace(who, found, run, wait=follow)
    if not json and start == 0:
        await caller.terminal.print(f"{f'run {number}' if number else 'requests outside any run'} in {found.name}\n")
    async for page in logs.follow_trace(who, found, number, start):
        await caller.show(json, view_events(page) | {"run": number}, "" if json else tell_trace(page, start))
        start = max(start, page.next)
        if not follow:
            break
    if not json and start == 0:
        caller.tell("nothing has crossed the gateway")
    if run is None and number and logs.read_trace(who, found, 0, 2**62).next:
        caller.tell(f"{found.name} has also made requests outside any run: trace {found.name} --run 0")


@app.command
async def stop(*box: BoxName, label: Labels = None, json: Json = False, caller: Caller) -> None:
    """End a box's run, and all that it started"""
    found, *others = await caller.select("stop", box, label)
    if label or others:
        caller.subject.extend(
            names := [it.name for it in await caller.fleet.work.stop_all(caller.who, [found, *others])]
        )
        await caller.show(
            json, {"stopped": names}, "".join(f"stopped {name}\n" for name in names) or "none was at work\n"
        )
        return
    stopped = await caller.fleet.work.stop(caller.who, found)
    bills = [await caller.fleet.logs.bill(caller.who, found, run) for run in stopped.runs]
    told = "".join(
        f"run {run.number} in {found.name}: {narration.outcome_line(run, bill)}"
        for run, bill in zip(stopped.runs, bills, strict=True)
    )
    facts: dict[str, object] = {"stopped": [run.number for run in stopped.runs]}
    if stopped.turns_waiting:
        facts |= {"session": stopped.session_id, "turns_waiting": stopped.turns_waiting}
    if stopped.children:
        facts["children"] = stopped.children
        told += "".join(f"stopped {name}\n" for name in stopped.children)
    await caller.show(json, facts, told or f"stopped {found.name}\n")
    if notice := stopped.notice("session stop"):
        caller.tell(notice)

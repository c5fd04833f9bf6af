"""Reading and stopping agent runs."""

import textwrap
from typing import Annotated

from cyclopts import Parameter, validators

from box_guest.text import block
from hopd.doors import narration, rendering
from hopd.doors.cli.caller import BoxName, Caller, Follow, Json, app
from hopd.errors import NotFoundError
from hopd.fleet.views import view_page
from hopd.store.records import Run

_TASK_SHOWN = 2000
_COUNT = validators.Number(gte=0, lt=2**62)


@app.command
async def log(
    box: BoxName,
    /,
    *,
    run: Annotated[int | None, Parameter(help="A run's number, instead of the latest.", validator=_COUNT)] = None,
    start: Annotated[int, Parameter(name="--from", help="The first event's seq.", validator=_COUNT)] = 0,
    follow: Follow = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show a run's transcript"""
    runs, out = caller.fleet.runs, caller.terminal.print
    found = await caller.find(box)
    record = await runs.find(found, run)
    if not json and start == 0:
        await out(_heading(found.name, record))
    last_words = ""
    async for page in runs.follow(record, start):
        told = rendering.as_json(view_page(page)) if json else narration.narrate(record, page, start)
        start, last_words = max(start, page.next), told or last_words
        await out(told)
        if not follow:
            break
    if not json:
        record = await runs.with_id(found, record.id) if follow else record
        result = block(record.result or "").strip()
        # The transcript may have lost it, to truncation or to --from.
        await out(f"{result}\n" if record.reported_ok and result not in last_words else "")
        await out(narration.outcome_line(record))


def _heading(box: str, run: Run) -> str:
    task = block(run.task[:_TASK_SHOWN].strip()) + " …" * (len(run.task) > _TASK_SHOWN)
    quoted = textwrap.indent(task, "> ", lambda _: True)
    return f"run {run.number} in {box}, started {rendering.age(run.started_at)} ago\n{quoted}\n\n"


@app.command
async def stop(box: BoxName, /, *, json: Json = False, caller: Caller) -> None:
    """End a box's run, and all that it started"""
    found = await caller.find(box)
    stopped = await caller.fleet.stop_runs(found)
    if not stopped:
        raise NotFoundError(f"{found.name} has no run under way", f"to remove the box itself, use rm {found.name}")
    told = "".join(f"run {run.number} in {found.name}: {narration.outcome_line(run)}" for run in stopped)
    await caller.show(json, {"stopped": [run.number for run in stopped]}, told)

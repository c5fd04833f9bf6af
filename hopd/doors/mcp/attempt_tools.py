"""The tools that read a task's attempts and begin further ones. Their docstrings are what a model reads."""

from typing import Annotated

import anyio
from pydantic import Field

from hopd.doors.mcp.fleet_toolbox import TOOLS, BoxName, BoxNames, Duration, Labels, select
from hopd.doors.mcp.paging import MAX_TEXT, brief, start_that_fits
from hopd.doors.mcp.toolbox import Caller, Effect
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.runs.status import parse_statuses
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.tasks.attempt_changes import Changes

Attempt = Annotated[int | None, Field(ge=1, lt=2**31, description="An earlier attempt's number, from box_attempts.")]
Offset = Annotated[int, Field(ge=0)]
NewCheck = Annotated[str | None, Field(description="Another check, from this attempt on.")]
NewBudget = Annotated[float | None, Field(description="Another budget in US dollars, for all attempts together.")]
_MOST_ATTEMPTS = 20


def _page(name: str, content: bytes, offset: int) -> dict[str, object]:
    text = content.decode(errors="replace")
    end = offset + len(start_that_fits(text[offset : offset + MAX_TEXT]))
    return {name: text[offset:end], "next": end if end < len(text) else None}


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def box_continue(
    caller: Caller,
    box: BoxName,
    text: str | None = None,
    fork: str | None = None,
    model: str | None = None,
    timeout: Duration = None,
    check: NewCheck = None,
    max_cost: NewBudget = None,
    batch_cost: NewBudget = None,
) -> object:
    """Picks up the agent's conversation, perhaps with new text. An archived box is rebuilt, from `fork` if given."""
    changes, found = Changes.parse(model, timeout, check, max_cost, batch_cost), await caller.find(box)
    await caller.fleet.work.continue_run(caller.who, found, text, ignore_progress, fork, changes)
    return brief(await caller.fleet.reports.view_one(caller.who, found))


@TOOLS.tool(Effect.ADDS, from_boxes=True)
async def box_retry(
    caller: Caller,
    box: BoxNames | None = None,
    labels: Labels = None,
    status: Annotated[str | None, Field(description="Only those with this status, such as failed.")] = None,
    fork: Annotated[str | None, Field(description="A box to start from a copy of, as it is now.")] = None,
    model: str | None = None,
    timeout: Duration = None,
    check: NewCheck = None,
    max_cost: NewBudget = None,
    batch_cost: NewBudget = None,
) -> object:
    """Runs tasks again from their beginning, each as a new attempt. Returns their boxes: follow it with box_wait."""
    changes, found = Changes.parse(model, timeout, check, max_cost, batch_cost), await select(caller, box, labels)
    statuses = parse_statuses([] if status is None else [status])
    retried = await caller.fleet.work.retry(
        caller.who, found, statuses, changes, ignore_progress, are_named=bool(box), fork=fork
    )
    return brief(await caller.fleet.reports.view(caller.who, retried), 200)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def box_attempts(caller: Caller, box: BoxName) -> object:
    """Lists the latest 20 attempts at a box's task, each with its prompt, result, cost, check and commit."""
    detail = await caller.fleet.reports.detail(caller.who, await caller.find(box))
    return brief(detail.attempts[-_MOST_ATTEMPTS:], 200)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def box_diff(
    caller: Caller,
    box: BoxName,
    offset: Offset = 0,
    all: Annotated[bool, Field(description="Include the files that git ignores.")] = False,
    stat: Annotated[bool, Field(description="Only the files, with the lines added and removed.")] = False,
    attempt: Attempt = None,
) -> object:
    """What a finished delegated run changed, as a patch. If `next` is not null, call again with it as the offset."""
    main, ignored = await caller.fleet.saved.diff(caller.who, await caller.find(box), attempt)
    patch = main + ignored if all else main
    if stat:
        files = await anyio.to_thread.run_sync(files_of, patch)
        patch = "".join(f"+{file.added} -{file.removed} {file.path}\n" for file in files).encode()
    return _page("diff", patch, offset)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def box_output(caller: Caller, box: BoxName, path: str, offset: Offset = 0, attempt: Attempt = None) -> object:
    """Reads, as text, one of the `outputs` of a receipt. If `next` is not null, call again with it as the offset."""
    return _page("text", await caller.fleet.saved.output(caller.who, await caller.find(box), path, attempt), offset)


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def box_push(caller: Caller, box: BoxName, fork: str | None = None) -> object:
    """Pushes a finished task's work to origin, as the branch hopd/BOX. Returns at once: follow it with box_wait."""
    await caller.fleet.work.push(caller.who, found := await caller.find(box), ignore_progress, fork)
    return brief(await caller.fleet.reports.view_one(caller.who, found))

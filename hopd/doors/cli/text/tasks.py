"""The text of the commands that hand out tasks, and compare or show their work."""

import time

from box_guest.protocol.durations import format_duration
from box_guest.protocol.text import line
from hopd.api import reviews, tasks
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.api.vocabulary import Status
from hopd.doors import narration, rendering
from hopd.doors.cli.progress import showing_progress
from hopd.doors.cli.text.screen import Screen, narrator, presenter
from hopd.doors.operations import tasks as operations
from hopd.doors.receipts import forge_work_in_words
from hopd.fleet.runs.failure_lines import without_colour


def _names_of(boxes: list[BoxView]) -> str:
    return "".join(f"{box.name}\n" for box in boxes)


@presenter
def delegate(screen: Screen, request: tasks.Delegate, boxes: list[BoxView]) -> str:
    return _names_of(boxes)


@presenter
def retry(screen: Screen, request: tasks.Retry, boxes: list[BoxView]) -> str:
    return _names_of(boxes)


@presenter
async def continue_run(screen: Screen, request: tasks.Continue, reply: BoxView | list[BoxView]) -> str:
    if isinstance(reply, list):
        return _names_of(reply)
    delegation = await screen.call.fleet.delegations.of(screen.call.who, await screen.call.find(reply.id))
    if delegation and delegation.attempt.is_planning and delegation.errand.cancelled:
        return f"the plan of {reply.name} is declined, which ends its task\n"
    return f"{reply.name} goes on; follow it with: log {reply.name} --follow\n"


@presenter
def review(screen: Screen, request: reviews.StartReview, box: BoxView) -> str:
    return f"{box.name} is being reviewed; follow it with: wait {box.name}\n"


@presenter
async def push(screen: Screen, request: tasks.Push, reply: BoxView | list[BoxView]) -> str:
    if isinstance(reply, list):
        return _names_of(reply)
    call = screen.call
    delegation = await call.fleet.delegations.of(call.who, await call.find(reply.id))
    branch = delegation.branch_on_origin if delegation else "its branch"
    return f"{reply.name} is pushing {branch}; follow it with: wait {reply.name}\n"


@presenter
async def merge(screen: Screen, request: tasks.Merge, box: BoxView) -> str:
    """In a pipe this gives the task's name at once. On a terminal it stays, and says how the merge goes."""
    if not screen.terminal.width:
        return _names_of([box])
    screen.call.tell(f"{box.name} is combining the branches, and goes on if you leave with Ctrl-C")
    (merged,) = await _waited_for(screen, tasks.Wait(box=[box.id]))
    outcome = {"name": merged.name, "status": merged.status, "message": merged.message} | forge_work_in_words(merged)
    return rendering.fields({name: value for name, value in outcome.items() if value})


async def _waited_for(screen: Screen, request: tasks.Wait) -> list[BoxDetail]:
    async with showing_progress(screen.call, screen.terminal, await screen.call.select(request)):
        return await operations.wait(screen.call, request)


@narrator
async def wait_with_progress(screen: Screen, request: tasks.Wait) -> None:
    await screen.call.send(await _waited_for(screen, request))


@presenter
def wait(screen: Screen, request: tasks.Wait, boxes: list[BoxDetail]) -> str:
    headings = ("NAME", "STATUS", "TOOK", "COST", "FILES", "CHECK", "RESULT")
    return rendering.table(headings, map(_row_of, boxes), screen.width)


def _row_of(box: BoxDetail) -> tuple[object, ...]:
    result = without_colour((box.message or box.result or "")[:1000]).replace("\n", " ")
    run = box.run
    if run is None:
        return box.name, box.status, "", "", "", "", result
    took = format_duration(run.seconds_in_all(time.time()))
    cost = "unknown" if run.unpriced_models else narration.cost(box.cost_usd, [])
    files = "" if run.files is None else run.file_count
    check = run.check.state if run.check else "not checked"
    return box.name, box.status, took, cost, files, check, result


def exit_status_of_wait(boxes: list[BoxDetail]) -> int:
    for box in boxes:
        ended_by_asking = box.changed_nothing and box.status is Status.NEEDS_YOU
        if box.failed or box.status is Status.WORKING or ended_by_asking:
            return 1
    return 0


@presenter
def diff(screen: Screen, request: tasks.Diff, patch: tasks.Patch | tasks.PatchSummary) -> str | bytes:
    if isinstance(patch, tasks.Patch):
        return patch.content
    rows = []
    for file in patch.files:
        counts = f"{'binary':>15}" if file.is_binary else _counts_of_lines(file.added, file.removed)
        rows.append(f"{counts}  {line(file.path, 1000)}\n")
    total = _counts_of_lines(sum(file.added for file in patch.files), sum(file.removed for file in patch.files))
    return "".join(rows) + f"{total}  in {rendering.count_of(len(patch.files), 'file')}\n"


def _counts_of_lines(added: int, removed: int) -> str:
    return f"{f'+{added}':>7} {f'-{removed}':>7}"


@presenter
def read_output(screen: Screen, request: tasks.ReadOutput, output: tasks.OutputContent) -> bytes:
    return output.content

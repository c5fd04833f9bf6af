"""Handles the operations that hand out tasks, take them up again, and read their work."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio

from box_guest.protocol.durations import duration_in_words
from hopd.api import reviews, tasks
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.api.vocabulary import Status
from hopd.core.errors import NotFoundError, NotPermittedError, RefusedError, UnavailableError, UsageError, blaming
from hopd.doors.operations.call import Call, handler
from hopd.fleet.base.durations import seconds
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.runs.status import parse_statuses
from hopd.fleet.saves.attachments import attachment_of
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest, Idempotency, requests_of
from hopd.store.records import Box


@handler
async def delegate(call: Call, request: tasks.Delegate) -> list[BoxView]:
    find_project = await call.fleet.projects.finder(call.who)
    attachment = await attachment_of(request)
    requests = [
        replace(one, attachment=attachment, session_file=request.session_file)
        for one in requests_of(request, find_project)
    ]
    limits = BatchLimits.parse(request, find_project(request.project) if request.project else None)
    idempotency = None
    if call.idempotency_key is not None:
        idempotency = Idempotency(call.idempotency_key, _digest_of(request))
    accepted = await call.fleet.delegations.delegate(call.who, requests, call.tell, limits, idempotency=idempotency)
    boxes = [box for task in accepted for box in task.boxes]
    call.subject.extend(box.name for box in boxes)
    if any(task.differs for task in accepted):
        call.tell("that key was applied before, to a different task; this one was not started")
    _tell_of_time_limits(call, requests[0], has_own_stall=request.stall is not None)
    return await call.fleet.reports.view(call.who, boxes)


def _digest_of(request: tasks.Delegate) -> str:
    """Returns a hash that the order of the request's labels and variables does not change."""
    ordered = request.model_copy(update={"labels": sorted(request.labels), "env": sorted(request.env)})
    return hashlib.sha256(ordered.model_dump_json(exclude_defaults=True).encode()).hexdigest()


def _tell_of_time_limits(call: Call, task: DelegationRequest, *, has_own_stall: bool) -> None:
    """Spells each limit out, so that someone who meant another unit sees that now."""
    if task.timeout:
        call.tell(f"the run will be stopped in {duration_in_words(task.timeout)}, counted from its start")
    if task.plan.answer_within:
        call.tell(f"a question will be settled without you in {duration_in_words(task.plan.answer_within)}")
    if has_own_stall and task.plan.stall:
        call.tell(f"a silent run will need you in {duration_in_words(task.plan.stall)}")


@handler
async def wait(call: Call, request: tasks.Wait) -> list[BoxDetail]:
    boxes = await call.select(request)
    await call.fleet.work.wait(call.who, boxes, seconds(request.timeout, "--timeout"))
    return await call.fleet.reports.receipts(call.who, boxes)


@handler
async def continue_run(call: Call, request: tasks.Continue) -> BoxView | list[BoxView]:
    changes = Changes.parse(request)
    attachment = await attachment_of(request)

    async def go_on(box: Box) -> None:
        await call.fleet.work.continue_run(call.who, box, request.text, call.tell, request.fork, changes, attachment)

    return await _for_one_or_each(call, request, go_on)


async def _for_one_or_each(
    call: Call, request: tasks.Continue | tasks.Push, act: Callable[[Box], Awaitable[None]]
) -> BoxView | list[BoxView]:
    """Acts on the named box, or on each box that has the labels. Of those, it passes over any that refuses."""
    if request.box is not None and not request.labels:
        box = await call.find(request.box)
        await act(box)
        return await call.fleet.reports.view_one(call.who, box)
    if request.box is not None or not request.labels:
        raise UsageError("name a box, or give a label", "use one of the two; ps lists your boxes", field="box")
    taken = []
    for box in await call.fleet.boxes.select(call.who, [], parse_labels(request.labels)):
        try:
            await act(box)
            taken.append(box)
        except NotPermittedError:
            raise
        except (RefusedError, NotFoundError, UnavailableError) as error:
            call.tell(f"passing over {box.name}: {error.message}")
    if not taken:
        raise RefusedError("none of those boxes could be taken up", "show says how each stands")
    call.subject.extend(box.name for box in taken)
    return await call.fleet.reports.view(call.who, taken)


@handler
async def retry(call: Call, request: tasks.Retry) -> list[BoxView]:
    changes = Changes.parse(request)
    with blaming("status"):
        statuses = parse_statuses(request.status)
    boxes = await call.select(request)
    retried = await call.fleet.work.retry(
        call.who, boxes, statuses, changes, call.tell, are_named=bool(request.box), fork=request.fork
    )
    if request.labels:
        call.subject.extend(box.name for box in retried)
    if not retried:
        call.tell("none of those boxes has a task to run again")
    return await call.fleet.reports.view(call.who, retried)


@handler
async def push(call: Call, request: tasks.Push) -> BoxView | list[BoxView]:
    async def push_one(box: Box) -> None:
        if request.labels and (view := await call.fleet.reports.view_one(call.who, box)).status is not Status.DONE:
            raise RefusedError(f"its status is {view.status}, and a label pushes only what is done")
        await call.fleet.work.push(call.who, box, call.tell, request.fork, request, no_verify=request.no_verify)

    return await _for_one_or_each(call, request, push_one)


@handler
async def review(call: Call, request: reviews.StartReview) -> BoxView:
    box = await call.find(request.box)
    await call.fleet.work.review(call.who, box, request.reviewer, request.endpoint, call.tell)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def merge(call: Call, request: tasks.Merge) -> BoxView:
    box = await call.fleet.merging.merge(call.who, await call.select(request), request, call.tell)
    call.subject.append(box.name)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def diff(call: Call, request: tasks.Diff) -> tasks.Patch | tasks.PatchSummary:
    box = await call.find(request.box)
    patch, ignored = await _patches(call, box, request)
    if request.all:
        patch += ignored
    elif ignored:
        call.tell("files that git ignores, or that were there untracked, were changed too; --all includes them")
    if not request.stat:
        return tasks.Patch.of(patch)
    files = await anyio.to_thread.run_sync(files_of, patch)
    return tasks.PatchSummary(files=[tasks.ChangedFile(**file._asdict()) for file in files])


async def _patches(call: Call, box: Box, request: tasks.Diff) -> tuple[bytes, bytes]:
    """Returns the patch of the work, and that of the files which git ignores. Only a save has the second."""
    if request.step is not None:
        if request.attempt is not None or request.all:
            raise UsageError("a step is of the latest attempt, and has no ignored files", "give it alone", field="step")
        return await call.fleet.steps.diff_after(call.who, box, request.step), b""
    if request.attempt is None and (so_far := await call.fleet.steps.diff_so_far(call.who, box)) is not None:
        call.tell(f"{box.name} is still at work, so this is its work so far, without the files that git ignores")
        return so_far, b""
    return await call.fleet.saved.diff(call.who, box, request.attempt)


@handler
async def read_output(call: Call, request: tasks.ReadOutput) -> tasks.OutputContent:
    box = await call.find(request.box)
    content = await call.fleet.saved.output(call.who, box, request.path, request.attempt)
    return tasks.OutputContent(base64=base64.b64encode(content).decode())

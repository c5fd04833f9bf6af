"""Handles the operations that hand out tasks, take them up again, and read their work."""

import base64
import hashlib

import anyio

from box_guest.protocol.durations import duration_in_words
from hopd.api import tasks
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.core.errors import blaming
from hopd.doors.operations.call import Call, handler
from hopd.fleet.base.durations import seconds
from hopd.fleet.runs.status import parse_statuses
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest, Idempotency, requests_of


@handler
async def delegate(call: Call, request: tasks.Delegate) -> list[BoxView]:
    find_project = await call.fleet.projects.finder(call.who)
    requests = requests_of(request, find_project)
    limits = BatchLimits.parse(request, find_project(request.project) if request.project else None)
    idempotency = None
    if call.idempotency_key is not None:
        idempotency = Idempotency(call.idempotency_key, _digest_of(request))
    accepted = await call.fleet.delegations.delegate(call.who, requests, call.tell, limits, idempotency=idempotency)
    boxes = [box for task in accepted for box in task.boxes]
    call.subject.extend(box.name for box in boxes)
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
async def continue_run(call: Call, request: tasks.Continue) -> BoxView:
    changes = Changes.parse(request)
    box = await call.find(request.box)
    await call.fleet.work.continue_run(call.who, box, request.text, call.tell, request.fork, changes)
    return await call.fleet.reports.view_one(call.who, box)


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
async def push(call: Call, request: tasks.Push) -> BoxView:
    box = await call.find(request.box)
    await call.fleet.work.push(call.who, box, call.tell, request.fork, no_verify=request.no_verify)
    return await call.fleet.reports.view_one(call.who, box)


@handler
async def diff(call: Call, request: tasks.Diff) -> tasks.Patch | tasks.PatchSummary:
    box = await call.find(request.box)
    patch, ignored = await call.fleet.saved.diff(call.who, box, request.attempt)
    if request.all:
        patch += ignored
    elif ignored:
        call.tell("files that git ignores, or that were there untracked, were changed too; --all includes them")
    if not request.stat:
        return tasks.Patch.of(patch)
    files = await anyio.to_thread.run_sync(files_of, patch)
    return tasks.PatchSummary(files=[tasks.ChangedFile(**file._asdict()) for file in files])


@handler
async def read_output(call: Call, request: tasks.ReadOutput) -> tasks.OutputContent:
    box = await call.find(request.box)
    content = await call.fleet.saved.output(call.who, box, request.path, request.attempt)
    return tasks.OutputContent(base64=base64.b64encode(content).decode())

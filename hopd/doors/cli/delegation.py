"""Handing out tasks, and reading what came of them."""

import base64
import time
from typing import Annotated

import anyio
from cyclopts import Parameter

from box_guest.protocol.durations import duration_in_words, format_duration
from box_guest.protocol.text import block, line
from hopd.core.errors import UsageError
from hopd.doors import narration, rendering
from hopd.doors.cli.caller import (
    AttemptNumber,
    BoxName,
    Caller,
    Context,
    Cwd,
    Effort,
    Json,
    Labels,
    Model,
    Spawn,
    Tools,
    TrustRepo,
    app,
)
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.exact_text import exact_text
from hopd.fleet.saves.patch_files import PatchedFile, files_of
from hopd.fleet.tasks.task_file import MAX_FILE, MAX_TASKS
from hopd.fleet.tasks.task_options import BatchLimits, TaskOptions
from hopd.fleet.views.models import BoxDetail
from hopd.store.records import Status


@app.command
async def delegate(
    text: Annotated[str | None, Parameter(help="The task. With -, it is read from stdin.")] = None,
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
    snapshot: Annotated[str | None, Parameter(help="Or in a copy of this snapshot.")] = None,
    repo: Annotated[str | None, Parameter(help="Clone this URL first, and work there.")] = None,
    ref: Annotated[str | None, Parameter(help="Its branch, tag or commit.")] = None,
    setup: Annotated[str | None, Parameter(help="A command to run first. What it makes is not work.")] = None,
    env: Annotated[list[str] | None, Parameter(help="KEY=VALUE for every command. May repeat.")] = None,
    each: Annotated[bool, Parameter(help="One task for each line of stdin.", show_default=False)] = False,
    parallel: Annotated[int | None, Parameter(help="Run at most this many of them at once.")] = None,
    batch_cost: Annotated[str | None, Parameter(help="As --max-cost, for all of them together.")] = None,
    copies: Annotated[int, Parameter(help="How many attempts to make at once.")] = 1,
    egress: Annotated[str | None, Parameter(help="open, none, ask, or hosts with commas.")] = None,
    label: Annotated[list[str] | None, Parameter(help="KEY=VALUE, for ps --label. May repeat.")] = None,
    check: Annotated[str | None, Parameter(help="A command that judges the work. Put -- before the task.")] = None,
    check_in_place: Annotated[
        bool, Parameter(help="Check in the task's own box, not in a clean machine.", show_default=False)
    ] = False,
    retries: Annotated[int, Parameter(help="Hand a failed check back to the agent, this many times.")] = 0,
    push: Annotated[bool, Parameter(help="Push good work to origin, as hopd/NAME.", show_default=False)] = False,
    then: Annotated[str | None, Parameter(help="A command to run last, if all went well.")] = None,
    wait_for_limit: Annotated[bool, Parameter(help="Go on when a usage limit is reset.", show_default=False)] = False,
    answer_within: Annotated[str | None, Parameter(help="Let a question wait no longer than this.")] = None,
    stall: Annotated[str | None, Parameter(help="It needs you once it is silent this long. For agents, 30m.")] = None,
    timeout: Annotated[str | None, Parameter(help="Kill the run after this long.")] = None,
    max_cost: Annotated[str | None, Parameter(help="Ask before spending more US dollars than this.")] = None,
    cwd: Cwd = None,
    model: Model = None,
    effort: Effort = None,
    tools: Tools = None,
    trust_repo: TrustRepo = False,
    spawn: Spawn = 0,
    json: Json = False,
    caller: Caller,
) -> None:
    """Run a task in a box of its own, unattended"""
    given = {key: value for key, value in locals().items() if key in TaskOptions.model_fields}
    options, limits = TaskOptions(**given), BatchLimits.parse(parallel, batch_cost)
    requests = options.each(await _lines(caller, text)) if each else [options.request(await _task(caller, text, agent))]
    accepted = await caller.fleet.delegations.delegate(caller.who, requests, caller.tell, limits)
    caller.subject.extend(names := [box.name for it in accepted for box in it.boxes])
    views = await caller.fleet.reports.view(caller.who, [box for it in accepted for box in it.boxes])
    await caller.show(json, views, "".join(f"{box}\n" for box in names))
    if limit := requests[0].timeout:
        caller.tell(f"the run will be stopped in {duration_in_words(limit)}, counted from its start")
    if limit := requests[0].plan.answer_within:
        caller.tell(f"a question will be settled without you in {duration_in_words(limit)}")
    if stall and (limit := requests[0].plan.stall):
        caller.tell(f"a silent run will need you in {duration_in_words(limit)}")


async def _task(caller: Context, text: str | None, agent: bool) -> str:
    if text is None:
        raise UsageError(
            "delegate needs a task", "write it last, as in: delegate --agent fix the tests; - reads it from stdin"
        )
    task = await caller.text(text, "the task")
    # A script may have been saved on Windows, and bash would take each CR for part of a word.
    return task.replace("\r\n", "\n") if text == "-" and not agent else task


async def _lines(caller: Context, text: str | None) -> list[str]:
    if text not in (None, "-"):
        raise UsageError("--each reads its tasks from stdin, and takes no other", "give each task a line there")
    data = await caller.terminal.read_input("the tasks", MAX_FILE)
    given = exact_text(data, "the tasks") if len(data) <= MAX_FILE else ""
    lines = [line.strip() for line in given.replace("\r", "\n").split("\n") if line.strip()]
    if not 0 < len(lines) <= MAX_TASKS:
        raise UsageError(
            f"--each takes 1 to {MAX_TASKS:,} lines, of 1 MiB in all", "give them on stdin, as in < tasks.txt"
        )
    return lines


@app.command
async def wait(
    *box: Annotated[str, Parameter(help="Names or ids.")],
    label: Labels = None,
    timeout: Annotated[str | None, Parameter(help="Give up after this long, with status 124.")] = None,
    json: Json = False,
    caller: Caller,
) -> int:
    """Wait for boxes' work, and compare it"""
    found = await caller.select("wait", box, label)
    await caller.fleet.work.wait(caller.who, found, seconds(timeout, "--timeout"))
    details = await caller.fleet.reports.receipts(caller.who, found)
    headings = ("NAME", "STATUS", "TOOK", "COST", "FILES", "CHECK", "RESULT")
    await caller.show(json, details, rendering.table(headings, map(_compared, details), caller.width))
    return int(any(it.failed or it.status is Status.WORKING or _ended_by_asking(it) for it in details))


def _ended_by_asking(box: BoxDetail) -> bool:
    return box.changed_nothing and box.status is Status.NEEDS_YOU


def _compared(box: BoxDetail) -> tuple[object, ...]:
    said = (box.message or box.result or "")[:1000].replace("\n", " ")
    if (run := box.run) is None:
        return box.name, box.status, "", "", "", "", said
    took = format_duration((run.ended_at or time.time()) - run.started_at)
    cost = "unknown" if run.unpriced_models else narration.cost(box.cost_usd, [])
    files = "" if run.files is None else run.file_count
    return box.name, box.status, took, cost, files, run.check.state if run.check else "not checked", said


@app.command
async def diff(
    box: BoxName,
    /,
    *,
    all: Annotated[bool, Parameter(help="Include the files that git ignores.", show_default=False)] = False,
    stat: Annotated[bool, Parameter(help="Only the files, with their counts of lines.", show_default=False)] = False,
    attempt: AttemptNumber = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Print a delegated run's changes, for git apply"""
    patch, ignored = await caller.fleet.saved.diff(caller.who, await caller.find(box), attempt)
    if all:
        patch += ignored
    elif ignored:
        caller.tell("files that git ignores, or that were there untracked, were changed too; --all includes them")
    if stat:
        files = await anyio.to_thread.run_sync(files_of, patch)
        await caller.show(json, {"files": [file._asdict() for file in files]}, _counts_of_lines(files))
    elif json or caller.terminal.width:
        readable = patch.decode(errors="replace")
        await caller.show(json, {"diff": readable}, block(readable))
    else:
        await caller.terminal.write(patch)


def _counts_of_lines(files: list[PatchedFile]) -> str:
    def counts(added: int, removed: int) -> str:
        return f"{f'+{added}':>7} {f'-{removed}':>7}"

    rows = [f"{'binary':>15}" if it.is_binary else counts(it.added, it.removed) for it in files]
    total = counts(sum(it.added for it in files), sum(it.removed for it in files))
    listing = "".join(f"{row}  {line(file.path, 1000)}\n" for row, file in zip(rows, files, strict=True))
    return f"{listing}{total}  in {len(files):,} file{'s' * (len(files) != 1)}\n"


@app.command
async def output(
    box: BoxName,
    path: Annotated[str, Parameter(help="From the box's home, as show lists it.")],
    /,
    *,
    attempt: AttemptNumber = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Print a file that a task saved from its home"""
    content = await caller.fleet.saved.output(caller.who, await caller.find(box), path, attempt)
    if json:
        await caller.show(json, {"base64": base64.b64encode(content).decode()}, "")
    elif caller.terminal.width:
        await caller.terminal.print(block(content.decode(errors="replace")))
    else:
        await caller.terminal.write(content)

"""Task files, their schedules, and the digest of what came of them."""

import textwrap
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import duration_in_words, format_duration
from box_guest.protocol.text import line
from hopd.core.errors import UsageError
from hopd.doors import narration, rendering
from hopd.doors.cli.caller import Caller, Context, Json, Labels, app
from hopd.doors.usage import make_app
from hopd.fleet.base.durations import seconds
from hopd.fleet.base.timetable import Timetable, parse_timing
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.tasks.delegations import Accepted
from hopd.fleet.tasks.task_file import MAX_FILE, read_task_file
from hopd.fleet.views.digest import SECTIONS, Digest, DigestEntry, verdict_in_words
from hopd.fleet.views.models import AppliedView, view_schedule
from hopd.settings import Address

_MOST_IN_A_SECTION = 15
_MOST_NAMED = 20
_REASON_WIDTH, _MOST_LINES_OF_A_REASON = 64, 4
ScheduleName = Annotated[str, Parameter(help="The schedule's name.")]


async def _read_file(caller: Context) -> bytes:
    if caller.terminal.width:
        raise UsageError("the task file comes on stdin", "run ssh without -t, and add < tasks.toml")
    return await caller.terminal.read_input("a task file", MAX_FILE)


async def _show_applied(caller: Context, json: bool, applied: list[Accepted], *, dry_run: bool = False) -> None:
    views = await caller.fleet.reports.applied(caller.who, applied)
    caller.subject.extend(it.name for it in views if it.created and not dry_run)
    rows = ((view.name, _what_became_of(view, dry_run), view.key) for view in views)
    await caller.show(json, views, rendering.table(("BOX", "IS", "KEY"), rows, caller.width))
    skipped = [view for view in views if not view.created]
    if failed := [view.name for view in skipped if view.status in BAD_OUTCOMES and not view.differs]:
        command = f"retry {' '.join(failed)}" if len(failed) <= _MOST_NAMED else "retry --label K=V --status failed"
        caller.tell(f"skipped {_some_of(failed)}, which failed before; to run that work again: {command}")
    if different := [view.name for view in skipped if view.differs]:
        advice = "to run the new one, give it a new key, or rm the box"
        caller.tell(f"skipped {_some_of(different)}, whose key now names a different task; {advice}")


def _what_became_of(view: AppliedView, dry_run: bool) -> str:
    if view.created:
        return "would be queued" if dry_run else "queued"
    return f"applied before{', as a different task' if view.differs else ''}: {view.status}"


def _some_of(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    return listed if len(names) <= _MOST_NAMED else f"{listed} and {len(names) - _MOST_NAMED} more"


@app.command
async def apply(
    *,
    dry_run: Annotated[bool, Parameter(help="Check the file, and start nothing.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Delegate the tasks of a TOML file on stdin"""
    file, delegations = read_task_file(await _read_file(caller)), caller.fleet.delegations
    if dry_run:
        applied = await delegations.plan(caller.who, file.requests, file.limits)
    else:
        applied = await delegations.delegate(caller.who, file.requests, caller.tell, file.limits)
    await _show_applied(caller, json, applied, dry_run=dry_run)


schedule = make_app("schedule", "Applies task files at set times.")
app.command(schedule)


@schedule.command(name="set")
async def set_(
    name: ScheduleName,
    /,
    *,
    every: Annotated[str | None, Parameter(help="Apply it this often, counting from now.")] = None,
    at: Annotated[str | None, Parameter(help="Or at this time of day, as HH:MM.")] = None,
    days: Annotated[str | None, Parameter(help="Only on these, as mon-fri or sat,sun.")] = None,
    tz: Annotated[str | None, Parameter(help="A zone such as Europe/Berlin. By default, the host's.")] = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Apply the file on stdin at set times"""
    timing = parse_timing(every, at, days, tz)
    it = await caller.fleet.schedules.set(caller.who, name, timing, await _read_file(caller))
    timetable, left = Timetable(timing), max(1, round(it.next_at - time.time()))
    first = f"{timetable.local(it.next_at):%a %Y-%m-%d %H:%M}, in {duration_in_words(left // 60 * 60 or left)}"
    await caller.show(json, view_schedule(it), f"{it.name} runs {timetable}; first on {first}\n")


@schedule.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your schedules"""
    found = [view_schedule(it) for it in await caller.fleet.schedules.all(caller.who)]
    rows = (
        (
            it.name,
            it.tasks,
            it.when,
            f"in {format_duration(it.next_at - time.time())}",
            it.failure or (f"{rendering.age(it.last_at)} ago" if it.last_at else ""),
        )
        for it in found
    )
    await caller.show(
        json, found, rendering.table(("NAME", "TASKS", "WHEN", "NEXT", "LAST"), rows, caller.width, wrap=True)
    )


@schedule.command
async def run(name: ScheduleName, /, *, json: Json = False, caller: Caller) -> None:
    """Apply a schedule's file now"""
    await _show_applied(caller, json, await caller.fleet.schedules.run(caller.who, name, caller.tell))


@schedule.command
async def rm(name: ScheduleName, /, *, json: Json = False, caller: Caller) -> None:
    """Remove a schedule. Its boxes stay"""
    await caller.fleet.schedules.remove(caller.who, name)
    await caller.show(json, {"removed": [name.lower()]}, f"removed {name.lower()}\n")


@app.command
async def digest(
    *,
    since: Annotated[str, Parameter(help="How far to look back.")] = "24h",
    label: Labels = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Show what needs you, failed and is ready"""
    period = seconds(since, "--since") or time.time()
    found = await caller.fleet.digests.digest(caller.who, period, parse_labels(label or ()))
    await caller.show(json, found, _tell(found, duration_in_words(period), caller.width, caller.address))


def _tell(it: Digest, period: str, width: int, address: Address) -> str:
    told = []
    where_it_is = partial(_where_it_is, address=address)
    tellers: tuple[Callable[[DigestEntry], list[str]], ...]
    tellers = (_what_it_needs, _why_it_failed, where_it_is, _what_it_said, _what_it_does)
    for (name, title), details in zip(SECTIONS.items(), tellers, strict=True):
        entries = getattr(it, name)
        shown = entries[-_MOST_IN_A_SECTION:]
        told += [f"{title} ({len(entries)})"] * bool(entries)
        for entry in shown:
            first, *more = details(entry)
            more += entry.notices
            more += [f"assumed {it.assumed:.40} for: {it.question:.80}" for it in entry.assumed]
            told.append(
                line(f"  {entry.name:{max(len(it.name) for it in shown)}}  {' '.join(first[:1000].split())}", width)
            )
            told += [line(f"      {detail}", 1000) for detail in more]
        told += [f"  and {len(entries) - len(shown)} earlier; --json or --label has them"] * (len(entries) > len(shown))
    told += [line(f"The schedule {it.name} started nothing: {it.failure}") for it in it.failed_schedules]
    if not told:
        return f"Nothing has run in the last {period}.\n"
    unknown = f", and more for {line(', '.join(it.unpriced_models), 60)}, which has no price" * bool(it.unpriced_models)
    return "".join(f"{text}\n" for text in [*told, f"Cost: {narration.cost(it.cost_usd, []) or '$0'}{unknown}"])


def _what_it_needs(entry: DigestEntry) -> list[str]:
    return [entry.message, *([f"answer {entry.ask} …"] if entry.ask else [])]


def _what_it_does(entry: DigestEntry) -> list[str]:
    return [entry.message or entry.task or ""]


def _why_it_failed(entry: DigestEntry) -> list[str]:
    last_lines = (entry.check_output or "").strip().splitlines()[-1:]
    on_the_base = ["the base fails too"] * entry.base_fails
    reason = textwrap.wrap(f"{entry.status}: {entry.message[:1000]}", _REASON_WIDTH, break_long_words=False)
    return [*reason[:_MOST_LINES_OF_A_REASON], *(line(it.strip(), 74) for it in last_lines), *on_the_base]


def _what_it_said(entry: DigestEntry) -> list[str]:
    return [entry.result or entry.task or "", *filter(None, [entry.message])]


def _where_it_is(entry: DigestEntry, address: Address) -> list[str]:
    files = "" if entry.files is None else f"{entry.files:,} file{'s' * (entry.files != 1)}: "
    lines = [f"{files}{entry.result or entry.message or entry.task or ''}", verdict_in_words(entry)]
    if entry.result and entry.message:
        lines.append(entry.message)
    if entry.question:
        lines.append(f"it asks: {entry.question}")
    if entry.branch is None:
        return [*lines, *([f"diff {entry.name}"] if entry.files else [])]
    if entry.files:
        fetch = address.git_fetch(entry.name, entry.repository or "~", entry.branch)
        lines.append(f"pushed to origin as {entry.branch}" if entry.pushed else fetch)
    return [*lines, *([f"outputs: {', '.join(entry.outputs)}"] if entry.outputs else [])]

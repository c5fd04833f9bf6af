"""The texts that `top` opens for one box: its question, its receipt, its log and its diff."""

from box_guest.protocol.text import block
from hopd.api import tasks
from hopd.api.batches import DigestEntry
from hopd.doors import narration
from hopd.doors.cli.text.boxes import box_in_words
from hopd.doors.operations.call import Call, reply_to
from hopd.fleet.runs.failure_lines import without_colour
from hopd.fleet.runs.launch import SHELL
from hopd.store.transcripts import Page

_EVENTS_OF_A_LOG = 300
_LONGEST_PATCH = 2 * 1024 * 1024


async def question(call: Call, ask_id: str) -> str:
    ask = await call.fleet.inbox.find(call.who, ask_id)
    options = [f"{number}) {option}" for number, option in enumerate(ask.options, 1)]
    if ask.kind != "choice":
        options = [f"Answer {' or '.join(ask.options)}{', or in words' if ask.kind == 'text' else ''}."]
    return block("\n".join([ask.question, "", *options]) if ask.options else ask.question)


async def receipt(call: Call, entry: DigestEntry) -> str:
    detail = await call.fleet.reports.detail(call.who, await call.find(entry.id))
    failures = "".join(f"{block(failure)}\n\n" for failure in entry.failure_lines)
    return failures + box_in_words(call, detail)


async def log(call: Call, entry: DigestEntry) -> str:
    """Returns the end of the run that is under way, or of the step that failed, or else of the task's own run."""
    logs = call.fleet.logs
    box = await call.find(entry.id)
    latest = next(iter(await logs.runs(call.who, box)), None)
    is_of_interest = latest is not None and (latest.outcome is None or bool(latest.failure_lines))
    run = latest if latest and is_of_interest else await logs.find_run(call.who, box)
    lines = logs.tail(call.who, box, run, _EVENTS_OF_A_LOG)
    has_more = len(lines) == _EVENTS_OF_A_LOG
    earlier = f"[log {box.name} --run {run.number} has what came before]\n" if has_more else ""
    if run.agent == SHELL:
        lines = [without_colour(line) for line in lines]
    story = narration.narrate(run, Page(0, lines, len(lines), truncated=False), 0)
    ending = narration.outcome_line(run, await logs.bill(call.who, box, run))
    return f"{narration.quoted(run.task[:2000])}\n\n{earlier}{story}{ending}"


async def diff(call: Call, entry: DigestEntry) -> str:
    patch = await reply_to(call, tasks.Diff(box=entry.id))
    rest = f"\n[diff {entry.name} has the rest]" if len(patch.diff) > _LONGEST_PATCH else ""
    return block(patch.diff[:_LONGEST_PATCH]) + rest or "It has changed no file."

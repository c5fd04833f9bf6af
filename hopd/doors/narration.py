"""A run, told for a person. All of it comes from a box, so all of it is escaped."""

import json
from collections.abc import Iterator

from box_guest import text
from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Step
from box_guest.durations import format_duration
from hopd.fleet.intake import CLIP_MARK
from hopd.store.records import Run, Status
from hopd.store.transcripts import Page

_WIDTH = 160
_SIGNS = {Status.DONE: "✓", Status.CANCELLED: "■"}


def narrate(run: Run, page: Page, expected: int) -> str:
    """`expected` is the line that the reader should have come to next."""
    adapter = load_adapter(run.agent)
    return gap(page, expected) + "".join(f"{told}\n" for line in page.lines for told in _tell(adapter, line))


def gap(page: Page, expected: int) -> str:
    missed = page.first - expected
    return f"[{missed} earlier {'line is' if missed == 1 else 'lines are'} no longer kept]\n" if missed > 0 else ""


def _tell(adapter: Adapter, line: str) -> Iterator[str]:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        yield text.line(line, 4 * _WIDTH)
        return
    yield from filter(None, map(_render, adapter.steps(event)))
    if CLIP_MARK in event:
        yield "    [this event was too large to keep whole]"


def _render(step: Step) -> str:
    if step.kind == "text":
        return text.block(step.text.strip())
    first, *more = step.text.strip().splitlines() or [""]
    if step.kind == "tool":
        return text.line(f"  → {step.tool} {first}{' …' if more else ''}".rstrip(), _WIDTH)
    return text.line(f"    ! {first}{f': {more[-1].strip()}' if more else ''}", _WIDTH)


def outcome_line(run: Run) -> str:
    if run.outcome is None or run.ended_at is None:
        return "… still running\n"
    took = format_duration(run.ended_at - run.started_at)
    cost = f", ${run.cost_usd:.{2 if run.cost_usd >= 1 else 4}f}" if run.cost_usd else ""
    reason = f": {text.line(run.reason)}" if run.reason else ""
    when = "in" if run.outcome is Status.DONE else "after"
    return f"{_SIGNS.get(run.outcome, '✗')} {run.outcome} {when} {took}{cost}{reason}\n"

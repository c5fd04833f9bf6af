"""A run, told for a person. All of it comes from a box, so all of it is escaped."""

import textwrap
from collections.abc import Iterator

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Step
from box_guest.protocol import text
from box_guest.protocol.durations import format_duration
from hopd.doors.steps import Aside, read_steps
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.session_log import EventPage
from hopd.fleet.runs.status import join_messages
from hopd.store.records import Run, Status
from hopd.store.transcripts import Page

_WIDTH = 160
_SIGNS = {Status.DONE: "✓", Status.CANCELLED: "■"}


def narrate(run: Run, page: Page, expected: int) -> str:
    """`expected` is the line that the reader should have come to next."""
    adapter = load_adapter(run.agent)
    return gap(page, expected) + "".join(f"{told}\n" for line in page.lines for told in _tell(adapter, line))


def narrate_session(agent: str, found: EventPage) -> str:
    adapter = load_adapter(agent)
    lost = "[some lines are no longer kept]\n" * found.truncated
    return lost + "".join(f"{told}\n" for _, line in found.events for told in _tell(adapter, line))


def quoted(words: str) -> str:
    return textwrap.indent(text.block(words.strip()), "> ", lambda _: True)


def gap(page: Page, expected: int) -> str:
    missed = page.first - expected
    return f"[{missed} earlier {'line is' if missed == 1 else 'lines are'} no longer kept]\n" if missed > 0 else ""


def _tell(adapter: Adapter, line: str) -> Iterator[str]:
    if not adapter.prints_events:
        yield text.block(line.removesuffix("\r"))
        return
    yield from filter(None, map(_render, read_steps(adapter, line)))


def _render(step: Step | Aside) -> str:
    match step.kind:
        case "text":
            return text.block(step.text.strip())
        case "stray":
            return text.line(step.text, 4 * _WIDTH)
        case "turn":
            return f"\n{quoted(step.text)}\n"
        case "error":
            return f"✗ {text.line(step.text)}"
        case "note":
            return f"    [{text.line(step.text, 4 * _WIDTH)}]"
        case "output":
            return ""
    first, *more = step.text.strip().splitlines() or [""]
    if isinstance(step, Step) and step.kind == "tool":
        return text.line(f"  → {step.tool} {first}{' …' if more else ''}".rstrip(), _WIDTH)
    return text.line(f"    ! {first}{f': {more[-1].strip()}' if more else ''}", _WIDTH)


def cost(cost_usd: float | None, unpriced: list[str]) -> str:
    if unpriced:
        return f"cost unknown (no price for {text.line(', '.join(unpriced), 100)})"
    return f"${cost_usd:.{2 if cost_usd >= 1 else 4}f}" if cost_usd else ""


def denials(calls: list[dict[str, str]]) -> str:
    return ", ".join(f"{it['tool']}({it['subject']})" if it["subject"] else it["tool"] for it in calls)


def outcome_line(run: Run, bill: Bill) -> str:
    if run.outcome is None or run.ended_at is None:
        return "… still running\n"
    spent = ", ".join(
        filter(None, (format_duration(run.ended_at - run.started_at), cost(bill.cost_usd, bill.unpriced)))
    )
    denied = f"denied {text.line(denials(run.denials), 300)}" if run.denials else ""
    said = join_messages(text.line(join_messages(run.reason, run.last_message)), denied, run.memory_shortage)
    reason = f": {said}" if said else ""
    when = "in" if run.outcome is Status.DONE else "after"
    return f"{_SIGNS.get(run.outcome, '✗')} {run.outcome} {when} {spent}{reason}\n"

"""A run, told for a person. All of it comes from a box, so all of it is escaped."""

import textwrap
from collections.abc import Iterator

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Step
from box_guest.protocol import text
from box_guest.protocol.durations import format_duration
from hopd.api.vocabulary import Status
from hopd.doors.steps import Aside, read_steps
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.status import join_messages
from hopd.fleet.sessions.session_log import EventPage
from hopd.store.records import Run
from hopd.store.transcripts import Page

_WIDTH = 160
_SIGNS = {Status.DONE: "✓", Status.CANCELLED: "■"}


def narrate(run: Run, page: Page, expected: int) -> str:
    """Returns a page of a run's transcript as text. `expected` is the line that the reader should have come to next."""
    return gap(page, expected) + _tell_all(load_adapter(run.agent), page.lines)


def narrate_session(agent: str, page: EventPage) -> str:
    """Returns a page of a session's events as text."""
    lost = "[some lines are no longer kept]\n" if page.truncated else ""
    return lost + _tell_all(load_adapter(agent), [line for _, line in page.events])


def quoted(words: str) -> str:
    """Returns the text with "> " before each line, including the empty ones."""
    return textwrap.indent(text.block(words.strip()), "> ", lambda _: True)


def gap(page: Page, expected: int) -> str:
    """Returns a notice if the page starts after the line `expected`, or else ""."""
    missed = page.first - expected
    if missed <= 0:
        return ""
    return f"[{missed} earlier {'line is' if missed == 1 else 'lines are'} no longer kept]\n"


def _tell_all(adapter: Adapter, lines: list[str]) -> str:
    return "".join(f"{told}\n" for line in lines for told in _tell(adapter, line))


def _tell(adapter: Adapter, line: str) -> Iterator[str]:
    """Yields the text to print for one line of a transcript."""
    if not adapter.prints_events:
        yield text.block(line.removesuffix("\r"))
        return
    for step in read_steps(adapter, line):
        if rendered := _render(step):
            yield rendered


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
    # What is left is a tool's use, or a problem with one. Each is cut to a single line.
    first, *more = step.text.strip().splitlines() or [""]
    if isinstance(step, Step) and step.kind == "tool":
        ellipsis = " …" if more else ""
        return text.line(f"  → {step.tool} {first}{ellipsis}".rstrip(), _WIDTH)
    last = f": {more[-1].strip()}" if more else ""
    return text.line(f"    ! {first}{last}", _WIDTH)


def cost(cost_usd: float | None, unpriced: list[str]) -> str:
    """Returns a cost in words, or "" if there is none. `unpriced` lists the models used that have no price."""
    if unpriced:
        return f"cost unknown (no price for {text.line(', '.join(unpriced), 100)})"
    if not cost_usd:
        return ""
    return f"${cost_usd:.2f}" if cost_usd >= 1 else f"${cost_usd:.4f}"


def denials(calls: list[dict[str, str]]) -> str:
    """Lists the tool calls that an agent was denied, as in `Bash(git push), WebFetch`."""
    return ", ".join(f"{call['tool']}({call['subject']})" if call["subject"] else call["tool"] for call in calls)


def outcome_line(run: Run, bill: Bill) -> str:
    """Returns the last line of a narration: how the run ended and why, how long it took, and what it cost."""
    if run.outcome is None or run.ended_at is None:
        return "… still running\n"
    duration = format_duration(run.ended_at - run.started_at)
    price = cost(bill.cost_usd, bill.unpriced)
    spent = f"{duration}, {price}" if price else duration
    message = text.line(join_messages(run.reason, run.last_message))
    denied = f"denied {text.line(denials(run.denials), 300)}" if run.denials else ""
    explanation = join_messages(message, denied, run.memory_shortage)
    reason = f": {explanation}" if explanation else ""
    preposition = "in" if run.outcome is Status.DONE else "after"
    return f"{_SIGNS.get(run.outcome, '✗')} {run.outcome} {preposition} {spent}{reason}\n"

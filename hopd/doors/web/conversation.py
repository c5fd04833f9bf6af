"""A stretch of a run or a session, as a conversation. However long the transcript is, a page of it is bounded."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import groupby, islice

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Step
from hopd.doors.steps import Aside, read_steps
from hopd.doors.web.live import Region, Visit
from hopd.fleet.runs.failure_lines import without_colour

Events = list[tuple[int, str]]
"""Lines of a transcript, each with its sequence number, or seq."""
Read = Callable[[int], Awaitable[tuple[Events, int]]]
"""Takes a seq. Returns some of the events from there on, and the seq that follows those."""

_EVENTS_PER_PAGE = 400
_PLAIN_LINES_PER_PAGE = 2000
_LINES_PER_BLOCK = 100
_PAGE_SIZE = 600_000
_LONGEST_TEXT = 20_000
_LONGEST_LINE = 2000
_STEPS_PER_EVENT = 50
_ENTRY_COST = 400
"""What each entry counts towards _PAGE_SIZE, besides its text."""
_MOST_MARKDOWN = 100_000
"""How many characters of a page's replies are rendered as Markdown, counting back from the latest.

The rest are shown as plain text, so that no page holds up the daemon.
"""


@dataclass
class Entry:
    """One item of a conversation, such as a reply, a tool's use with its result, or a block of plain lines."""

    key: str
    kind: str
    text: str
    tool: str = ""
    tool_input: dict[str, str] = field(default_factory=dict)
    """The rest of the tool's input, besides `text`."""
    output: str | None = None
    failed: bool = False
    is_markdown: bool = False


def cut(text: str, limit: int = _LONGEST_TEXT) -> str:
    """Cuts the text to `limit` characters, and says how many were left out."""
    return text if len(text) <= limit else f"{text[:limit]} … [{len(text) - limit:,} more characters]"


async def conversation(visit: Visit, subject: str, agent: str, read: Read, address: str) -> Region:
    """Renders the events before the query's `until`, or else the latest ones.

    `subject` is the id of the run or session. `address` is the page's own, for the links to other stretches. A live
    page renders them again only when the subject or the end of the stretch has changed.
    """
    adapter = load_adapter(agent)
    _, total = await read(2**62)  # Reading from past the end gives the number of events.
    until = visit.number("until")
    end = total if until is None else min(until, total)
    if visit.memo.get("position") != (subject, end):
        length = _EVENTS_PER_PAGE if adapter.prints_events else _PLAIN_LINES_PER_PAGE
        start = max(0, end - length)
        events = await _read_range(read, start, end)
        first_shown, entries = _entries(adapter, events) if adapter.prints_events else _blocks(events)
        if events:
            first_kept, _ = events[0]
            # Lost lines are mentioned only once the page reaches back to the first line that is kept.
            lost = first_kept > start and first_shown == first_kept
        else:
            lost = end > start
        region: Region = {}
        if lost or first_shown:
            region["earlier"] = visit.parts.earlier(f"{address}&until={first_shown}", lost)
        for entry in entries:
            region[f"{subject} {entry.key}"] = visit.parts.entry(entry)
        if until is not None:
            region["later"] = visit.parts.later(address)
        visit.memo |= {"position": (subject, end), "conversation": region}
    return dict(visit.memo["conversation"])


async def _read_range(read: Read, start: int, end: int) -> Events:
    """Returns the events from `start` up to `end` that are still kept."""
    events: Events = []
    position = start
    while position < end:
        batch, next_position = await read(position)
        if next_position <= position:
            break
        events += [(seq, line) for seq, line in batch if seq < end]
        position = next_position
    return events


def _blocks(events: Events) -> tuple[int, list[Entry]]:
    """Returns the first seq shown, and as many of the latest plain lines as fit on a page, in blocks."""
    kept = []
    first_shown = size = 0
    for seq, line in reversed(events):
        shown = cut(without_colour(line).removesuffix("\r"), _LONGEST_LINE)
        kept.append((seq, shown))
        first_shown = seq
        size += len(shown)
        if size > _PAGE_SIZE:
            break
    blocks = groupby(reversed(kept), lambda event: event[0] // _LINES_PER_BLOCK)
    entries = [Entry(str(number), "lines", "".join(f"{line}\n" for _, line in lines)) for number, lines in blocks]
    return first_shown, entries


def _entries(adapter: Adapter, events: Events) -> tuple[int, list[Entry]]:
    """Returns the first seq shown, and the entries of as many of the latest events as fit on a page.

    The events are read from the end, so that a tool's result is at hand when its use is met.
    """
    entries: list[Entry] = []
    results_by_call: dict[str, Entry] = {}
    first_shown = size = size_of_replies = 0
    for seq, line in reversed(events):
        first_shown = seq
        steps = list(enumerate(islice(read_steps(adapter, line), _STEPS_PER_EVENT)))
        for number, step in reversed(steps):
            entry = _entry(f"{seq}.{number}", step)
            if entry.kind == "text":
                size_of_replies += len(entry.text)
                entry.is_markdown = size_of_replies <= _MOST_MARKDOWN
            call = step.call if isinstance(step, Step) else ""
            if step.kind == "tool":
                if result := results_by_call.pop(call, None):
                    entry.output = result.text
                    entry.failed = result.kind == "problem"
                    entries.remove(result)
            elif call:
                results_by_call[call] = entry
            entries.append(entry)
            size += _ENTRY_COST + len(entry.text) + sum(map(len, entry.tool_input.values()))
        if size > _PAGE_SIZE:
            break
    return first_shown, [entry for entry in reversed(entries) if entry.text or entry.tool]


def _entry(key: str, step: Step | Aside) -> Entry:
    entry = Entry(key, step.kind, cut(step.text.strip("\n")))
    if isinstance(step, Step):
        entry.tool = step.tool[:100]
        for name, value in list(step.given.items())[:10]:
            shown = value if isinstance(value, str) else json.dumps(value)
            entry.tool_input[name[:100]] = cut(shown, _LONGEST_TEXT // 4)
    return entry

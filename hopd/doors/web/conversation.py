"""A stretch of a run or a session, as a conversation. However long the transcript is, a page of it is bounded."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import groupby

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Adapter, Step
from hopd.doors.steps import Aside, read_steps
from hopd.doors.web.live import Region, Visit

Events = list[tuple[int, str]]
Read = Callable[[int], Awaitable[tuple[Events, int]]]
"""From a seq, the events that follow and the seq after them."""

_EVENTS, _PLAIN_LINES = 400, 2000
_LINES_PER_BLOCK = 100
_PAGE_SIZE = 600_000
_LONGEST_TEXT, _LONGEST_LINE = 20_000, 2000
_STEPS_PER_EVENT = 50
_ENTRY_COST = 400
_MOST_MARKDOWN = 100_000
"""Of a page's replies, from the latest back. The rest are plain text, so that no page holds up the daemon."""


@dataclass
class Entry:
    key: str
    kind: str
    text: str
    tool: str = ""
    given: dict[str, str] = field(default_factory=dict)
    output: str | None = None
    failed: bool = False
    is_markdown: bool = False


def cut(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]} … [{len(text) - most:,} more characters]"


async def conversation(visit: Visit, subject: str, agent: str, read: Read, address: str) -> Region:
    """The events before ?until, or else the latest. `address` is the page's own, for the links to other stretches."""
    adapter, (_, total), until = load_adapter(agent), await read(2**62), visit.number("until")
    end = total if until is None else min(until, total)
    if visit.memo.get("position") != (subject, end):
        length = _EVENTS if adapter.prints_events else _PLAIN_LINES
        events: Events = []
        start = reached = max(0, end - length)
        while reached < end and (found := await read(reached))[1] > reached:
            events, reached = [*events, *(event for event in found[0] if event[0] < end)], found[1]
        lost = (events[0][0] if events else end) > start
        first, entries = (_entries if adapter.prints_events else _blocks)(adapter, events)
        lost &= not events or first == events[0][0]
        region = {"earlier": visit.parts.earlier(f"{address}&until={first}", lost)} if lost or first else {}
        region |= {f"{subject} {entry.key}": visit.parts.entry(entry) for entry in entries}
        if until is not None:
            region["later"] = visit.parts.later(address)
        visit.memo |= {"position": (subject, end), "conversation": region}
    return dict(visit.memo["conversation"])


def _blocks(_: Adapter, events: Events) -> tuple[int, list[Entry]]:
    kept, size = [], 0
    for seq, line in reversed(events):
        kept.append((seq, cut(line.removesuffix("\r"), _LONGEST_LINE)))
        if (size := size + len(kept[-1][1])) > _PAGE_SIZE:
            break
    blocks = groupby(reversed(kept), lambda event: event[0] // _LINES_PER_BLOCK)
    entries = [Entry(str(number), "lines", "".join(f"{line}\n" for _, line in lines)) for number, lines in blocks]
    return kept[-1][0] if kept else 0, entries


def _entries(adapter: Adapter, events: Events) -> tuple[int, list[Entry]]:
    """Read from the end, so that a tool's result is at hand when its use is met. Also returns the first seq shown."""
    entries: list[Entry] = []
    results: dict[str, Entry] = {}
    first = size = replies = 0
    for first, line in reversed(events):
        steps = list(zip(range(_STEPS_PER_EVENT), read_steps(adapter, line), strict=False))
        for number, step in reversed(steps):
            entry = _entry(f"{first}.{number}", step)
            replies += len(entry.text) * (entry.kind == "text")
            entry.is_markdown = entry.kind == "text" and replies <= _MOST_MARKDOWN
            call = step.call if isinstance(step, Step) else ""
            if step.kind == "tool" and (result := results.pop(call, None)):
                entry.output, entry.failed = result.text, result.kind == "problem"
                entries.remove(result)
            elif step.kind != "tool" and call:
                results[call] = entry
            entries.append(entry)
            size += _ENTRY_COST + len(entry.text) + sum(map(len, entry.given.values()))
        if size > _PAGE_SIZE:
            break
    return first, [entry for entry in reversed(entries) if entry.text or entry.tool]


def _entry(key: str, step: Step | Aside) -> Entry:
    entry = Entry(key, step.kind, cut(step.text.strip("\n")))
    if isinstance(step, Step):
        entry.tool = step.tool[:100]
        for name, value in list(step.given.items())[:10]:
            entry.given[name[:100]] = cut(value if isinstance(value, str) else json.dumps(value), _LONGEST_TEXT // 4)
    return entry

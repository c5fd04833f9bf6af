"""Keeps each reply within what Claude Code takes from a tool."""

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from pydantic_core import to_jsonable_python

MAX_PAGE = 30_000
"""The most characters in a reply."""
MAX_TEXT = MAX_PAGE - 500
"""The most characters of content, as JSON, that leave room for a reply's own fields and its warning."""
_MAX_FIELD = 2000
_ESSENTIAL_KEYS = {
    *("id", "name", "key", "created", "differs", "session", "box", "state", "status", "message", "finished", "boxes"),
    *("needs_you", "failed", "ready", "unchanged", "working", "cost_usd", "branch", "ask", "removed", "stopped"),
}


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def brief(value: object, longest: int = _MAX_FIELD) -> Any:
    """Returns the value as plain JSON data, with each string that is too long cut and marked."""
    return _cut_strings(to_jsonable_python(value), longest)


def _cut_strings(value: Any, longest: int) -> Any:
    if isinstance(value, str) and len(value) > longest:
        return f"{value[:longest]}[cut: {len(value) - longest} more characters]"
    if isinstance(value, list):
        return [_cut_strings(item, longest) for item in value]
    if isinstance(value, dict):
        return {key: _cut_strings(item, longest) for key, item in value.items()}
    return value


def marked_if_cut(text: str, is_cut: bool) -> str:
    return f"{text}\n[cut: the rest does not fit a page]" if is_cut else text


def start_that_fits(text: str) -> str:
    """Returns the longest start of the text that takes no more than MAX_TEXT once it is escaped."""
    lengths = range(1, min(len(text), MAX_TEXT) + 1)
    return text[: bisect_right(lengths, MAX_TEXT, key=lambda length: len(dump(text[:length])))]


def as_many_as_fit(items: list[Any]) -> list[Any]:
    sizes = accumulate(len(dump(item)) + len(", ") for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= MAX_TEXT]


def one_page(page: dict[str, Any]) -> dict[str, Any]:
    """Cuts a reply of the form `{events, next, truncated}` to the events that fit, and moves `next` back to match."""
    events: list[dict[str, Any]] = []
    size = 0
    for event in page["events"]:
        if len(dump(event["data"][:MAX_TEXT])) > MAX_TEXT * 2 // 3:
            event = {**event, "data": dump({"type": "hopd_clipped", "head": event["data"][: MAX_TEXT // 8]})}
        size += len(dump(event)) + len(", ")
        if size > MAX_TEXT:
            return {**page, "events": events, "next": event["seq"]} | (
                {"truncated": True} if "problems" in page else {}
            )
        events.append(event)
    return {**page, "events": events}


def shortened(value: Any) -> str:
    """Returns the value as JSON that fits. A reply about many boxes says less of each rather than leave any out."""
    text = dump(value)
    for only_essentials, longest in ((False, 200), (True, 200), (True, 32)):
        if len(text) > MAX_TEXT + 200:
            text = dump(brief(_essentials(value) if only_essentials else value, longest))
    return text


def _essentials(value: Any) -> Any:
    if isinstance(value, list):
        return [_essentials(item) for item in value]
    if isinstance(value, dict):
        return {key: _essentials(item) for key, item in value.items() if key in _ESSENTIAL_KEYS}
    return value

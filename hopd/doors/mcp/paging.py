"""Keeps each reply within what Claude Code takes from a tool."""

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from pydantic_core import to_jsonable_python

MAX_PAGE = 30_000
"""Characters in a reply."""
MAX_TEXT = MAX_PAGE - 500
"""What that leaves, beside a reply's own fields and warning, for its content as JSON."""
_MAX_FIELD = 2000
_ESSENTIAL = {"id", "name", "key", "created", "session", "box", "state", "status", "message", "finished", "boxes"} | {
    "needs_you",
    "failed",
    "ready",
    "unchanged",
    "working",
    "cost_usd",
    "branch",
    "ask",
    "removed",
    "stopped",
    "differs",
}


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def brief(value: object, most: int = _MAX_FIELD) -> Any:
    """As JSON, with each long string cut and marked."""
    plain = to_jsonable_python(value)
    if isinstance(plain, str) and len(plain) > most:
        return f"{plain[:most]}[cut: {len(plain) - most} more characters]"
    if isinstance(plain, list):
        return [brief(item, most) for item in plain]
    return {key: brief(item, most) for key, item in plain.items()} if isinstance(plain, dict) else plain


def start_that_fits(text: str) -> str:
    """Its longest start that takes no more than MAX_TEXT once escaped."""
    sizes = range(1, min(len(text), MAX_TEXT) + 1)
    return text[: bisect_right(sizes, MAX_TEXT, key=lambda size: len(dump(text[:size])))]


def as_many_as_fit(items: list[Any]) -> list[Any]:
    sizes = accumulate(len(dump(item)) + 2 for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= MAX_TEXT]


def one_page(page: dict[str, Any]) -> dict[str, Any]:
    """Of `{events, next, truncated}`."""
    events: list[dict[str, Any]] = []
    size = 0
    for event in page["events"]:
        if len(dump(event["data"][:MAX_TEXT])) > MAX_TEXT * 2 // 3:
            event = {**event, "data": dump({"type": "hopd_clipped", "head": event["data"][: MAX_TEXT // 8]})}
        size += len(dump(event)) + 2
        if size > MAX_TEXT:
            return {**page, "events": events, "next": event["seq"]}
        events.append(event)
    return {**page, "events": events}


def shortened(value: Any) -> str:
    """As JSON. A reply about many boxes says less of each rather than leave any out."""
    text = dump(value)
    for only_essentials, most in ((False, 200), (True, 200), (True, 32)):
        if len(text) > MAX_TEXT + 200:
            text = dump(brief(_essentials(value) if only_essentials else value, most))
    return text


def _essentials(value: Any) -> Any:
    if isinstance(value, list):
        return [_essentials(item) for item in value]
    return (
        {key: _essentials(it) for key, it in value.items() if key in _ESSENTIAL} if isinstance(value, dict) else value
    )

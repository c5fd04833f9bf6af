"""The fleet's resources."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import mcp_types as types

from hopd.doors.mcp.toolbox import MAX_TEXT, UNTRUSTED, Caller, brief
from hopd.errors import NotFoundError, UsageError
from hopd.fleet.views.models import view_events
from hopd.store.records import Box, State

GUIDE_URI = "hopbox://guide"
GUIDE = (Path(__file__).parent / "guide.md").read_text("utf-8")
_MOST_BOXES = 200
_JSON = "application/json"

FIXED = [
    types.Resource(
        uri=GUIDE_URI, name="guide", mime_type="text/markdown", description="How to run a fleet. Read it first."
    ),
    types.Resource(
        uri="hopbox://fleet",
        name="fleet",
        mime_type=_JSON,
        description=f"Your boxes: about 100 at most, leaving out the archived and the oldest first. {UNTRUSTED}",
    ),
    types.Resource(
        uri="hopbox://asks",
        name="asks",
        mime_type=_JSON,
        description=f"The open questions, oldest first, as many as fit in a page. {UNTRUSTED}",
    ),
]
TEMPLATES = [
    types.ResourceTemplate(
        uri_template=template,
        name=name,
        mime_type=_JSON,
        description=f"A page of {what}, as {{events, next, truncated}}. Read on from `next`. {UNTRUSTED}",
    )
    for template, name, what in (
        ("hopbox://box/{id}/log{?from}", "log", "a box's transcript"),
        ("hopbox://session/{id}/events{?from}", "events", "a session's events"),
        ("hopbox://surface/{name}/events{?box,from}", "surface", "what a surface has sent"),
    )
]


async def read(caller: Caller, uri: str, *, only_position: bool = False) -> str:
    """With `only_position`, a log gives no events: that is enough to tell whether it has grown."""
    try:
        parts = urlsplit(uri)
        start = int(parse_qs(parts.query).get("from", ["0"])[-1])
    except ValueError:
        start = -1
    if start < 0:
        raise UsageError("that is no URI, or its `from` is not a number from 0 up", "use the `next` of the last page")
    fleet, start = caller.fleet, 2**62 if only_position else min(start, 2**62)
    value: object
    match _segments(uri):
        case ["hopbox", "guide"]:
            return GUIDE
        case ["hopbox", "fleet"]:
            boxes = sorted(
                await fleet.reports.overview(caller.who, {}), key=lambda box: box.state is not State.ARCHIVED
            )
            value = _as_many_as_fit(brief(boxes[: -_MOST_BOXES - 1 : -1], 200))[::-1]
        case ["hopbox", "asks"]:
            value = _as_many_as_fit(brief((await anext(fleet.reports.follow_asks(caller.who)))[:_MOST_BOXES]))
        case ["hopbox", "box", reference, "log"]:
            box = await caller.find(reference)
            if (await fleet.reports.view_one(caller.who, box)).log:
                value = _one_page(
                    view_events(fleet.logs.read_run(caller.who, box, await fleet.logs.find_run(caller.who, box), start))
                )
            else:
                value = {"events": [], "next": 0, "truncated": False}
        case ["hopbox", "session", session_id, "events"]:
            box, session = await fleet.sessions.find(caller.who, session_id)
            value = _one_page(view_events(await fleet.logs.read_session(caller.who, box, session, start)))
        case ["hopbox", "surface", name, "events"]:
            owner = await caller.find(named[-1]) if (named := parse_qs(parts.query).get("box")) else None
            value = _one_page(view_events(await fleet.surfaces.events(caller.who, name, owner, start)))
        case _:
            raise NotFoundError(f"there is no resource {uri!r:.200}", f"{GUIDE_URI} lists them")
    return json.dumps(value, ensure_ascii=False)


async def box_of(caller: Caller, uri: str) -> Box | None:
    """The box whose output a resource shows, if it is a log. The URI has been read before."""
    match _segments(uri):
        case ["hopbox", "box", reference, "log"]:
            return await caller.find(reference)
        case ["hopbox", "session", session_id, "events"]:
            return (await caller.fleet.sessions.find(caller.who, session_id))[0]
    return None


def _segments(uri: str) -> list[str]:
    parts = urlsplit(uri)
    return [parts.scheme, parts.netloc, *map(unquote, parts.path.split("/")[1:])]


def _as_many_as_fit(items: list[Any]) -> list[Any]:
    sizes = accumulate(len(json.dumps(item, ensure_ascii=False)) for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= MAX_TEXT]


def _one_page(page: dict[str, Any]) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    size = 0
    for event in page["events"]:
        if len(event["data"]) > MAX_TEXT // 3:
            head = {"type": "hopd_clipped", "head": event["data"][: MAX_TEXT // 8]}
            event = {**event, "data": json.dumps(head, ensure_ascii=False)}
        size += len(event["data"]) + 30
        if size > MAX_TEXT:
            return {**page, "events": events, "next": event["seq"]}
        events.append(event)
    return {**page, "events": events}

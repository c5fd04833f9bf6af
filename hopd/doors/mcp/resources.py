"""The fleet's resources."""

import json
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import mcp_types as types

from hopd.core.errors import NotFoundError, UsageError
from hopd.doors.mcp.paging import as_many_as_fit, brief, one_page
from hopd.doors.mcp.toolbox import UNTRUSTED, Caller
from hopd.fleet.views.models import view_events, view_home, view_schedule
from hopd.fleet.views.surfaces import Version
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
        description=f"Your boxes: about 50 at most, leaving out the archived and the oldest first. {UNTRUSTED}",
    ),
    types.Resource(
        uri="hopbox://asks",
        name="asks",
        mime_type=_JSON,
        description=f"The open questions, oldest first, as many as fit in a page. {UNTRUSTED}",
    ),
    types.Resource(
        uri="hopbox://home", name="home", mime_type=_JSON, description="The first 100 files that each new box gets."
    ),
    types.Resource(uri="hopbox://schedules", name="schedules", mime_type=_JSON, description="Your schedules."),
    types.Resource(uri="hopbox://images", name="images", mime_type=_JSON, description="What boxes can be made of."),
    types.Resource(uri="hopbox://version", name="version", mime_type=_JSON, description="The daemon's version."),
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
        ("hopbox://box/{id}/trace{?run,from}", "trace", "what a box's model was sent, and said"),
        ("hopbox://session/{id}/events{?from}", "events", "a session's events"),
        ("hopbox://surface/{name}/events{?box,from,version}", "surface", "what a surface has sent"),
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
            value = as_many_as_fit(brief(boxes[: -_MOST_BOXES - 1 : -1], 200))[::-1]
        case ["hopbox", "asks"]:
            value = as_many_as_fit(brief((await anext(fleet.reports.follow_asks(caller.who)))[:_MOST_BOXES]))
        case ["hopbox", "box", reference, "log"]:
            box = await caller.find(reference)
            if (await fleet.reports.view_one(caller.who, box)).log:
                value = one_page(
                    view_events(fleet.logs.read_run(caller.who, box, await fleet.logs.find_run(caller.who, box), start))
                )
            else:
                value = {"events": [], "next": 0, "truncated": False}
        case ["hopbox", "box", reference, "trace"]:
            box, named = await caller.find(reference), parse_qs(parts.query).get("run")
            if named and not (named[-1].isdecimal() and len(named[-1]) < 10):
                raise UsageError("`run` is not a run's number", "correct it, or leave it out")
            run = await fleet.logs.find_trace(caller.who, box, int(named[-1]) if named else None)
            value = one_page(view_events(fleet.logs.read_trace(caller.who, box, run, start))) | {"run": run}
        case ["hopbox", "home"]:
            homes = [view_home(it) for it in await fleet.homes.all(caller.who)]
            value = as_many_as_fit(brief([it.model_copy(update={"files": it.files[:100]}) for it in homes], 200))
        case ["hopbox", "schedules"]:
            value = as_many_as_fit(brief([view_schedule(it) for it in await fleet.schedules.all(caller.who)]))
        case ["hopbox", "images"]:
            value = as_many_as_fit(brief(fleet.images.all(caller.who), 200))
        case ["hopbox", "version"]:
            value = {"version": fleet.info.version}
        case ["hopbox", "session", session_id, "events"]:
            box, session = await fleet.sessions.find(caller.who, session_id)
            value = one_page(view_events(await fleet.logs.read_session(caller.who, box, session, start)))
        case ["hopbox", "surface", name, "events"]:
            owner = await caller.find(named[-1]) if (named := parse_qs(parts.query).get("box")) else None
            value = one_page(await fleet.surfaces.events(caller.who, name, owner, start, _version(parts.query)))
        case _:
            raise NotFoundError(f"there is no resource {uri!r:.200}", f"{GUIDE_URI} lists them")
    return json.dumps(value, ensure_ascii=False)


def _version(query: str) -> Version:
    if (given := parse_qs(query).get("version", [None])[-1]) is None:
        return None
    if given != "current" and not (given.isdecimal() and len(given) < 10):
        raise UsageError("`version` is a number, or current", "correct it, or leave it out")
    return "current" if given == "current" else int(given)


async def box_of(caller: Caller, uri: str) -> Box | None:
    """The box whose output a resource shows, if it is a log. The URI has been read before."""
    match _segments(uri):
        case ["hopbox", "box", reference, "log" | "trace"]:
            return await caller.find(reference)
        case ["hopbox", "session", session_id, "events"]:
            return (await caller.fleet.sessions.find(caller.who, session_id))[0]
    return None


def _segments(uri: str) -> list[str]:
    parts = urlsplit(uri)
    return [parts.scheme, parts.netloc, *map(unquote, parts.path.split("/")[1:])]

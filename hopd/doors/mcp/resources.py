"""The fleet's resources."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import mcp_types as types
from pydantic_core import to_jsonable_python

from hopd.api.account import ListHomes
from hopd.api.batches import ListSchedules
from hopd.api.copies import ListImages
from hopd.api.fields import Door, Request
from hopd.api.people import ShowVersion
from hopd.api.runs import ListAsks, ReadLog, ReadSession, ReadTrace
from hopd.api.vocabulary import State
from hopd.api.web import ReadSurfaceEvents
from hopd.core.errors import NotFoundError, UsageError
from hopd.doors.mcp.paging import as_many_as_fit, brief, dump, one_page
from hopd.doors.mcp.toolbox import UNTRUSTED
from hopd.doors.operations import Call, read_request, reply_to
from hopd.store.records import Box

GUIDE_URI = "hopbox://guide"
GUIDE = (Path(__file__).parent / "guide.md").read_text("utf-8")
_MOST_LISTED = 200
_MOST_HOME_FILES = 100
_BEYOND_THE_END = 2**62 - 1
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


async def read(call: Call, uri: str, *, only_position: bool = False) -> str:
    """Returns the resource's text. With `only_position` a log gives no events, which is enough to see it grow."""
    try:
        query = {name: values[-1] for name, values in parse_qs(urlsplit(uri).query).items()}
    except ValueError:
        raise UsageError("that is no URI", f"{GUIDE_URI} lists the resources") from None
    start = _BEYOND_THE_END if only_position else query.get("from", 0)
    match _segments(uri):
        case ["hopbox", "guide"]:
            return GUIDE
        case ["hopbox", "fleet"]:
            return dump(await _fleet(call))
        case ["hopbox", "box", box, "log"]:
            return dump(await _log(call, read_request(ReadLog, {"box": box, "start": start}, Door.MCP)))
        case ["hopbox", "box", box, "trace"]:
            return dump(await _events(call, ReadTrace, box=box, start=start, run=query.get("run")))
        case ["hopbox", "session", session, "events"]:
            return dump(await _events(call, ReadSession, session=session, start=start))
        case ["hopbox", "surface", name, "events"]:
            version = query.get("version")
            return dump(
                await _events(call, ReadSurfaceEvents, name=name, box=query.get("box"), start=start, version=version)
            )
        case ["hopbox", "asks"]:
            asks = await _reply(call, ListAsks())
            return dump(as_many_as_fit(brief(asks[:_MOST_LISTED])))
        case ["hopbox", "home"]:
            homes = await _reply(call, ListHomes())
            for home in homes:
                del home.files[_MOST_HOME_FILES:]
            return dump(as_many_as_fit(brief(homes, 200)))
        case ["hopbox", "schedules"]:
            return dump(as_many_as_fit(brief(await _reply(call, ListSchedules()))))
        case ["hopbox", "images"]:
            return dump(as_many_as_fit(brief(await _reply(call, ListImages()), 200)))
        case ["hopbox", "version"]:
            return dump(brief(await _reply(call, ShowVersion())))
    raise NotFoundError(f"there is no resource {uri!r:.200}", f"{GUIDE_URI} lists them")


async def _reply(call: Call, request: Request) -> Any:
    return await reply_to(replace(call, subject=[]), request)


async def _fleet(call: Call) -> list[Any]:
    """Returns as many boxes as fit, oldest first. The archived are left out first, and then the oldest."""
    boxes, _ = await call.fleet.reports.recent(call.who, {}, _MOST_LISTED)
    boxes.sort(key=lambda box: box.state is not State.ARCHIVED)
    most_wanted_first = boxes[::-1][:_MOST_LISTED]
    return as_many_as_fit(brief(most_wanted_first, 200))[::-1]


async def _log(call: Call, request: ReadLog) -> dict[str, Any]:
    """A box that has had no run has an empty log here, so that a client can subscribe to it early."""
    box = await call.fleet.reports.view_one(call.who, await call.find(request.box))
    if not box.log:
        return {"events": [], "next": 0, "truncated": False}
    return one_page(to_jsonable_python(await _reply(call, request)))


async def _events(call: Call, kind: type[Request], **values: object) -> dict[str, Any]:
    return one_page(to_jsonable_python(await _reply(call, read_request(kind, values, Door.MCP))))


async def box_of(call: Call, uri: str) -> Box | None:
    """Returns the box whose output a resource shows, if it is a log. The URI must have been read before."""
    match _segments(uri):
        case ["hopbox", "box", reference, "log" | "trace"]:
            return await call.find(reference)
        case ["hopbox", "session", session_id, "events"]:
            return (await call.fleet.sessions.find(call.who, session_id))[0]
    return None


def _segments(uri: str) -> list[str]:
    parts = urlsplit(uri)
    return [parts.scheme, parts.netloc, *map(unquote, parts.path.split("/")[1:])]

"""What a line of an agent's transcript has to tell, for any door to render."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from box_guest.agents.adapter import Adapter, Step, fields_of, text_of
from box_guest.protocol import NOTICE_EVENT
from hopd.core.limits import has_too_many_parts
from hopd.fleet.runs.transcript_lines import CLIP_MARK
from hopd.fleet.sessions.session_log import ERROR_EVENT
from hopd.link.results import load_json


@dataclass(frozen=True)
class Aside:
    """An entry that is not one of the agent's steps: the user's turn, hopd's error or note, or a line of plain text."""

    kind: Literal["turn", "error", "note", "stray"]
    text: str


def read_steps(adapter: Adapter, line: str) -> Iterator[Step | Aside]:
    """Yields the steps and asides in one line of a transcript. A line that is not a JSON object is a "stray" aside."""
    try:
        event = None if has_too_many_parts(line.encode(errors="replace")) else load_json(line)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        yield Aside("stray", line)
        return
    content = fields_of(event.get("message")).get("content")
    if event.get("type") == "user" and isinstance(content, str):
        yield Aside("turn", content)
    if event.get("type") == ERROR_EVENT:
        yield Aside("error", text_of(event.get("message")))
    if event.get("type") == NOTICE_EVENT:
        yield Aside("note", f"hopd: {text_of(event.get('message'))}")
    yield from adapter.steps(event)
    if CLIP_MARK in event:
        yield Aside("note", "this event was too large to keep whole")

"""Reads a request to a model's API: its model, what it says, and whether it would have the API fetch something."""

import json
from dataclasses import dataclass, field
from typing import Any

from box_guest.agents.adapter import fields_of, items_of, text_of
from box_guest.protocol.text import well_formed
from hopd.core.limits import MAX_PARTS, has_too_many_parts
from hopd.egress.dialects.dialect import Dialect, Part


@dataclass(frozen=True)
class ModelRequest:
    model: str = ""
    reaches_out: str = ""
    """A description of what in the request would make the API use the network, or empty if nothing would.

    Such a request would be a way round an egress policy.
    """
    problem: str = ""
    """The reason why the request cannot be forwarded, or empty if there is none."""
    session: str = ""
    """The client's own identifier for the agent's session."""
    parts: list[Part] = field(default_factory=list)
    size: int = 0
    """The size of the body in bytes."""


def read_request(dialect: Dialect, body: bytes) -> ModelRequest:
    if has_too_many_parts(body):
        return ModelRequest(problem=f"the request has over {MAX_PARTS:,} parts")
    network_uses = []

    def on_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) != len(pairs):
            raise ValueError("the API might read the other of two equal keys")
        if dialect.fetches_url(fields):
            network_uses.append("an image or document given by URL")
        for tool in map(fields_of, items_of(fields.get("tools"))):
            if tool.get("type") is not None and not text_of(tool["type"]).startswith(dialect.client_tools):
                network_uses.append(f"the tool {well_formed(text_of(tool['type'])[:60])}")
        return fields

    try:
        request = fields_of(json.loads(body or b"{}", object_pairs_hook=on_object))
        parts = list(dialect.read_parts(request))
    except (ValueError, RecursionError):
        return ModelRequest(problem="the request is not plain JSON")
    if request.get("background"):
        return ModelRequest(problem="a request in the background cannot be metered")
    if not dialect.can_be_metered(request):
        return ModelRequest(problem="a stream cannot be metered unless it has stream_options.include_usage")
    if dialect.is_a_search:
        network_uses.append("a search of the web")
    if request.get("mcp_servers"):
        network_uses.append("a remote MCP server")
    return ModelRequest(
        model=well_formed(text_of(request.get("model"))[:100]),
        reaches_out=network_uses[0] if network_uses else "",
        session=dialect.read_session(request),
        parts=parts,
        size=len(body),
    )

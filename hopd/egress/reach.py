"""Finds the requests that would have the model's API fetch something, which is a way round an egress policy."""

import json
from typing import Any

from box_guest.agents.adapter import fields_of, items_of, text_of

# Tools that the client runs. Any other type, including one invented tomorrow, is taken to run on the API's side.
_CLIENT_TOOLS = ("custom", "bash_2", "text_editor_", "computer_", "memory_", "tool_search_tool_")


def reaches_out(body: bytes) -> str | None:
    """What in the request would, if anything."""
    linked = False

    def on_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal linked
        fields = dict(pairs)
        if len(fields) != len(pairs):
            raise ValueError("the API might read the other of two equal keys")
        linked |= fields.get("type") in ("image", "document") and fields_of(fields.get("source")).get("type") == "url"
        return fields

    try:
        request = fields_of(json.loads(body, object_pairs_hook=on_object))
    except (ValueError, RecursionError):
        return "a request that is not plain JSON"
    if request.get("mcp_servers"):
        return "a remote MCP server"
    for tool in map(fields_of, items_of(request.get("tools"))):
        if tool.get("type") is not None and not text_of(tool["type"]).startswith(_CLIENT_TOOLS):
            return f"the tool {text_of(tool['type'])[:60]}"
    return "an image or document given by URL" if linked else None

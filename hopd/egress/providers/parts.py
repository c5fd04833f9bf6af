"""The parts of a conversation, as a trace has them."""

import json
from typing import Any

from box_guest.agents.adapter import fields_of, text_of
from hopd.egress.providers.provider import Json, Part

_NOT_SHOWN = ("cache_control", "signature", "encrypted_content")
"""Fields that move from one request to the next, or that only the API can read."""


def text(role: str, words: object) -> Part:
    return {"type": "system" if role in ("system", "developer") else "text", "role": role, "text": text_of(words)}


def thinking(words: object) -> Part:
    return {"type": "thinking", "role": "assistant", "text": text_of(words)}


def tool(definition: Json) -> Part:
    name = text_of(definition.get("name") or definition.get("type"))
    return {"type": "tool", "name": name, "definition": {k: it for k, it in definition.items() if k not in _NOT_SHOWN}}


def tool_call(call_id: object, name: object, given: object) -> Part:
    return {"type": "tool_call", "role": "assistant", "id": text_of(call_id), "name": text_of(name), "input": given}


def tool_result(call_id: object, content: object, *, failed: bool = False) -> Part:
    blocks = content if isinstance(content, list) else [content]
    words = [it if isinstance(it, str) else fields_of(it).get("text") for it in blocks]
    part = {"type": "tool_result", "id": text_of(call_id), "text": "\n".join(filter(None, map(text_of, words)))}
    rest = [_without_bulk(it) for it, said in zip(blocks, words, strict=True) if it and not isinstance(said, str)]
    return part | ({"failed": True} if failed else {}) | ({"attached": rest} if rest else {})


def other(role: str, block: object) -> Part:
    return {"type": "other", "role": role, "content": _without_bulk(block)}


def _without_bulk(value: Any) -> Any:
    """An image or a document is given by its size alone."""
    if isinstance(value, list):
        return [_without_bulk(item) for item in value]
    if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:100]:
        return f"[{len(value)} characters of {value.partition(',')[0]}]"
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return value | {"data": f"[{len(text_of(value.get('data')))} characters]"}
    return {key: _without_bulk(item) for key, item in value.items() if key not in _NOT_SHOWN and item is not None}


def decoded(arguments: object) -> object:
    """A tool call's arguments, which come as JSON in a string. Those that were cut off stay a string."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments

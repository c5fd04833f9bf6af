"""Builds the parts of a conversation, in the form that a trace stores."""

import json
from typing import Any

from box_guest.agents.adapter import fields_of, text_of
from hopd.egress.dialects.dialect import Json, Part

_NOT_SHOWN = ("cache_control", "signature", "encrypted_content")
"""The fields that a trace leaves out, because they move from one request to the next or only the API can read them."""


def text(role: str, words: object) -> Part:
    return {"type": "system" if role in ("system", "developer") else "text", "role": role, "text": text_of(words)}


def thinking(words: object) -> Part:
    return {"type": "thinking", "role": "assistant", "text": text_of(words)}


def tool(definition: Json) -> Part:
    name = text_of(definition.get("name") or definition.get("type"))
    shown = {key: value for key, value in definition.items() if key not in _NOT_SHOWN}
    return {"type": "tool", "name": name, "definition": shown}


def tool_call(call_id: object, name: object, arguments: object) -> Part:
    return {"type": "tool_call", "role": "assistant", "id": text_of(call_id), "name": text_of(name), "input": arguments}


def tool_result(call_id: object, content: object, *, failed: bool = False) -> Part:
    blocks = content if isinstance(content, list) else [content]
    texts = []
    attached = []
    for block in blocks:
        block_text = block if isinstance(block, str) else fields_of(block).get("text")
        texts.append(text_of(block_text))
        if block and not isinstance(block_text, str):
            attached.append(_without_bulk(block))
    part: Part = {"type": "tool_result", "id": text_of(call_id), "text": "\n".join(filter(None, texts))}
    if failed:
        part["failed"] = True
    if attached:
        part["attached"] = attached
    return part


def other(role: str, block: object) -> Part:
    return {"type": "other", "role": role, "content": _without_bulk(block)}


def _without_bulk(value: Any) -> Any:
    """Returns a copy in which the data of each image or document is replaced by a note of its size."""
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
    """Decodes a tool call's arguments, which come as JSON in a string. Arguments that were cut off stay a string."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments

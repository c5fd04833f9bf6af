"""OpenAI's Chat Completions API, which most model servers have."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from box_guest.agents.adapter import fields_of, items_of, text_of
from hopd.egress.dialects import parts
from hopd.egress.dialects.dialect import Charge, Json, Part, Refusal, Tokens, refusal_in, terms_of, token_count
from hopd.egress.dialects.openai import OPENAI


def _read_usage(usage: Json, _: list[Part]) -> list[Charge]:
    """Returns the charge for a reply. `prompt_tokens` includes those read from the cache or written to it."""
    details = fields_of(usage.get("prompt_tokens_details"))
    cache_read = token_count(details, "cached_tokens")
    cache_write = token_count(details, "cache_write_tokens")
    uncached = max(0, token_count(usage, "prompt_tokens") - cache_read - cache_write)
    tokens = Tokens(uncached, token_count(usage, "completion_tokens"), cache_read, cache_write)
    return [Charge(tokens, terms=terms_of(usage))]


def _parts_of_message(message: Json) -> Iterator[Part]:
    role = text_of(message.get("role")) or "assistant"
    content = message.get("content")
    if role == "tool":
        yield parts.tool_result(message.get("tool_call_id"), content)
        return
    if thoughts := message.get("reasoning_content") or message.get("reasoning"):
        yield parts.thinking(thoughts)
    if content and isinstance(content, str):
        yield parts.text(role, content)
    for block in map(fields_of, items_of(content)):
        yield parts.text(role, block.get("text")) if block.get("type") == "text" else parts.other(role, block)
    for call in map(fields_of, items_of(message.get("tool_calls"))):
        function = fields_of(call.get("function"))
        yield parts.tool_call(call.get("id"), function.get("name"), parts.decoded(function.get("arguments")))


def _read_parts(request: Json) -> Iterator[Part]:
    for tool in map(fields_of, items_of(request.get("tools"))):
        yield parts.tool(fields_of(tool.get("function")) or tool)
    for message in items_of(request.get("messages")):
        yield from _parts_of_message(fields_of(message))


class _Reply:
    def __init__(self) -> None:
        self.has_begun = False
        self.trouble = ""
        self.refusal: Refusal | None = None
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        """The pieces of the message's content and of its reasoning, by their field."""
        self._calls: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        """The pieces of each tool call's id, name and arguments, by the call's index."""

    def feed(self, event: Json) -> None:
        if refusal := refusal_in(fields_of(event.get("error"))):
            self.refusal = refusal
            return
        self.has_begun = True
        choice = fields_of(next(iter(items_of(event.get("choices"))), None))
        message = fields_of(choice.get("delta") or choice.get("message"))
        for name in ("content", "reasoning_content", "reasoning"):
            self._texts[name].append(text_of(message.get(name)))
        for position, call in enumerate(map(fields_of, items_of(message.get("tool_calls")))):
            pieces = self._calls[str(call.get("index", position))]
            function = fields_of(call.get("function"))
            pieces["id"].append(text_of(call.get("id")))
            for name in ("name", "arguments"):
                pieces[name].append(text_of(function.get(name)))

    def parts(self) -> list[Part]:
        message: Json = {name: "".join(pieces) for name, pieces in self._texts.items()}
        calls = [{name: "".join(pieces) for name, pieces in call.items()} for call in self._calls.values()]
        message["tool_calls"] = [{"id": call["id"], "function": call} for call in calls]
        return list(_parts_of_message(message))


def _fetches_url(part: Json) -> bool:
    """A server may fetch an image, a sound or a film. `web_search_options` and `plugins` have it search the web."""
    if "messages" in part and ("web_search_options" in part or part.get("plugins")):
        return True
    given = (part.get(f"{kind}_url") for kind in ("image", "audio", "video") if part.get("type") == f"{kind}_url")
    urls = (text_of(value) or text_of(fields_of(value).get("url")) for value in given)
    return any(not url.startswith("data:") for url in urls)


def _can_be_metered(request: Json) -> bool:
    return not request.get("stream") or fields_of(request.get("stream_options")).get("include_usage") is True


CHAT = replace(
    OPENAI,
    billed_requests=re.compile("POST /v1/chat/completions"),
    read_usage=_read_usage,
    read_parts=_read_parts,
    new_reply=_Reply,
    fetches_url=_fetches_url,
    is_only_for_endpoints=True,
    can_be_metered=_can_be_metered,
)

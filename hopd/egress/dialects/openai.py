"""OpenAI's Responses API."""

import re
from collections.abc import Iterator
from dataclasses import replace

from box_guest.agents.adapter import fields_of, items_of, text_of
from hopd.egress.dialects import parts
from hopd.egress.dialects.dialect import (
    URL_IN_BOX,
    Charge,
    Dialect,
    Json,
    Part,
    Refusal,
    Tokens,
    bearer,
    refusal_in,
    terms_of,
    token_count,
)


def _read_usage(usage: Json, reply: list[Part]) -> list[Charge]:
    """Returns the charge for a reply. OpenAI's `input_tokens` include those read from the cache or written to it."""
    details = fields_of(usage.get("input_tokens_details"))
    cache_read = token_count(details, "cached_tokens")
    cache_write = token_count(details, "cache_write_tokens")
    uncached = max(0, token_count(usage, "input_tokens") - cache_read - cache_write)
    searches = sum(1 for part in reply if fields_of(part.get("content")).get("type") == "web_search_call")
    tokens = Tokens(uncached, token_count(usage, "output_tokens"), cache_read, cache_write)
    return [Charge(tokens, web_searches=searches, terms=terms_of(usage))]


def _parts_of_item(item: Json) -> Iterator[Part]:
    role = text_of(item.get("role")) or "assistant"
    match item.get("type", "message"):
        case "message":
            content = item.get("content")
            if isinstance(content, str):
                yield parts.text(role, content)
            for block in map(fields_of, items_of(content)):
                is_text = block.get("type") in ("input_text", "output_text")
                yield parts.text(role, block.get("text")) if is_text else parts.other(role, block)
        case "reasoning":
            blocks = [*items_of(item.get("summary")), *items_of(item.get("content"))]
            yield from (parts.thinking(fields_of(block).get("text")) for block in blocks)
        case "function_call":
            yield parts.tool_call(item.get("call_id"), item.get("name"), parts.decoded(item.get("arguments")))
        case "custom_tool_call":
            yield parts.tool_call(item.get("call_id"), item.get("name"), item.get("input"))
        case "function_call_output" | "custom_tool_call_output":
            yield parts.tool_result(item.get("call_id"), item.get("output"))
        case "additional_tools":
            for tool in items_of(item.get("tools")):
                yield parts.tool(fields_of(tool))
        case _:
            yield parts.other(role, {key: value for key, value in item.items() if key not in ("id", "status")})


def _read_parts(request: Json) -> Iterator[Part]:
    if request.get("instructions"):
        yield parts.text("system", request["instructions"])
    for tool in items_of(request.get("tools")):
        yield parts.tool(fields_of(tool))
    if isinstance(request.get("input"), str):
        yield parts.text("user", request["input"])
    for item in items_of(request.get("input")):
        yield from _parts_of_item(fields_of(item))


class _Reply:
    def __init__(self) -> None:
        self.has_begun = False
        self.trouble = ""
        self.refusal: Refusal | None = None
        self._items: list[object] = []
        self._unfinished: list[str] = []
        """The pieces of text that have arrived for an item that is not done yet."""

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        response = fields_of(event.get("response") or event)
        error = fields_of(response.get("error") or response)
        code = error.get("code")
        if kind in ("error", "response.failed") and code in ("server_error", "server_is_overloaded"):
            self.trouble = code
            return
        if kind in ("error", "response.failed") and (refusal := refusal_in(error)):
            self.refusal = refusal
            return
        if kind not in ("response.created", "response.in_progress"):
            self.has_begun = True
        if kind == "response.output_text.delta":
            self._unfinished.append(text_of(event.get("delta")))
        elif kind == "response.output_item.done":
            self._items.append(event.get("item"))
            self._unfinished = []
        elif output := items_of(response.get("output")):
            self._items = output
            self._unfinished = []

    def parts(self) -> list[Part]:
        cut_off = [parts.text("assistant", "".join(self._unfinished))] if self._unfinished else []
        return [part for item in self._items for part in _parts_of_item(fields_of(item))] + cut_off


def _fetches_url(part: Json) -> bool:
    url = text_of(part.get("image_url") or part.get("file_url"))
    return part.get("type") in ("input_image", "input_file") and bool(url) and not url.startswith("data:")


OPENAI = Dialect(
    name="openai",
    url_setting="openai_url",
    box_env={"OPENAI_BASE_URL": f"{URL_IN_BOX}/v1"},
    billed_requests=re.compile("POST /v1/responses(/compact)?"),
    credentials=("OPENAI_API_KEY",),
    withheld=("CODEX_API_KEY", "CODEX_ACCESS_TOKEN", "OPENAI_IDENTITY_TOKEN"),
    credential_start="sk-proj-",
    authorize=bearer,
    read_usage=_read_usage,
    read_parts=_read_parts,
    read_session=lambda request: text_of(request.get("prompt_cache_key")),
    new_reply=_Reply,
    client_tools=("function", "custom", "namespace", "local_shell", "apply_patch", "computer_", "tool_search"),
    fetches_url=_fetches_url,
)
OPENAI_SEARCH = replace(OPENAI, billed_requests=re.compile("POST /v1/alpha/search"), is_a_search=True)
"""The request by which Codex searches the web with its default model."""

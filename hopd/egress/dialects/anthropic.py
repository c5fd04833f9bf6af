"""Anthropic's Messages API."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from box_guest.agents.adapter import fields_of, items_of, text_of
from hopd.egress.dialects import parts
from hopd.egress.dialects.dialect import (
    URL_IN_BOX,
    Charge,
    Credential,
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
from hopd.egress.http import Headers

_OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
_OAUTH_BETA = b"oauth-2025-04-20"
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _authorize(headers: Headers, credential: Credential) -> Headers:
    # The credential may have changed kind since the agent started, so the beta flag follows the real one.
    offered = b",".join(value for name, value in headers if name == b"anthropic-beta").replace(b" ", b"")
    betas = [beta for beta in offered.split(b",") if beta not in (b"", _OAUTH_BETA)]
    headers = [(name, value) for name, value in headers if name != b"anthropic-beta"]
    if credential.name == _OAUTH_TOKEN:
        headers = bearer(headers, credential)
        betas.append(_OAUTH_BETA)
    else:
        headers.append((b"x-api-key", credential.value))
    return [*headers, (b"anthropic-beta", b",".join(betas))] if betas else headers


def _charge(usage: Json, terms: dict[str, str]) -> Charge:
    tokens = Tokens(*(token_count(usage, name) for name in _TOKEN_FIELDS))
    cached_for_an_hour = token_count(fields_of(usage.get("cache_creation")), "ephemeral_1h_input_tokens")
    return Charge(
        tokens,
        hour_cache_write=min(tokens.cache_write, cached_for_an_hour),
        web_searches=token_count(fields_of(usage.get("server_tool_use")), "web_search_requests"),
        model=text_of(usage.get("model"))[:100],
        terms=terms,
    )


def _read_usage(usage: Json, _: list[Part]) -> list[Charge]:
    """Returns the charges for a reply.

    The totals in `usage` cover the model that replied. Compaction, an advisor, and a model that gave up midway cost
    extra.
    """
    terms = terms_of(usage)
    steps = [fields_of(step) for step in items_of(usage.get("iterations"))]
    main = _charge(usage, terms)
    fallback = next((step for step in steps if step.get("type") == "fallback_message"), None)
    if fallback:
        main = replace(main, model=_charge(fallback, terms).model)
    extra = [_charge(step, terms) for step in steps if _costs_extra(step, has_fallback=bool(fallback))]
    return [main, *extra]


def _costs_extra(step: Json, *, has_fallback: bool) -> bool:
    """Returns whether one of a reply's `iterations` is charged for on top of the reply's totals."""
    if step.get("type") == "message":
        # If a fallback model replied, this step belongs to the model that gave up.
        return has_fallback and token_count(step, "output_tokens") > 0
    return step.get("type") != "fallback_message"


def _part(role: str, block: Json) -> Part:
    match block.get("type"):
        case "text":
            return parts.text(role, block.get("text"))
        case "thinking":
            return parts.thinking(block.get("thinking"))
        case "tool_use" | "server_tool_use":
            return parts.tool_call(block.get("id"), block.get("name"), block.get("input"))
        case "tool_result":
            return parts.tool_result(block.get("tool_use_id"), block.get("content"), failed=bool(block.get("is_error")))
    return parts.other(role, block)


def _content(role: str, content: object) -> Iterator[Part]:
    if isinstance(content, str):
        yield parts.text(role, content)
    for block in items_of(content):
        yield _part(role, fields_of(block))


def _read_parts(request: Json) -> Iterator[Part]:
    yield from _content("system", request.get("system"))
    for tool in items_of(request.get("tools")):
        yield parts.tool(fields_of(tool))
    for message in map(fields_of, items_of(request.get("messages"))):
        yield from _content(text_of(message.get("role")), message.get("content"))


class _Reply:
    def __init__(self) -> None:
        self.has_begun = False
        self.trouble = ""
        self.refusal: Refusal | None = None
        self._blocks: dict[str, Json] = {}
        self._deltas: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        index = str(event.get("index"))
        if kind == "error":
            error_type = fields_of(event.get("error")).get("type")
            if error_type in ("overloaded_error", "api_error"):
                self.trouble = error_type
                return
            if refusal := refusal_in(fields_of(event.get("error"))):
                self.refusal = refusal
                return
        if kind not in ("message_start", "ping"):
            self.has_begun = True
        if kind == "content_block_start":
            self._blocks[index] = fields_of(event.get("content_block"))
        elif kind == "content_block_delta":
            for name, piece in fields_of(event.get("delta")).items():
                if name in ("text", "thinking", "partial_json", "content"):
                    self._deltas[index, name].append(text_of(piece))
        else:
            # A reply that is not streamed has all of its blocks in `content`.
            for position, block in enumerate(items_of(event.get("content"))):
                self._blocks[str(position)] = fields_of(block)

    def parts(self) -> list[Part]:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), pieces in self._deltas.items():
            block = blocks.setdefault(index, {})
            joined = "".join(pieces)
            if name != "partial_json":
                block[name] = text_of(block.get(name)) + joined
            elif joined:
                block["input"] = parts.decoded(joined)
        return [_part("assistant", block) for block in blocks.values()]


def _fetches_url(part: Json) -> bool:
    return part.get("type") in ("image", "document") and fields_of(part.get("source")).get("type") == "url"


ANTHROPIC = Dialect(
    name="anthropic",
    url_setting="model_url",
    box_env={"ANTHROPIC_BASE_URL": URL_IN_BOX},
    billed_requests=re.compile("POST /v1/messages"),
    free_requests=re.compile(r"POST /v1/messages/count_tokens|GET /v1/models(/\w[\w.-]*)?"),
    credentials=("ANTHROPIC_API_KEY", _OAUTH_TOKEN),
    withheld=(
        "ANTHROPIC_AWS_API_KEY",
        "ANTHROPIC_CUSTOM_HEADERS",
        "ANTHROPIC_IDENTITY_TOKEN",
        "AWS_BEARER_TOKEN_BEDROCK",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_FOUNDRY_API_KEY",
        "ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
        "CLAUDE_CODE_SESSION_ACCESS_TOKEN",
    ),
    credential_start="sk-ant-",
    authorize=_authorize,
    read_usage=_read_usage,
    read_parts=_read_parts,
    read_session=lambda request: text_of(fields_of(request.get("metadata")).get("user_id")),
    new_reply=_Reply,
    client_tools=("custom", "bash_2", "text_editor_", "computer_", "memory_", "tool_search"),
    fetches_url=_fetches_url,
)

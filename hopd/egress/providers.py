"""The model APIs that the gateway forwards to. All that is particular to one of them is in its record."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from box_guest import GATEWAY_PORT
from box_guest.agents.adapter import fields_of, text_of
from hopd.egress.http import Headers
from hopd.egress.meter import Tokens, token_count

PLACEHOLDER = "hopd-placeholder"
URL_IN_BOX = f"http://127.0.0.1:{GATEWAY_PORT}"

Json = dict[str, Any]


@dataclass(frozen=True)
class Credential:
    name: str
    value: bytes = field(repr=False)


def _error_body(kind: str, message: str) -> Json:
    """Both Anthropic's and OpenAI's clients read the message from this shape."""
    return {"type": "error", "error": {"type": kind, "message": message}}


@dataclass(frozen=True, kw_only=True)
class Provider:
    url_setting: str
    """The field of `Settings` that holds its URL."""
    box_env: dict[str, str]
    """Points its clients in a box at the gateway."""
    billed_requests: re.Pattern[str]
    free_requests: re.Pattern[str] | None = None
    """Both match a method, a space and a path. No other request is forwarded."""
    credentials: tuple[str, ...]
    """The secrets that can pay, in the order in which its own CLI prefers them. The last is the one to recommend."""
    authorize: Callable[[Headers, Credential], Headers]
    read_usage: Callable[[Json], Tokens]
    client_tools: tuple[str, ...]
    """How the types of the tools that the client runs begin. Any other type is taken to run on the API's side."""
    fetches_url: Callable[[Json], bool]
    """Whether an object in a request has the API fetch an image or a document."""
    error_body: Callable[[str, str], Json] = _error_body


_OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
_OAUTH_BETA = b"oauth-2025-04-20"


def _bearer(headers: Headers, credential: Credential) -> Headers:
    return [*headers, (b"authorization", b"Bearer " + credential.value)]


def _authorize_anthropic(headers: Headers, credential: Credential) -> Headers:
    # The credential may have changed kind since the agent started, so the beta flag follows the real one.
    offered = b",".join(value for name, value in headers if name == b"anthropic-beta").replace(b" ", b"")
    betas = [beta for beta in offered.split(b",") if beta not in (b"", _OAUTH_BETA)]
    headers = [header for header in headers if header[0] != b"anthropic-beta"]
    if credential.name == _OAUTH_TOKEN:
        headers, betas = _bearer(headers, credential), [*betas, _OAUTH_BETA]
    else:
        headers.append((b"x-api-key", credential.value))
    return [*headers, (b"anthropic-beta", b",".join(betas))] if betas else headers


def _anthropic_usage(usage: Json) -> Tokens:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Tokens(*(token_count(usage, name) for name in names))


def _anthropic_fetches_url(part: Json) -> bool:
    return part.get("type") in ("image", "document") and fields_of(part.get("source")).get("type") == "url"


def _openai_usage(usage: Json) -> Tokens:
    """OpenAI counts cached tokens among the input tokens."""
    cached = token_count(fields_of(usage.get("input_tokens_details")), "cached_tokens")
    return Tokens(max(0, token_count(usage, "input_tokens") - cached), token_count(usage, "output_tokens"), cached)


def _openai_fetches_url(part: Json) -> bool:
    url = text_of(part.get("image_url") or part.get("file_url"))
    return part.get("type") in ("input_image", "input_file") and bool(url) and not url.startswith("data:")


ANTHROPIC = Provider(
    url_setting="model_url",
    box_env={"ANTHROPIC_BASE_URL": URL_IN_BOX},
    billed_requests=re.compile("POST /v1/messages"),
    free_requests=re.compile(r"POST /v1/messages/count_tokens|GET /v1/models(/\w[\w.-]*)?"),
    credentials=("ANTHROPIC_API_KEY", _OAUTH_TOKEN),
    authorize=_authorize_anthropic,
    read_usage=_anthropic_usage,
    client_tools=("custom", "bash_2", "text_editor_", "computer_", "memory_", "tool_search"),
    fetches_url=_anthropic_fetches_url,
)
OPENAI = Provider(
    url_setting="openai_url",
    box_env={"OPENAI_BASE_URL": f"{URL_IN_BOX}/v1"},
    billed_requests=re.compile("POST /v1/responses(/compact)?"),
    credentials=("OPENAI_API_KEY",),
    authorize=_bearer,
    read_usage=_openai_usage,
    client_tools=("function", "custom", "namespace", "local_shell", "apply_patch", "computer_", "tool_search"),
    fetches_url=_openai_fetches_url,
)
PROVIDERS = (ANTHROPIC, OPENAI)

AGENT_CREDENTIALS = tuple(name for provider in PROVIDERS for name in provider.credentials)
BOX_ENV = {name: value for provider in PROVIDERS for name, value in provider.box_env.items()}


def alternatives_to(name: str) -> tuple[str, ...]:
    """All the credentials of the provider that takes this one. Empty for any other secret."""
    return next((provider.credentials for provider in PROVIDERS if name in provider.credentials), ())


def provider_for(request: str) -> Provider | None:
    """`request` is a method, a space and a path."""
    for provider in PROVIDERS:
        if any(it and it.fullmatch(request) for it in (provider.billed_requests, provider.free_requests)):
            return provider
    return None

"""What the gateway needs to know about a model's API."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from box_guest.protocol import GATEWAY_PORT
from hopd.egress.http import Headers

URL_IN_BOX = f"http://127.0.0.1:{GATEWAY_PORT}"

Json = dict[str, Any]
Part = Json
"""A piece of a conversation, in the same form for every API. docs/agents.md lists the types."""


@dataclass(frozen=True)
class Credential:
    name: str
    value: bytes = field(repr=False)


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Charge:
    """What one model is paid for, of one request."""

    tokens: Tokens = field(default_factory=Tokens)
    hour_cache_write: int = 0
    """The share of `cache_write` that is kept for an hour."""
    web_searches: int = 0
    model: str = ""
    """Set if it is not the one that the request named."""
    terms: dict[str, str] = field(default_factory=dict)
    """Those of `speed`, `service_tier` and `inference_geo` that the API reported."""


class Reply(Protocol):
    """Puts a model's reply together from its events. A reply that is not streamed is one event."""

    has_begun: bool
    """It holds more than a greeting, so it can no longer be swapped for another attempt's."""
    trouble: str
    """The error with which the API broke it off, if that is one that passes, such as overload."""

    def feed(self, event: Json) -> None: ...

    def parts(self) -> list[Part]: ...


def token_count(usage: Json, name: str) -> int:
    value = usage.get(name)
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def terms_of(usage: Json) -> dict[str, str]:
    return {name: it for name in ("speed", "service_tier", "inference_geo") if isinstance(it := usage.get(name), str)}


def bearer(headers: Headers, credential: Credential) -> Headers:
    return [*headers, (b"authorization", b"Bearer " + credential.value)]


def _error_body(kind: str, message: str) -> Json:
    """Both Anthropic's and OpenAI's clients read the message from this shape."""
    return {"type": "error", "error": {"type": kind, "message": message}}


@dataclass(frozen=True, kw_only=True)
class Provider:
    name: str
    """Its id in the genai-prices package."""
    url_setting: str
    """The field of `Settings` that holds its URL."""
    box_env: dict[str, str]
    """Points its clients in a box at the gateway."""
    billed_requests: re.Pattern[str]
    free_requests: re.Pattern[str] | None = None
    """Both match a method, a space and a path. No other request is forwarded."""
    credentials: tuple[str, ...]
    """The secrets that can pay, in the order in which its own CLI prefers them. The last is the one to recommend."""
    withheld: tuple[str, ...]
    """The other variables by which its CLI takes a credential. The gateway cannot use them, and they stay outside."""
    credential_start: str
    """How its keys and tokens begin."""
    authorize: Callable[[Headers, Credential], Headers]
    read_usage: Callable[[Json, list[Part]], list[Charge]]
    """From a reply's `usage` and its parts. The first charge is for the reply itself."""
    read_parts: Callable[[Json], Iterator[Part]]
    """All that a request shows to the model."""
    read_session: Callable[[Json], str]
    """What in a request tells one of its client's sessions from another."""
    new_reply: Callable[[], Reply]
    client_tools: tuple[str, ...]
    """How the types of the tools that the client runs begin. Any other type is taken to run on the API's side."""
    fetches_url: Callable[[Json], bool]
    """Whether an object in a request has the API fetch an image or a document."""
    error_body: Callable[[str, str], Json] = _error_body

"""What the gateway needs to know about a model's API."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from box_guest.agents.adapter import fields_of, text_of
from box_guest.protocol import GATEWAY_PORT
from hopd.egress.http import Headers

URL_IN_BOX = f"http://127.0.0.1:{GATEWAY_PORT}"
_RATE_LIMITS = {"rate_limit_error", "rate_limit_exceeded", "slow_down"}
_NO_WAIT_MENDS = {
    *("enforced_spend_limit_reached", "contract_spend_limit_reached", "credits_required", "billing_error"),
    *("insufficient_quota", "usage_not_included"),
}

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
    """What one model used in answering one request, from which the price is worked out."""

    tokens: Tokens = field(default_factory=Tokens)
    hour_cache_write: int = 0
    """How many of the `cache_write` tokens are cached for an hour."""
    web_searches: int = 0
    model: str = ""
    """The model that is paid, if it is not the one that the request named. Otherwise it is empty."""
    terms: dict[str, str] = field(default_factory=dict)
    """The values of `speed`, `service_tier` and `inference_geo`, as far as the API reported them."""


@dataclass(frozen=True)
class Refusal:
    """Why the API would not serve a request that was in order. Nothing is charged for such a request."""

    is_a_rate_limit: bool
    """Whether waiting mends it. That is not so for a spend limit, or for an account that has no credits."""
    message: str


def refusal_in(error: Json, *, status: int | None = None) -> Refusal | None:
    """Returns the refusal that an error's fields describe, in Anthropic's API or OpenAI's, if they describe one."""
    message = text_of(error.get("message"))[:500]
    names = (error.get("type"), error.get("code"), fields_of(error.get("details")).get("error_code"))
    codes = set(map(text_of, names))
    # Anthropic gives no code for the long context. Claude Code, too, knows that refusal by its words.
    if codes & _NO_WAIT_MENDS or "required for long context" in message or status == 402:
        return Refusal(False, message)
    return Refusal(True, message) if codes & _RATE_LIMITS or status == 429 else None


class Reply(Protocol):
    """Puts a model's reply together from its events. A reply that is not streamed is one event."""

    has_begun: bool
    """Whether content has followed the opening events, so that the reply cannot be swapped for another attempt's."""
    trouble: str
    """The error with which the API broke off the reply, if it is a temporary one such as overload."""
    refusal: Refusal | None
    """The refusal that came in place of the reply's content, although the status was 200."""

    def feed(self, event: Json) -> None: ...

    def parts(self) -> list[Part]: ...


def token_count(usage: Json, name: str) -> int:
    """Returns a count from a reply's usage, or 0 if it is missing or not a plausible number."""
    value = usage.get(name)
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def terms_of(usage: Json) -> dict[str, str]:
    """Returns the fields of a reply's usage that affect the price of its tokens."""
    names = ("speed", "service_tier", "inference_geo")
    return {name: usage[name] for name in names if isinstance(usage.get(name), str)}


def bearer(headers: Headers, credential: Credential) -> Headers:
    """Returns the headers with the credential added as a bearer token."""
    return [*headers, (b"authorization", b"Bearer " + credential.value)]


def _error_body(kind: str, message: str) -> Json:
    """Returns an error's body in a shape from which both Anthropic's and OpenAI's clients read the message."""
    return {"type": "error", "error": {"type": kind, "message": message}}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    """The kind of API, as `endpoint set --api` has it. It is also its maker's id in the genai-prices package."""
    url_setting: str
    """The name of the field of `Settings` that holds the API's URL."""
    box_env: dict[str, str]
    """The environment variables that point the API's clients in a box at the gateway."""
    billed_requests: re.Pattern[str]
    """A pattern for the requests that cost money. It is matched against a method, a space and a path."""
    free_requests: re.Pattern[str] | None = None
    """A pattern of the same form for the free requests. A request that matches neither is not forwarded."""
    credentials: tuple[str, ...]
    """The names of the secrets that can pay, in the order in which the maker's own CLI prefers them.

    The last is the one to recommend.
    """
    withheld: tuple[str, ...]
    """The other variables from which that CLI takes a credential.

    The gateway cannot use them, and they stay out of boxes.
    """
    credential_start: str
    """The prefix of the maker's keys and tokens."""
    authorize: Callable[[Headers, Credential], Headers]
    """Returns a request's headers with the credential added."""
    read_usage: Callable[[Json, list[Part]], list[Charge]]
    """Returns the charges, given a reply's `usage` and its parts. The first charge is for the reply itself."""
    read_parts: Callable[[Json], Iterator[Part]]
    """Yields everything that a request shows to the model."""
    read_session: Callable[[Json], str]
    """Returns the value in a request that tells one of an agent's sessions from another."""
    new_reply: Callable[[], Reply]
    client_tools: tuple[str, ...]
    """The prefixes of the types of tool that the client runs. Any other type is taken to run on the API's side."""
    fetches_url: Callable[[Json], bool]
    """Returns whether an object in a request makes the API fetch an image or a document."""
    is_only_for_endpoints: bool = False
    is_a_search: bool = False
    """Whether each request is one search of the web, which has no count of tokens."""
    can_be_metered: Callable[[Json], bool] = lambda _: True
    """Returns whether the reply to a request will have its count of tokens."""
    error_body: Callable[[str, str], Json] = _error_body

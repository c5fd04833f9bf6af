"""Makes the requests of one token to one forge's API: one at a time, bounded, and with typed failures."""

import json
import re
import ssl
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import httpx2
from pydantic import TypeAdapter, ValidationError

from box_guest.protocol.text import line
from hopd.core.errors import RefusedError, UnavailableError
from hopd.core.limits import json_excess
from hopd.forges.errors import (
    ForgeDownError,
    ForgeError,
    ForgeNotFoundError,
    ForgeRefusedError,
    ForgeSlowError,
    RateLimitedError,
    TokenRefusedError,
)
from hopd.forges.protocol import Traffic

T = TypeVar("T")
Item = TypeVar("Item")
Query = Mapping[str, str | int]

TIMEOUT = 60
MOST_BYTES = 16 << 20
"""The size of the largest reply, and of all the pages of one list together."""
MOST_PAGES = 50
MOST_LOG_BYTES = 64 << 20
_KEPT_LOG_BYTES = 2 << 20
_CACHE_BYTES = 8 << 20
_MOST_REDIRECTS = 3
_LONGEST_REASON = 300
_USUAL_WAIT = 60
_LONGEST_WAIT = 3600
_ADAPTERS: dict[type, TypeAdapter[Any]] = {}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one kind of forge differs in its use of HTTP."""

    headers: Mapping[str, str]
    page_size_parameter: str
    page_size: int
    links_pages: bool
    """Whether each list says if it has a next page. If not, pages are read until an empty one comes."""
    uncharged_statuses: range
    """The statuses of the replies that do not count against an hourly limit."""
    seconds_between_writes: float = 0


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: httpx2.Headers
    body: bytes


@dataclass(frozen=True)
class _Document:
    """A reply to a GET, cut down to the fields that hopd reads."""

    etag: str
    content: bytes
    has_next_page: bool


class ForgeHttp:
    def __init__(
        self, transport: httpx2.AsyncBaseTransport, api: str, token: str, dialect: Dialect, clock: Callable[[], float]
    ) -> None:
        self.api = api.rstrip("/")
        self.traffic = Traffic()
        self._origin = httpx2.URL(api)
        self._name = self._origin.netloc.decode()
        self._transport = transport
        self._token = token
        self._dialect = dialect
        self._clock = clock
        self._turn = anyio.Lock()
        self._limited_until = 0.0
        self._next_write_at = 0.0
        self._cache: OrderedDict[str, _Document] = OrderedDict()
        self._cached_bytes = 0

    async def get(self, path: str, shape: type[T], query: Query | None = None) -> T:
        document = await self._document(path, shape, query or {})
        return self._parse(document.content, shape)

    async def get_all(self, path: str, shape: type[Item], query: Query | None = None) -> list[Item]:
        """Returns the items on all the pages of a list."""
        return await self.get_pages(path, list[shape], list, query)  # type: ignore[valid-type]

    async def get_pages(
        self,
        path: str,
        shape: type[T],
        items_of: Callable[[T], list[Item]],
        query: Query | None = None,
        *,
        is_enough: Callable[[list[Item]], bool] = lambda _: False,
    ) -> list[Item]:
        """Returns the items of a list, up to the page that makes them enough. A list that is too long is refused."""
        dialect = self._dialect
        items: list[Item] = []
        size = 0
        for page in range(1, MOST_PAGES + 1):
            # Pages are asked for by number. The address in a Link header could lead anywhere.
            paging = {dialect.page_size_parameter: dialect.page_size, "page": page}
            document = await self._document(path, shape, {**(query or {}), **paging})
            on_page = items_of(self._parse(document.content, shape))
            items += on_page
            size += len(document.content)
            # A full page that is unchanged, and so comes from the cache, may have gained a successor since.
            may_have_more = document.has_next_page or len(on_page) >= dialect.page_size or not dialect.links_pages
            if not on_page or not may_have_more or is_enough(items):
                return items
            if size > MOST_BYTES:
                break
        raise ForgeRefusedError(f"a list at {self._name} is over {MOST_PAGES} pages or {MOST_BYTES >> 20} MiB long")

    async def write(self, method: str, path: str, fields: Mapping[str, object], shape: type[T]) -> T:
        reply = await self._request(method, httpx2.URL(self.api + path), fields=fields)
        return self._parse(reply.body, shape)

    async def post_query(self, url: str, fields: Mapping[str, object], shape: type[T]) -> T:
        """Posts to an address of the same host that is outside the REST API."""
        reply = await self._request("POST", httpx2.URL(url), fields=fields)
        return self._parse(reply.body, shape)

    async def get_log(self, path: str) -> str:
        """Returns the last part of a log, or "" if there is none. Only a log may come from another host."""
        try:
            reply = await self._request("GET", httpx2.URL(self.api + path), is_log=True)
        except ForgeNotFoundError:
            return ""
        return reply.body.decode(errors="replace")

    async def _document(self, path: str, shape: type[Any], query: Query) -> _Document:
        """Gets a document. If it has been read before, the forge is asked only whether it has changed."""
        url = httpx2.URL(self.api + path, params=query)
        known = self._cache.get(str(url))
        reply = await self._request("GET", url, etag=known.etag if known else "")
        if known and reply.status == httpx2.codes.NOT_MODIFIED:
            document = known
        else:
            document = _Document(
                etag=reply.headers.get("ETag", ""),
                content=_adapter(shape).dump_json(self._parse(reply.body, shape), by_alias=True),
                has_next_page='rel="next"' in reply.headers.get("Link", ""),
            )
        self._remember(str(url), document)
        return document

    def _remember(self, url: str, document: _Document) -> None:
        if replaced := self._cache.pop(url, None):
            self._cached_bytes -= _cost_of(url, replaced)
        if re.fullmatch(r"[ -~]{1,200}", document.etag):
            self._cache[url] = document
            self._cached_bytes += _cost_of(url, document)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _cost_of(*self._cache.popitem(last=False))

    def _parse(self, body: bytes, shape: type[T]) -> T:
        if not json_excess(body):
            with suppress(ValidationError):
                return _adapter(shape).validate_json(body)
        raise ForgeDownError(f"{self._name} sent a reply that hopd cannot read", "check the forge's --kind and --api")

    async def _request(
        self,
        method: str,
        url: httpx2.URL,
        *,
        fields: Mapping[str, object] | None = None,
        etag: str = "",
        is_log: bool = False,
    ) -> _Reply:
        """Returns a reply that is a success or a 304, after any redirects. Raises a ForgeError for all else."""
        async with self._turn:
            if self._clock() < self._limited_until:
                raise self._rate_limited()
            if method != "GET":
                await anyio.sleep(max(0, self._next_write_at - anyio.current_time()))
                self._next_write_at = anyio.current_time() + self._dialect.seconds_between_writes
            for _ in range(_MOST_REDIRECTS + 1):
                request = self._new_request(method, url, fields, etag)
                reply = await self._exchange(request, is_log)
                if self._is_ours(url) and reply.status not in self._dialect.uncharged_statuses:
                    self.traffic.charged += 1
                if httpx2.codes.is_success(reply.status) or reply.status == httpx2.codes.NOT_MODIFIED:
                    self.traffic.succeeded += 1
                    return reply
                if not httpx2.codes.is_redirect(reply.status):
                    raise self._failure(url, reply)
                url = self._redirected(url, reply, may_leave=is_log)
        raise ForgeDownError(f"{self._name} redirected a request over {_MOST_REDIRECTS} times", "check its --api")

    def _is_ours(self, url: httpx2.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self._origin.scheme, self._origin.host, self._origin.port)

    def _new_request(
        self, method: str, url: httpx2.URL, fields: Mapping[str, object] | None, etag: str
    ) -> httpx2.Request:
        """This is the one place where the token is added to a request."""
        headers = {"User-Agent": "hopd", "Accept-Encoding": "identity"}
        if self._is_ours(url):
            headers |= {**self._dialect.headers, "Authorization": f"Bearer {self._token}"}
        if etag:
            headers["If-None-Match"] = etag
        if fields is None:
            return httpx2.Request(method, url, headers=headers)
        headers["Content-Type"] = "application/json"
        # The JSON is all ASCII, because Gitea garbles a character whose bytes it reads in two pieces.
        return httpx2.Request(method, url, headers=headers, content=json.dumps(fields, ensure_ascii=True))

    def _redirected(self, url: httpx2.URL, reply: _Reply, *, may_leave: bool) -> httpx2.URL:
        with suppress(httpx2.InvalidURL, KeyError, ValueError):
            target = url.join(reply.headers["Location"])
            is_web_address = target.scheme in ("https", self._origin.scheme) and 0 < (target.port or 443) < 65536
            if self._is_ours(target) or (may_leave and is_web_address and target.host):
                return target
        raise ForgeRefusedError(
            f"{self._name} redirected a request to another host", "if the forge has moved, run forge set for it again"
        )

    async def _exchange(self, request: httpx2.Request, is_log: bool) -> _Reply:
        host = request.url.netloc.decode()
        try:
            with anyio.fail_after(TIMEOUT):
                # The request goes straight to the transport, because a client would log the URL, which may be signed.
                async with aclosing(await self._transport.handle_async_request(request)) as reply:
                    return _Reply(reply.status_code, reply.headers, await _read(reply, host, is_log))
        except ForgeError:
            raise
        except TimeoutError:
            raise ForgeSlowError(f"{host} did not answer within {TIMEOUT} seconds", "try again later") from None
        except RefusedError as error:
            raise ForgeRefusedError(f"{host} cannot be called: {error.message}", error.hint) from None
        except UnavailableError as error:
            raise ForgeDownError(f"{host} cannot be reached: {error.message}", "try again later") from None
        except ssl.SSLCertVerificationError as error:
            raise ForgeDownError(
                f"the certificate of {host} did not verify: {error.verify_message}",
                "the operator can add its authority with --box-ca-file",
            ) from None
        except (OSError, httpx2.TransportError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise ForgeDownError(f"{host} did not answer", "try again later") from None

    def _failure(self, url: httpx2.URL, reply: _Reply) -> ForgeError:
        status = reply.status
        if not self._is_ours(url):
            # What a log's store answers says nothing about the token or its limits.
            kind = ForgeNotFoundError if status == httpx2.codes.NOT_FOUND else ForgeDownError
            return kind(f"the host that keeps the logs of {self._name} answered {status}")
        reason = line(_reason_in(reply.body).replace(self._token, "[token]"), _LONGEST_REASON)
        message = f"{self._name} answered {status}: {reason}" if reason else f"{self._name} answered {status}"
        if (wait := _wait_asked_by(reply, reason, self._clock())) is not None:
            self._limited_until = self._clock() + min(max(wait, 1), _LONGEST_WAIT)
            return self._rate_limited()
        if status == httpx2.codes.UNAUTHORIZED:
            return TokenRefusedError(message, "store a valid token with forge set")
        if status in (httpx2.codes.NOT_FOUND, httpx2.codes.GONE):
            return ForgeNotFoundError(f"{message} ({line(url.path, 200)})", "check that the token can see it")
        if status in (httpx2.codes.REQUEST_TIMEOUT, httpx2.codes.GATEWAY_TIMEOUT):
            return ForgeSlowError(message, "try again later")
        if not httpx2.codes.is_client_error(status):
            return ForgeDownError(message, "try again later")
        hint = "check the token's permissions" if status == httpx2.codes.FORBIDDEN else ""
        return ForgeRefusedError(message, hint, status=status)

    def _rate_limited(self) -> RateLimitedError:
        return RateLimitedError(f"{self._name} is limiting this token's requests", self._limited_until)


def _adapter(shape: type[T]) -> TypeAdapter[T]:
    if shape not in _ADAPTERS:
        _ADAPTERS[shape] = TypeAdapter(shape)
    return _ADAPTERS[shape]


def _cost_of(url: str, document: _Document) -> int:
    return len(url) + len(document.etag) + len(document.content)


async def _read(reply: httpx2.Response, host: str, is_log: bool) -> bytes:
    """Reads a reply's body, or only the last part of it if it is a log. Nothing is decompressed."""
    limit = MOST_LOG_BYTES if is_log else MOST_BYTES
    body = bytearray()
    size = 0
    assert isinstance(reply.stream, httpx2.AsyncByteStream)
    async for chunk in reply.stream:
        size += len(chunk)
        if size > limit:
            raise ForgeRefusedError(f"a reply from {host} is over {limit >> 20} MiB long")
        body += chunk
        if is_log:
            del body[:-_KEPT_LOG_BYTES]
    return bytes(body)


def _reason_in(body: bytes) -> str:
    """Returns the forge's own words for an error. GitHub puts the particulars in `errors`."""
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        fields = json.loads(body[:65536])
        parts = [fields.get("message") or fields.get("error_description") or fields.get("error")]
        for error in fields.get("errors") or []:
            parts.append(error.get("message", error) if isinstance(error, dict) else error)
        return " ".join("; ".join(str(part) for part in parts if part).split())
    return ""


def _wait_asked_by(reply: _Reply, reason: str, now: float) -> float | None:
    """Returns the seconds for which the forge wants no requests, or None if the reply is not about a rate limit."""
    if reply.status not in (httpx2.codes.FORBIDDEN, httpx2.codes.TOO_MANY_REQUESTS):
        return None

    def number_in(header: str) -> int | None:
        value = reply.headers.get(header, "")
        return int(value) if re.fullmatch(r"[0-9]{1,12}", value) else None

    if (seconds := number_in("Retry-After")) is not None:
        return seconds
    for prefix in ("X-RateLimit", "RateLimit"):
        if number_in(f"{prefix}-Remaining") == 0:
            reset_at = number_in(f"{prefix}-Reset") or 0
            return reset_at - now if reset_at > now else _USUAL_WAIT
    # GitHub's secondary limits may come as a 403 that only its message tells from any other.
    if reply.status == httpx2.codes.TOO_MANY_REQUESTS or "rate limit" in reason.lower():
        return _USUAL_WAIT
    return None

"""One request on its way from a box to the model's API, and the reply on its way back."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import anyio
import h11
import httpx2

from box_guest.agents.adapter import fields_of
from box_guest.protocol import PLACEHOLDER
from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress.dialects.dialect import Charge, Credential, Dialect, Json, Part, Refusal, refusal_in
from hopd.egress.http import HOP_BY_HOP, Headers, HttpServer
from hopd.egress.meter import Meter
from hopd.egress.model_requests import ModelRequest
from hopd.egress.model_servers import ModelServer, redirect_in_words, send
from hopd.egress.request_body import RequestBody
from hopd.egress.request_headers import passed_on

_TIMEOUT = httpx2.Timeout(600, connect=30, pool=None).as_dict()
_ENDPOINT_TIMEOUT = httpx2.Timeout(3600).as_dict()
"""A model on a CPU may take this long to read a prompt."""
_DROPPED_REPLY_HEADERS = HOP_BY_HOP | {b"content-length", b"content-encoding", b"set-cookie", b"location"}
_MAX_ERROR_BODY = 1024 * 1024
_MAX_GREETING = 1024 * 1024
# Without this header an agent retries a rejected key for three minutes.
_NO_RETRY_HEADER = (b"x-should-retry", b"false")
_NO_RETRY = [_NO_RETRY_HEADER]


class RequestTrace(Protocol):
    """A request's entry in its box's trace, which stays open until the reply is over."""

    async def end(self, reply: list[Part], ending: Json) -> None: ...


class GatewayClient(Protocol):
    """What the gateway needs from the fleet, for the box that is calling."""

    async def payer(self, run_id: str, dialect: Dialect) -> Credential | ModelServer | None:
        """Returns the run's endpoint, or else the credential for the API's maker. Raises RefusedError.

        It is looked up for each request, so that a change applies at once.
        """

    async def egress_is_open(self) -> bool: ...

    def requesting(self) -> AbstractAsyncContextManager[None]:
        """Returns a context to enter for each request. Entering waits while the box has too many under way."""

    async def trace(self, run_id: str, request: ModelRequest) -> RequestTrace: ...

    async def may_spend(self, dialect: Dialect, model: str) -> bool:
        """Returns whether the box's budgets allow a request. This may wait while the owner is asked to raise one."""

    async def spent(self, run_id: str, dialect: Dialect, model: str, charges: list[Charge]) -> None: ...

    async def api_failed(self, run_id: str, trouble: str) -> float | None:
        """Reports that the API failed, and returns the seconds to wait before another attempt.

        If it returns None, the failure is passed on to the box.
        """

    async def api_answered(self, run_id: str, refusal: Refusal | None) -> None: ...


@dataclass(frozen=True)
class Upstream:
    """Where one request is sent, and how it is paid for."""

    transport: httpx2.AsyncBaseTransport
    url: str
    authorize: Callable[[Headers], Headers]
    secret: bytes = field(repr=False)
    endpoint: str = ""
    """The name of the user's endpoint, or empty for the maker's own API."""

    @property
    def subject(self) -> str:
        return f"the endpoint {self.endpoint}" if self.endpoint else "the model's API"

    @property
    def remedy(self) -> str:
        return (
            f"endpoint test {self.endpoint} says what to change" if self.endpoint else "check the daemon's URL for it"
        )


class NoCredentialError(RefusedError):
    pass


async def refuse(
    http: HttpServer, dialect: Dialect, status: int, kind: str, message: str, headers: Headers = _NO_RETRY
) -> None:
    """Answers a request with an error of hopd's own, in the shape that the dialect's clients expect."""
    await http.reply_json(status, dialect.error_body(kind, f"hopd: {message}"), headers)


@dataclass
class Exchange:
    """Forwards one request, tries again while the API is failing, and records the reply and its cost."""

    _find_upstream: Callable[[], Awaitable[Upstream]]
    _http: HttpServer
    _client: GatewayClient
    _dialect: Dialect
    _request: h11.Request
    _body: RequestBody
    _run_id: str
    _model_request: ModelRequest
    _trace: RequestTrace | None
    """The request's entry in the trace, or None for a request that costs nothing."""

    def __post_init__(self) -> None:
        self._meter: Meter | None = None
        """The meter of the current attempt, or None unless that attempt is one that the API charges for."""
        self._ending: Json = {"status": None, "error": "the box hung up"}
        """The status and the error that the trace will record if the exchange ends now."""

    async def forward(self) -> None:
        try:
            await self._find_upstream()
            if await self._is_allowed():
                while pause := await self._attempt(await self._find_upstream()):
                    await anyio.sleep(pause)
        except NoCredentialError as error:
            await self._refuse(401, "authentication_error", str(error))
        except RefusedError as error:
            await self._refuse(400, "invalid_request_error", str(error))
        finally:
            # A request is recorded even if the box hangs up before the reply begins, since the API still charges.
            with anyio.CancelScope(shield=True):
                await self._record()
        if self._meter and self._meter.complete:
            await self._http.send(h11.EndOfMessage())

    async def _refuse(self, status: int, kind: str, message: str, headers: Headers = _NO_RETRY) -> None:
        self._ending = {"status": status, "error": f"hopd: {message}"}
        await refuse(self._http, self._dialect, status, kind, message, headers)

    async def _is_allowed(self) -> bool:
        """Returns whether the request may be forwarded. If it may not, the box has been sent the refusal."""
        client = self._client
        dialect = self._dialect
        request = self._model_request
        if request.problem:
            await self._refuse(400, "invalid_request_error", request.problem)
        elif request.reaches_out and not await client.egress_is_open():
            message = f"{request.reaches_out} would reach the network, and this box's egress is not open"
            await self._refuse(400, "invalid_request_error", message)
        elif self._trace and not await client.may_spend(dialect, request.model):
            await self._refuse(400, "invalid_request_error", "the budget is used up, and was not raised")
        else:
            return True
        return False

    async def _attempt(self, upstream: Upstream) -> float | None:
        """Sends the request once. Returns the seconds to wait before another try, or None if the box has its answer."""
        headers = passed_on(list(self._request.headers))
        headers += [(b"accept-encoding", b"identity"), (b"content-length", b"%d" % self._body.size)]
        request = httpx2.Request(
            self._request.method.decode(),
            upstream.url,
            headers=upstream.authorize(headers),
            content=self._body if self._body.is_large else self._body.read(),
            extensions={"timeout": _ENDPOINT_TIMEOUT if upstream.endpoint else _TIMEOUT},
        )
        meter = Meter(self._dialect)
        self._meter = meter
        try:
            response = await send(upstream.transport, request)
        except RefusedError as error:
            self._meter = None
            raise RefusedError(f"{upstream.subject} cannot be called: {error.message}", error.hint) from None
        except UnavailableError as error:
            return await self._out_of_reach(upstream, error.message)
        try:
            if response.is_success:
                return await self._pass_reply(response, upstream.secret, meter)
            self._meter = None
            if httpx2.codes.is_redirect(response.status_code):
                problem = _scrubbed(redirect_in_words(response).encode(), upstream.secret).decode()
                raise RefusedError(f"{upstream.subject} {problem}", upstream.remedy)
            return await self._pass_error(response, upstream.secret)
        except httpx2.HTTPError as error:
            return await self._out_of_reach(upstream, type(error).__name__)
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _out_of_reach(self, upstream: Upstream, cause: str) -> float | None:
        self._meter = None
        trouble = f"out of reach ({cause})"
        pause = await self._client.api_failed(self._run_id, trouble)
        if not pause:
            await self._refuse(502, "api_error", f"{upstream.subject} is {trouble}; {upstream.remedy}", [])
        return pause

    async def _pass_reply(self, response: httpx2.Response, secret: bytes, meter: Meter) -> float | None:
        """Passes a successful reply on to the box, or returns the seconds to wait before another attempt."""
        meter.set_content_type(response.headers.get("content-type", ""))
        chunks = response.aiter_bytes()
        # The API may accept a request and only then say that it is overloaded. So a run's reply waits for its content.
        greeting = await _read_greeting(chunks, meter) if self._run_id else b""
        if meter.reply.trouble and not meter.reply.has_begun:
            if pause := await self._client.api_failed(self._run_id, f"failing ({meter.reply.trouble})"):
                self._meter = None
                return pause
        else:
            await self._client.api_answered(self._run_id, meter.reply.refusal)
        self._ending = {"status": response.status_code, "error": "the reply was cut off"}
        await self._http.send(h11.Response(status_code=response.status_code, headers=_headers_of(response, secret)))
        if greeting:
            await self._http.send(h11.Data(data=greeting))
        # A reply that breaks off upstream breaks off here too, and the agent retries.
        with suppress(httpx2.HTTPError):
            async for data in chunks:
                meter.feed(data)
                await self._http.send(h11.Data(data=data))
            meter.complete = True
            refusal = meter.reply.refusal
            self._ending["error"] = refusal.message if refusal else meter.reply.trouble or None
            if refusal and meter.reply.has_begun:
                await self._client.api_answered(self._run_id, refusal)
        return None

    async def _pass_error(self, response: httpx2.Response, secret: bytes) -> float | None:
        """Passes an error reply on to the box, or returns the seconds to wait before another attempt."""
        status = response.status_code
        headers = _headers_of(response, secret)
        if status >= 500 and _NO_RETRY_HEADER not in headers:
            condition = "overloaded" if status in (503, 529) else "failing"
            if pause := await self._client.api_failed(self._run_id, f"{condition} ({status})"):
                return pause
        body = b""
        async for data in response.aiter_bytes():
            body += data
            if len(body) > _MAX_ERROR_BODY:
                body = b""
                break
        body = _scrubbed(body, secret)
        refusal = _refusal_in(status, body)
        if status < 500 or _NO_RETRY_HEADER in headers:
            await self._client.api_answered(self._run_id, refusal)
        if status in (401, 403) or (refusal and not refusal.is_a_rate_limit):
            headers = [(name, value) for name, value in headers if name != b"x-should-retry"] + _NO_RETRY
        self._ending = {"status": status, "error": body.decode(errors="replace")}
        await self._http.reply(status, headers, body)
        return None

    async def _record(self) -> None:
        if self._trace:
            parts, charges = self._meter.finish(self._body.size) if self._meter else ([], [])
            await self._client.spent(self._run_id, self._dialect, self._model_request.model, charges)
            tokens = charges[0].tokens._asdict() if charges else None
            await self._trace.end(parts, self._ending | {"tokens": tokens})


async def _read_greeting(chunks: AsyncIterator[bytes], meter: Meter) -> bytes:
    """Reads and returns the start of a reply: up to its first content, an error, or the limit on what is held back."""
    held = bytearray()
    async for data in chunks:
        meter.feed(data)
        held += data
        if meter.reply.has_begun or meter.reply.trouble or meter.reply.refusal or len(held) > _MAX_GREETING:
            break
    return bytes(held)


def _refusal_in(status: int, body: bytes) -> Refusal | None:
    error: Json = {}
    with suppress(ValueError, RecursionError):
        error = fields_of(fields_of(json.loads(body)).get("error"))
    return refusal_in(error, status=status) if status in (402, 429) else None


def _scrubbed(data: bytes, secret: bytes) -> bytes:
    """Replaces the credential with the placeholder, since an error may quote the key that it rejects."""
    return data.replace(secret, PLACEHOLDER.encode()) if secret else data


def _headers_of(response: httpx2.Response, secret: bytes) -> Headers:
    """Returns the reply's headers as the box is to get them."""
    raw = response.headers.raw
    return [
        (name.lower(), _scrubbed(value, secret)) for name, value in raw if name.lower() not in _DROPPED_REPLY_HEADERS
    ]

"""The model gateway. A box sends a placeholder here, and the owner's credential is added outside the box.

Only the model API's own paths are forwarded, and only to the configured upstream. The token could otherwise be used
for the account's other endpoints, such as the one that makes API keys.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

import anyio
import h11
import httpx2

from box_guest import GATEWAY_PORT
from box_guest.streams import Stream
from hopd.egress.http import HOP_BY_HOP, BodyTooLargeError, Headers, HttpServer
from hopd.egress.reach import reaches_out
from hopd.egress.streams import BoxStream, Peekable
from hopd.tasks import until

OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
API_KEY = "ANTHROPIC_API_KEY"
PLACEHOLDER = "hopd-placeholder"
BOX_ENV = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{GATEWAY_PORT}"}
MAX_REQUEST = 32 * 1024 * 1024
MAX_REQUESTS_AT_ONCE = 16

_ROUTES = re.compile(rb"(POST /v1/messages(/count_tokens)?|GET /v1/models(/\w[\w.-]*)?)(\?[\w=&.-]*)?")
_PASSED_UP = re.compile(rb"accept|content-type|user-agent|x-app|(anthropic|x-stainless|x-claude-code)-[\w-]+")
_HELD_BACK = HOP_BY_HOP | {b"content-length", b"content-encoding", b"set-cookie", b"location"}
_OAUTH_BETA = b"oauth-2025-04-20"
_MAX_ERROR_BODY = 1024 * 1024
# Without it an agent retries a rejected key for three minutes.
_FINAL = [(b"x-should-retry", b"false")]


@dataclass(frozen=True)
class Credential:
    name: str
    value: bytes = field(repr=False)


@dataclass(frozen=True)
class Customer:
    """The box that is calling."""

    credential: Callable[[], Credential | None]
    """Looked up for each request, so that a change applies at once."""
    egress_is_open: Callable[[], Awaitable[bool]]
    at_work: Callable[[], AbstractContextManager[None]]
    """Entered for each request."""
    requests: anyio.Semaphore


class Gateway:
    def __init__(self, client: httpx2.AsyncClient, model_url: str) -> None:
        self._client = client
        self._model_url = model_url.rstrip("/")

    async def serve(self, stream: Stream, customer: Customer) -> None:
        http = HttpServer(Peekable(BoxStream(stream)))
        with suppress(h11.ProtocolError):
            while request := await http.next_request():
                async with customer.requests:
                    with customer.at_work():
                        await self._handle(http, request, customer)

    async def _handle(self, http: HttpServer, request: h11.Request, customer: Customer) -> None:
        try:
            body = await http.read_body(MAX_REQUEST)
        except BodyTooLargeError:
            return await _refuse(http, 413, "request_too_large", "a request may be at most 32 MiB")
        if not _ROUTES.fullmatch(request.method + b" " + request.target):
            return await _refuse(http, 404, "not_found_error", "only the model API's own paths are forwarded")
        credential = customer.credential()
        if credential is None:
            message = f"no agent credential — set one with ssh cli@HOST secret set {OAUTH_TOKEN}"
            return await _refuse(http, 401, "authentication_error", message)

        if body and not await customer.egress_is_open() and (means := reaches_out(body)):
            message = f"{means} would reach the network, and this box's egress is not open"
            return await _refuse(http, 400, "invalid_request_error", message)

        upstream = httpx2.Request(
            request.method.decode(),
            self._model_url + request.target.decode(),
            headers=_upstream_headers(request, credential),
            content=body,
            extensions={"timeout": httpx2.Timeout(None, connect=30).as_dict()},
        )
        async with until(http.hung_up):
            try:
                response = await self._client.send(upstream, stream=True)
            except httpx2.HTTPError as error:
                message = f"the model's API is out of reach ({type(error).__name__}); check the daemon's --model-url"
                return await _refuse(http, 502, "api_error", message, [])
            try:
                # A reply that breaks off upstream breaks off here too, and the agent retries.
                with suppress(httpx2.HTTPError):
                    await _pass_down(http, response, credential)
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        return None


def _upstream_headers(request: h11.Request, credential: Credential) -> Headers:
    headers = [(name, value) for name, value in request.headers if _PASSED_UP.fullmatch(name)]
    # The credential may have changed kind since the agent started, so the beta flag follows the real one.
    offered = b",".join(value for name, value in headers if name == b"anthropic-beta").replace(b" ", b"")
    betas = [beta for beta in offered.split(b",") if beta not in (b"", _OAUTH_BETA)]
    headers = [header for header in headers if header[0] != b"anthropic-beta"]
    if credential.name == OAUTH_TOKEN:
        betas.append(_OAUTH_BETA)
        headers.append((b"authorization", b"Bearer " + credential.value))
    else:
        headers.append((b"x-api-key", credential.value))
    return [*headers, (b"accept-encoding", b"identity"), *([(b"anthropic-beta", b",".join(betas))] if betas else [])]


async def _pass_down(http: HttpServer, response: httpx2.Response, credential: Credential) -> None:
    def scrub(data: bytes) -> bytes:
        return data.replace(credential.value, PLACEHOLDER.encode())

    headers = [(name.lower(), scrub(value)) for name, value in response.headers.raw if name.lower() not in _HELD_BACK]
    if response.is_success:
        await http.send(h11.Response(status_code=response.status_code, headers=headers))
        async for data in response.aiter_bytes():
            await http.send(h11.Data(data=data))
        await http.send(h11.EndOfMessage())
        return
    # An error may quote the key that it rejects.
    body = b""
    async for data in response.aiter_bytes():
        body += data
        if len(body) > _MAX_ERROR_BODY:
            body = b""
            break
    if response.status_code in (401, 403):
        headers = [header for header in headers if header[0] != _FINAL[0][0]] + _FINAL
    await http.reply(response.status_code, headers, scrub(body))


async def _refuse(http: HttpServer, status: int, kind: str, message: str, headers: Headers = _FINAL) -> None:
    await http.reply_json(status, {"type": "error", "error": {"type": kind, "message": f"hopd: {message}"}}, headers)

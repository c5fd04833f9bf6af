"""The model gateway. A box sends a placeholder here, and the owner's credential is added outside the box.

Only the model API's own paths are forwarded, and only to the configured upstream. The token could otherwise be used
for the account's other endpoints, such as the one that makes API keys.
"""

import re
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import anyio
import h11
import httpx2

from box_guest import GATEWAY_PORT
from box_guest.streams import Stream
from hopd.egress.http import HOP_BY_HOP, BodyTooLargeError, Headers, HttpServer
from hopd.egress.meter import Meter, Tokens
from hopd.egress.model_requests import read_request
from hopd.egress.streams import BoxStream, Peekable
from hopd.tasks import until

OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
API_KEY = "ANTHROPIC_API_KEY"
OPENAI_KEY = "OPENAI_API_KEY"
# In the order in which Claude Code prefers them.
CLAUDE_CREDENTIALS = (API_KEY, OAUTH_TOKEN)
PLACEHOLDER = "hopd-placeholder"
URL_IN_BOX = f"http://127.0.0.1:{GATEWAY_PORT}"
BOX_ENV = {"ANTHROPIC_BASE_URL": URL_IN_BOX, "OPENAI_BASE_URL": f"{URL_IN_BOX}/v1"}
MAX_REQUEST = 32 * 1024 * 1024
MAX_REQUESTS_AT_ONCE = 16

_ROUTE = re.compile(
    r"(GET|POST) (/(?P<run>r[0-9a-f]{16}))?"
    r"(?P<path>/v1/(messages(/count_tokens)?|responses(/compact)?|models(/\w[\w.-]*)?)(\?[\w=&.-]*)?)"
)
_SILENCE = 600
_LARGE = 1024 * 1024
_PASSED_UP = re.compile(
    rb"accept|content-type|user-agent|x-app|originator|session[_-]id|(anthropic|x-codex|x-stainless|x-claude-code)-[\w-]+"
)
_HELD_BACK = HOP_BY_HOP | {b"content-length", b"content-encoding", b"set-cookie", b"location"}
_OAUTH_BETA = b"oauth-2025-04-20"
_MAX_ERROR_BODY = 1024 * 1024
# Without it an agent retries a rejected key for three minutes.
_FINAL = [(b"x-should-retry", b"false")]


@dataclass(frozen=True)
class Credential:
    name: str
    value: bytes = field(repr=False)


class Customer(Protocol):
    """The box that is calling."""

    def credential(self, names: tuple[str, ...]) -> Credential | None:
        """The one of these that pays. It is looked up for each request, so that a change applies at once."""

    async def egress_is_open(self) -> bool: ...

    def at_work(self) -> AbstractAsyncContextManager[None]:
        """Entered for each request. It waits while the box has too many."""

    async def may_spend(self, model: str) -> bool:
        """It may wait, while the owner is asked to raise a budget."""

    async def spent(self, run_id: str, model: str, tokens: Tokens) -> None: ...


class Gateway:
    def __init__(self, client: httpx2.AsyncClient, model_url: str, openai_url: str) -> None:
        self._client = client
        self._model_url = model_url.rstrip("/").removesuffix("/v1")
        self._openai_url = openai_url.rstrip("/").removesuffix("/v1")

    async def serve(self, stream: Stream, customer: Customer) -> None:
        http = HttpServer(Peekable(BoxStream(stream)))
        with suppress(h11.ProtocolError):
            while request := await http.next_request():
                async with customer.at_work():
                    try:
                        body = await http.read_body(MAX_REQUEST)
                    except BodyTooLargeError:
                        await _refuse(http, 413, "request_too_large", "a request may be at most 32 MiB")
                        return
                    async with until(http.hung_up):
                        await self._handle(http, request, body, customer)

    async def _handle(self, http: HttpServer, request: h11.Request, body: bytes, customer: Customer) -> None:
        route = _ROUTE.fullmatch((request.method + b" " + request.target).decode())
        if route is None or (request.method == b"GET") != route["path"].startswith("/v1/models"):
            return await _refuse(http, 404, "not_found_error", "only the model API's own paths are forwarded")
        to_openai = route["path"].startswith("/v1/responses")
        names = (OPENAI_KEY,) if to_openai else CLAUDE_CREDENTIALS
        if customer.credential(names) is None:
            message = f"no agent credential — set one with ssh cli@HOST secret set {names[-1]}"
            return await _refuse(http, 401, "authentication_error", message)
        asked = await anyio.to_thread.run_sync(read_request, body) if len(body) > _LARGE else read_request(body)
        if asked.problem:
            return await _refuse(http, 400, "invalid_request_error", asked.problem)
        if asked.reaches_out and not await customer.egress_is_open():
            message = f"{asked.reaches_out} would reach the network, and this box's egress is not open"
            return await _refuse(http, 400, "invalid_request_error", message)
        costs = request.method == b"POST" and not route["path"].partition("?")[0].endswith("/count_tokens")
        if costs and not await customer.may_spend(asked.model):
            return await _refuse(http, 400, "invalid_request_error", "the budget is used up, and was not raised")
        if (credential := customer.credential(names)) is None:
            return await _refuse(http, 401, "authentication_error", "the credential was removed")

        upstream = httpx2.Request(
            request.method.decode(),
            (self._openai_url if to_openai else self._model_url) + route["path"],
            headers=_upstream_headers(request, credential),
            content=body,
            extensions={"timeout": httpx2.Timeout(_SILENCE, connect=30, pool=None).as_dict()},
        )
        meter, billed = Meter(), costs
        try:
            response = await self._client.send(upstream, stream=True)
            billed &= response.is_success
            try:
                # A reply that breaks off upstream breaks off here too, and the agent retries.
                with suppress(httpx2.HTTPError):
                    await _pass_down(http, response, credential, meter)
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except httpx2.HTTPError as error:
            billed = False
            message = f"the model's API is out of reach ({type(error).__name__}); check the daemon's URL for it"
            return await _refuse(http, 502, "api_error", message, [])
        finally:
            # Also for a box that hangs up before the reply begins, since the API goes on and charges for it.
            with anyio.CancelScope(shield=True):
                if billed:
                    await customer.spent(route["run"] or "", asked.model, meter.tokens(len(body)))
        if meter.complete:
            await http.send(h11.EndOfMessage())
        return None


def _upstream_headers(request: h11.Request, credential: Credential) -> Headers:
    headers = [(name, value) for name, value in request.headers if _PASSED_UP.fullmatch(name)]
    # The credential may have changed kind since the agent started, so the beta flag follows the real one.
    offered = b",".join(value for name, value in headers if name == b"anthropic-beta").replace(b" ", b"")
    betas = [beta for beta in offered.split(b",") if beta not in (b"", _OAUTH_BETA)]
    headers = [header for header in headers if header[0] != b"anthropic-beta"]
    if credential.name == OAUTH_TOKEN:
        betas.append(_OAUTH_BETA)
    bearer = (b"authorization", b"Bearer " + credential.value)
    headers.append((b"x-api-key", credential.value) if credential.name == API_KEY else bearer)
    return [*headers, (b"accept-encoding", b"identity"), *([(b"anthropic-beta", b",".join(betas))] if betas else [])]


async def _pass_down(http: HttpServer, response: httpx2.Response, credential: Credential, meter: Meter) -> None:
    def scrub(data: bytes) -> bytes:
        return data.replace(credential.value, PLACEHOLDER.encode())

    headers = [(name.lower(), scrub(value)) for name, value in response.headers.raw if name.lower() not in _HELD_BACK]
    if response.is_success:
        await http.send(h11.Response(status_code=response.status_code, headers=headers))
        async for data in response.aiter_bytes():
            meter.feed(data)
            await http.send(h11.Data(data=data))
        meter.complete = True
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

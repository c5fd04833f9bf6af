"""The model gateway. A box sends a placeholder here, and the owner's credential is added outside the box.

Only the model API's own paths are forwarded, and only to the configured upstream. The token could otherwise be used
for the account's other endpoints, such as the one that makes API keys.
"""

import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Protocol

import anyio
import h11
import httpx2

from box_guest.streams import Stream
from hopd.egress.http import HOP_BY_HOP, BodyTooLargeError, Headers, HttpServer
from hopd.egress.meter import Meter, Tokens
from hopd.egress.model_requests import read_request
from hopd.egress.providers import PLACEHOLDER, PROVIDERS, Credential, Provider, provider_for
from hopd.egress.streams import BoxStream, Peekable
from hopd.tasks import until

MAX_REQUEST = 32 * 1024 * 1024
MAX_REQUESTS_AT_ONCE = 16

_TARGET = re.compile(r"(/(?P<run>r[0-9a-f]{16}))?(?P<path>/[^?]*)(?P<query>(\?[\w=&.-]*)?)")
_READ_TIMEOUT = 600
_LARGE = 1024 * 1024
_PASSED_UP = re.compile(
    rb"accept|content-type|user-agent|x-app|originator|session[_-]id|(anthropic|x-codex|x-stainless|x-claude-code)-[\w-]+"
)
_HELD_BACK = HOP_BY_HOP | {b"content-length", b"content-encoding", b"set-cookie", b"location"}
_MAX_ERROR_BODY = 1024 * 1024
# Without this header an agent retries a rejected key for three minutes.
_NO_RETRY = [(b"x-should-retry", b"false")]


class GatewayClient(Protocol):
    """The box that is calling."""

    def credential(self, names: tuple[str, ...]) -> Credential | None:
        """The one of these secrets that pays. It is looked up for each request, so that a change applies at once."""

    async def egress_is_open(self) -> bool: ...

    def requesting(self) -> AbstractAsyncContextManager[None]:
        """Entered for each request. It waits while the box has too many."""

    async def may_spend(self, model: str) -> bool:
        """It may wait, while the owner is asked to raise a budget."""

    async def spent(self, run_id: str, model: str, tokens: Tokens) -> None: ...


class Gateway:
    def __init__(self, upstream: httpx2.AsyncClient, urls: Mapping[str, str]) -> None:
        """`urls` has each provider's URL, under its `url_setting`."""
        self._upstream = upstream
        self._urls = {it.url_setting: urls[it.url_setting].rstrip("/").removesuffix("/v1") for it in PROVIDERS}

    async def serve(self, stream: Stream, client: GatewayClient) -> None:
        http = HttpServer(Peekable(BoxStream(stream)))
        with suppress(h11.ProtocolError):
            while request := await http.next_request():
                target = _TARGET.fullmatch(request.target.decode())
                provider = provider_for(f"{request.method.decode()} {target['path']}") if target else None
                refuse = partial(_refuse, http, provider or PROVIDERS[0])
                async with client.requesting():
                    try:
                        body = await http.read_body(MAX_REQUEST)
                    except BodyTooLargeError:
                        await refuse(413, "request_too_large", "a request may be at most 32 MiB")
                        return
                    async with until(http.hung_up):
                        if target and provider:
                            await self._forward(http, provider, request, target, body, client)
                        else:
                            await refuse(404, "not_found_error", "only the model API's own paths are forwarded")

    async def _forward(
        self,
        http: HttpServer,
        provider: Provider,
        request: h11.Request,
        target: re.Match[str],
        body: bytes,
        client: GatewayClient,
    ) -> None:
        refuse, read = partial(_refuse, http, provider), partial(read_request, provider, body)
        if client.credential(provider.credentials) is None:
            message = f"no agent credential — set one with ssh cli@HOST secret set {provider.credentials[-1]}"
            return await refuse(401, "authentication_error", message)
        asked = await anyio.to_thread.run_sync(read) if len(body) > _LARGE else read()
        if asked.problem:
            return await refuse(400, "invalid_request_error", asked.problem)
        if asked.reaches_out and not await client.egress_is_open():
            message = f"{asked.reaches_out} would reach the network, and this box's egress is not open"
            return await refuse(400, "invalid_request_error", message)
        billed = bool(provider.billed_requests.fullmatch(f"{request.method.decode()} {target['path']}"))
        if billed and not await client.may_spend(asked.model):
            return await refuse(400, "invalid_request_error", "the budget is used up, and was not raised")
        if (credential := client.credential(provider.credentials)) is None:
            return await refuse(401, "authentication_error", "the credential was removed")

        headers = [(name, value) for name, value in request.headers if _PASSED_UP.fullmatch(name)]
        upstream = httpx2.Request(
            request.method.decode(),
            self._urls[provider.url_setting] + target["path"] + target["query"],
            headers=[*provider.authorize(headers, credential), (b"accept-encoding", b"identity")],
            content=body,
            extensions={"timeout": httpx2.Timeout(_READ_TIMEOUT, connect=30, pool=None).as_dict()},
        )
        meter = Meter(provider.read_usage)
        try:
            response = await self._upstream.send(upstream, stream=True)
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
            return await refuse(502, "api_error", message, [])
        finally:
            # Also for a box that hangs up before the reply begins, since the API goes on and charges for it.
            with anyio.CancelScope(shield=True):
                if billed:
                    await client.spent(target["run"] or "", asked.model, meter.tokens(len(body)))
        if meter.complete:
            await http.send(h11.EndOfMessage())
        return None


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
        headers = [header for header in headers if header[0] != _NO_RETRY[0][0]] + _NO_RETRY
    await http.reply(response.status_code, headers, scrub(body))


async def _refuse(
    http: HttpServer, provider: Provider, status: int, kind: str, message: str, headers: Headers = _NO_RETRY
) -> None:
    await http.reply_json(status, provider.error_body(kind, f"hopd: {message}"), headers)

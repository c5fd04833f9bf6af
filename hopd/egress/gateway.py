"""The model gateway. A box sends a placeholder here, and the owner's credential is added outside the box.

Only the model API's own paths are forwarded, and only to the configured upstream. The token could otherwise be used
for the account's other endpoints, such as the one that makes API keys.
"""

import re
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import h11
import httpx2

from box_guest.protocol.streams import Stream
from hopd.core.concurrency import until
from hopd.egress.exchange import Exchange, GatewayClient, refuse
from hopd.egress.http import BodyTooLargeError, HttpServer
from hopd.egress.model_requests import ModelRequest, read_request
from hopd.egress.providers import PROVIDERS, provider_for
from hopd.egress.request_body import RequestBody
from hopd.egress.streams import BoxStream, Peekable

MAX_REQUESTS_AT_ONCE = 16

_TARGET = re.compile(r"(/(?P<run>r[0-9a-f]{16}))?(?P<path>/[^?]*)(?P<query>(\?[\w=&.-]*)?)")


class Gateway:
    def __init__(self, upstream: httpx2.AsyncClient, urls: Mapping[str, str], spool_folder: Path) -> None:
        """Sets up the gateway. `urls` maps each provider's `url_setting` to its URL."""
        self._upstream = upstream
        self._urls = {
            provider.url_setting: urls[provider.url_setting].rstrip("/").removesuffix("/v1") for provider in PROVIDERS
        }
        self._spool_folder = spool_folder
        # Decoding takes several times a request's size in memory, so large ones take turns.
        self._large_turn = anyio.Lock()

    async def serve(self, stream: Stream, client: GatewayClient) -> None:
        """Answers the HTTP requests that a box sends on one stream, in turn."""
        http = HttpServer(Peekable(BoxStream(stream)))
        with suppress(h11.ProtocolError):
            while request := await http.next_request():
                async with client.requesting():
                    with closing(RequestBody(self._spool_folder)) as body:
                        await self._answer(http, request, body, client)

    async def _answer(self, http: HttpServer, request: h11.Request, body: RequestBody, client: GatewayClient) -> None:
        target = _TARGET.fullmatch(request.target.decode())
        path = target["path"] if target else None
        method_and_path = f"{request.method.decode()} {path}"
        provider = provider_for(method_and_path)
        fail = partial(refuse, http, provider or PROVIDERS[0])
        try:
            await body.receive(http)
        except BodyTooLargeError:
            return await fail(413, "request_too_large", "a request may be at most 32 MiB")
        except OSError:
            return await fail(503, "api_error", "the host's disk is full", [])
        if not (target and provider):
            return await fail(404, "not_found_error", "only the model API's own paths are forwarded")
        run_id = target["run"] or ""
        url = self._urls[provider.url_setting] + target["path"] + target["query"]

        def read() -> ModelRequest:
            return read_request(provider, body.read())

        async with self._large_turn if body.is_large else nullcontext():
            model_request = await anyio.to_thread.run_sync(read) if body.is_large else read()
            is_billed = provider.billed_requests.fullmatch(method_and_path)
            trace = await client.trace(run_id, model_request) if is_billed else None
            # Only the trace needs the decoded parts, so they are not held in memory during the exchange.
            model_request = replace(model_request, parts=[])
        async with until(http.hung_up):
            exchange = Exchange(
                self._upstream, http, client, provider, request, body, url, run_id, model_request, trace
            )
            await exchange.forward()
        return None

"""The model gateway. A box sends a placeholder here, and the owner's credential is added outside the box.

Only the model API's own paths are forwarded, and only to the operator's URL or the user's endpoint. The token could
otherwise be used for the account's other routes, such as the one that makes API keys.
"""

import os
import re
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
import h11
import httpx2

from box_guest.protocol import PACKS_PATH
from box_guest.protocol.streams import Stream
from hopd.core.concurrency import until
from hopd.core.errors import RefusedError
from hopd.egress.dialects import DIALECTS, dialect_for
from hopd.egress.dialects.dialect import Dialect
from hopd.egress.exchange import Exchange, GatewayClient, NoCredentialError, Upstream, refuse
from hopd.egress.http import BodyTooLargeError, HttpServer
from hopd.egress.model_requests import ModelRequest, read_request
from hopd.egress.model_servers import ModelServer
from hopd.egress.request_body import RequestBody
from hopd.egress.streams import BoxStream, Peekable

MAX_REQUESTS_AT_ONCE = 16

_TARGET = re.compile(r"(/(?P<run>r[0-9a-f]{16}))?(?P<path>/[^?]*)(?P<query>(\?[\w=&.-]*)?)")
_PACK_CHUNK = 1024 * 1024


@dataclass
class Gateway:
    _to_makers: Mapping[str, httpx2.AsyncBaseTransport]
    """The transport for each maker's API, by its dialect's name."""
    _to_endpoints: httpx2.AsyncBaseTransport
    _urls: Mapping[str, str]
    """The URL of each maker's API, by its dialect's `url_setting`."""
    _packs: Mapping[str, Path]
    """The archives of the agents, by their names."""
    _spool_folder: Path

    def __post_init__(self) -> None:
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
        dialect = dialect_for(method_and_path)
        fail = partial(refuse, http, dialect or DIALECTS[0])
        try:
            await body.receive(http)
        except BodyTooLargeError:
            return await fail(413, "request_too_large", "a request may be at most 32 MiB")
        except OSError:
            return await fail(503, "api_error", "the host's disk is full", [])
        if path and (pack := self._packs.get(path.removeprefix(PACKS_PATH))) and request.method == b"GET":
            return await _send_pack(http, pack)
        if not (target and dialect):
            return await fail(404, "not_found_error", "only the model API's own paths are forwarded")
        run_id = target["run"] or ""
        find_upstream = partial(self._find_upstream, client, run_id, dialect, target["path"] + target["query"])

        def read() -> ModelRequest:
            return read_request(dialect, body.read())

        async with self._large_turn if body.is_large else nullcontext():
            model_request = await anyio.to_thread.run_sync(read) if body.is_large else read()
            is_billed = dialect.billed_requests.fullmatch(method_and_path)
            trace = await client.trace(run_id, model_request) if is_billed else None
            # Only the trace needs the decoded parts, so they are not held in memory during the exchange.
            model_request = replace(model_request, parts=[])
        async with until(http.hung_up):
            exchange = Exchange(find_upstream, http, client, dialect, request, body, run_id, model_request, trace)
            await exchange.forward()
        return None

    async def _find_upstream(self, client: GatewayClient, run_id: str, dialect: Dialect, path: str) -> Upstream:
        payer = await client.payer(run_id, dialect)
        if isinstance(payer, ModelServer):
            return Upstream(self._to_endpoints, payer.url_of(path), payer.authorize, payer.key, payer.name)
        if dialect.is_only_for_endpoints:
            raise RefusedError("that path is forwarded only to an endpoint", "store one with endpoint set")
        if payer is None:
            hint = f"set one with ssh cli@HOST secret set {dialect.credentials[-1]}"
            raise NoCredentialError("no agent credential", hint)
        url = self._urls[dialect.url_setting].rstrip("/").removesuffix("/v1") + path
        return Upstream(self._to_makers[dialect.name], url, lambda sent: dialect.authorize(sent, payer), payer.value)


async def _send_pack(http: HttpServer, path: Path) -> None:
    if not path.exists():
        await http.reply(404, [], b"")
        return
    async with await anyio.open_file(path, "rb") as file:
        size = os.fstat(file.wrapped.fileno()).st_size
        await http.send(h11.Response(status_code=200, headers=[(b"content-length", b"%d" % size)]))
        while data := await file.read(_PACK_CHUNK):
            await http.send(h11.Data(data=data))
    await http.send(h11.EndOfMessage())

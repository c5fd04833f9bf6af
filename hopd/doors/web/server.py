"""Accepts HTTP connections, and hands each request to an exposed app, an API, MCP or the dashboard."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import h11
import structlog
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from hopd.core.concurrency import task_group
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.e2b.door import E2bDoor
from hopd.doors.http_api.door import ApiDoor, failure_of
from hopd.doors.web import apps
from hopd.doors.web.dashboard import dashboard
from hopd.doors.web.mcp import McpDoor
from hopd.fleet.fleet import Fleet
from hopd.settings import Settings

log = structlog.get_logger()

# These libraries would print what a client got wrong, and the streams that a shutdown cuts, as tracebacks.
for _name in ("mcp", "uvicorn", "sse_starlette"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


MAX_CONNECTIONS = 2000
_REQUEST_TIMEOUT = 30


class _Http(H11Protocol):
    """Limits connections, and closes one whose request is never finished. uvicorn would wait for that for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS or self._takes_over_half():
            transport.write(b"HTTP/1.1 503 Too many connections\r\nConnection: close\r\n\r\n")
            transport.close()
        self._stall_timer = self.loop.call_later(_REQUEST_TIMEOUT, self._end_if_stalled, None)

    def _takes_over_half(self) -> bool:
        """Returns whether this client has over half of the connections. Loopback may, as it is probably a proxy."""
        address = self.client[0] if self.client else "::1"
        if len(self.connections) <= MAX_CONNECTIONS // 2 or address.removeprefix("::ffff:") in ("127.0.0.1", "::1"):
            return False
        peers = (getattr(connection, "client", None) for connection in self.connections)
        return sum(peer[0] == address for peer in peers if peer) > MAX_CONNECTIONS // 2

    def _end_if_stalled(self, cycle_before: object) -> None:
        if self.cycle is cycle_before and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()
        self._stall_timer = self.loop.call_later(_REQUEST_TIMEOUT, self._end_if_stalled, self.cycle)

    def send_400_response(self, msg: str) -> None:
        """Answers a request that is not HTTP, or whose head is too long. A program gets JSON, as for any error."""
        error = UsageError("the request is not valid HTTP, or its head is over 64 KiB", "send a shorter URL")
        body = rendering.as_json(failure_of(error)).encode()
        head = f"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(f"{head}Connection: close\r\n\r\n".encode() + body)
        self.transport.close()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._stall_timer.cancel()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        super().connection_lost(exc)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals alone, since the daemon handles them."""
        yield


def load_tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        if settings.tls_key:
            raise UsageError("--tls-key needs a certificate", "give --tls-cert too")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        cause = "it is no certificate with a matching key" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"cannot use {settings.tls_cert} for TLS: {cause}",
            "give --tls-cert a PEM chain, and --tls-key its key, with no passphrase",
        ) from None
    return context


class _Door:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._dashboard = dashboard(fleet)
        self._e2b = E2bDoor(fleet)
        self.api = ApiDoor(fleet)
        self.mcp = McpDoor(fleet)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                if label := self._fleet.info.app_urls.label_in(Headers(scope=scope).get("host", "")):
                    await apps.serve(self._fleet, label, scope, receive, send)
                elif self._e2b.serves(scope):
                    await self._e2b(scope, receive, send)
                elif self.api.serves(scope):
                    await self.api(scope, receive, send)
                elif self.mcp.serves(scope):
                    await self.mcp(scope, receive, send)
                else:
                    await self._dashboard(scope, receive, send)
        except Exception:
            log.exception("a request failed")
            raise


@asynccontextmanager
async def serve_http(fleet: Fleet, listener: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
    door = _Door(fleet)
    config = uvicorn.Config(
        door,
        lifespan="off",
        http=_Http,
        ws="wsproto",
        log_config=None,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        h11_max_incomplete_event_size=64 * 1024,
        # By default a connection is closed after exactly 5 s, which is just when many a program sends its next request.
        timeout_keep_alive=3 * _REQUEST_TIMEOUT,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    async with task_group() as group, door.mcp.running():
        group.start_soon(server.serve, [listener])
        try:
            yield
        finally:
            door.api.closing.set()
            server.should_exit = True

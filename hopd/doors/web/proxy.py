"""Carries one request, or one WebSocket, to a server in a box."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import h11
import wsproto
from starlette.types import Message, Receive, Scope, Send
from wsproto import events
from wsproto.utilities import ProtocolError

from box_guest.protocol.streams import Stream
from hopd.core.concurrency import until
from hopd.doors.web.headers import as_from_localhost, away_from_localhost, towards_box, towards_browser
from hopd.doors.web.replies import BadGatewayError
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.streams import BoxStream, Peekable

MAX_SOCKET_MESSAGE = 16 * 1024 * 1024
_HANDSHAKE_TIMEOUT = 60
_TOO_BIG = 1009
_HOST_REFUSALS = (400, 403, 421)
_MOST_REMEMBERED = 10_000
_wants_localhost: dict[str, None] = {}
"""The URLs of apps, oldest first."""


class _RefusedError(Exception):
    """The server turned the request down, and nothing has been sent to the browser."""


def target_of(scope: Scope) -> bytes:
    return bytes(scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b""))


async def carry(
    connect: Callable[[], Awaitable[Stream]], app_url: str, port: int, scope: Scope, receive: Receive, send: Send
) -> None:
    """Raises BadGatewayError only while nothing has been sent.

    Development servers refuse host names that they do not know. So a request that is safe to repeat, and is refused, is
    made again as from localhost. If that works, the app's later requests are too.
    """
    headers, carrier = (
        towards_box(scope["headers"], app_url),
        _carry_request if scope["type"] == "http" else _carry_socket,
    )

    async def send_unless_refused(message: Message) -> None:
        if message.get("status") in _HOST_REFUSALS:
            raise _RefusedError
        await send(message)

    async def send_as_the_app(message: Message) -> None:
        if message["type"] in ("http.response.start", "websocket.accept"):
            message["headers"] = away_from_localhost(message["headers"], app_url, port)
            if message.get("status", 101) < 400:
                _wants_localhost[app_url] = None
        if len(_wants_localhost) > _MOST_REMEMBERED:
            del _wants_localhost[next(iter(_wants_localhost))]
        await send(message)

    if app_url not in _wants_localhost:
        has_body = {b"content-length", b"transfer-encoding"} & dict(scope["headers"]).keys()
        is_safe = scope.get("method", "GET") in ("GET", "HEAD") and not has_body
        with suppress(_RefusedError):
            return await carrier(await connect(), headers, scope, receive, send_unless_refused if is_safe else send)
    try:
        return await carrier(
            await connect(), as_from_localhost(headers, app_url, port), scope, receive, send_as_the_app
        )
    except _RefusedError:
        raise BadGatewayError("the box's server did not accept the WebSocket", "check its path") from None


async def _carry_request(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = HttpPeer(Peekable(BoxStream(stream)), h11.CLIENT)
    if b"transfer-encoding" in dict(scope["headers"]):
        headers = [*(it for it in headers if it[0] != b"content-length"), (b"transfer-encoding", b"chunked")]

    async def upload_until_gone() -> None:
        while (message := await receive())["type"] == "http.request":
            with suppress(ConnectionError, h11.ProtocolError):  # A server may answer without reading it all.
                await server.send(h11.Data(message.get("body", b"")))
                if not message.get("more_body"):
                    await server.send(h11.EndOfMessage())

    answered = False
    with suppress(ConnectionError, h11.ProtocolError):
        headers = [*headers, (b"connection", b"close")]
        await server.send(h11.Request(method=scope["method"], target=target_of(scope), headers=headers))
        async with until(upload_until_gone):
            while isinstance(reply := await server.next_event(), h11.InformationalResponse):
                await anyio.lowlevel.checkpoint()
            if not isinstance(reply, h11.Response) or reply.status_code > 599:
                raise ConnectionResetError
            passed, answered = towards_browser(list(reply.headers)), True
            if b"transfer-encoding" in dict(reply.headers):
                passed = [header for header in passed if header[0] != b"content-length"]
            await send({"type": "http.response.start", "status": reply.status_code, "headers": passed})
            while isinstance(event := await server.next_event(), h11.Data):
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
            await send({"type": "http.response.body"})
        return
    if not answered:
        raise BadGatewayError("the box's server gave no HTTP answer", "check that it speaks plain HTTP on this port")


async def _carry_socket(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    async def tell(event: events.Event) -> None:
        await stream.write(server.send(event))

    async def next_event() -> events.Event:
        while (event := next(server.events(), None)) is None:
            if not (data := await stream.read()):
                raise ConnectionResetError
            server.receive_data(data)
        return event

    async def upwards() -> None:
        with suppress(ConnectionError, ProtocolError):
            while (message := await receive())["type"] != "websocket.disconnect":
                if message["type"] == "websocket.receive":
                    text = message.get("text")
                    await tell(events.BytesMessage(message["bytes"]) if text is None else events.TextMessage(text))
            await tell(events.CloseConnection(message.get("code", 1000), message.get("reason")))

    accepted = None
    with suppress(OSError, ProtocolError, h11.ProtocolError, ValueError), anyio.fail_after(_HANDSHAKE_TIMEOUT):
        host, target = headers[0][1].decode(), target_of(scope).decode()
        await tell(events.Request(host, target, extra_headers=headers[1:], subprotocols=scope["subprotocols"]))
        accepted = await next_event()
    if not isinstance(accepted, events.AcceptConnection):
        raise _RefusedError
    passed = towards_browser(accepted.extra_headers)
    await receive()
    with suppress(OSError, ProtocolError, RuntimeError):  # Either end has gone.
        await send({"type": "websocket.accept", "subprotocol": accepted.subprotocol, "headers": passed})
        async with until(upwards):
            held = bytearray()
            while not isinstance(event := await next_event(), events.CloseConnection):
                if isinstance(event, events.Ping):
                    await tell(event.response())
                elif isinstance(event, events.Message):
                    held += event.data.encode() if isinstance(event.data, str) else event.data
                    if len(held) > MAX_SOCKET_MESSAGE:
                        return await send({"type": "websocket.close", "code": _TOO_BIG})
                    if event.message_finished:
                        whole = {"text": held.decode()} if isinstance(event.data, str) else {"bytes": bytes(held)}
                        await send({"type": "websocket.send", **whole})
                        held.clear()
            await send({"type": "websocket.close", "code": event.code, "reason": event.reason})
    return None

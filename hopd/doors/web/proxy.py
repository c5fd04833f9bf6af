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
from hopd.doors.web.headers import as_from_localhost, towards_box, towards_browser
from hopd.doors.web.replies import BadGatewayError
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.streams import BoxStream, Peekable

MAX_SOCKET_MESSAGE = 16 * 1024 * 1024
_HANDSHAKE_TIMEOUT = 60
_TOO_BIG = 1009
_HOST_REFUSALS = (400, 403, 421)
_MOST_REMEMBERED = 10_000
_wants_localhost: dict[str, None] = {}
"""The URLs of the apps whose servers answer only to the name localhost, oldest first."""


class _RefusedError(Exception):
    """The server turned the request down, and nothing has been sent to the browser."""


def target_of(scope: Scope) -> bytes:
    """Returns the request's path and query, as the client wrote them."""
    path, query = scope["raw_path"], scope["query_string"]
    return bytes(path + b"?" + query if query else path)


async def carry(
    connect: Callable[[], Awaitable[Stream]], app_url: str, port: int, scope: Scope, receive: Receive, send: Send
) -> None:
    """Passes a request to the box's server, and its reply back. Raises BadGatewayError only if nothing has been sent.

    Development servers refuse host names that they do not know. So a request that is safe to repeat, and is refused, is
    made again as from localhost. If that works, the app's later requests are too.
    """
    headers = towards_box(scope["headers"], app_url)
    carrier = _carry_request if scope["type"] == "http" else _carry_socket

    async def send_unless_refused(message: Message) -> None:
        if message.get("status") in _HOST_REFUSALS:
            raise _RefusedError
        await send(message)

    async def send_as_the_app(message: Message) -> None:
        if message["type"] in ("http.response.start", "websocket.accept") and message.get("status", 101) < 400:
            _wants_localhost[app_url] = None
        if len(_wants_localhost) > _MOST_REMEMBERED:
            del _wants_localhost[next(iter(_wants_localhost))]
        await send(message)

    if app_url not in _wants_localhost:
        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
        is_safe = scope.get("method", "GET") in ("GET", "HEAD") and not has_body
        with suppress(_RefusedError):
            return await carrier(await connect(), headers, scope, receive, send_unless_refused if is_safe else send)
    try:
        return await carrier(
            await connect(), as_from_localhost(headers, app_url, port), scope, receive, send_as_the_app
        )
    except _RefusedError:
        raise BadGatewayError("the box's server did not accept the WebSocket", "check its path") from None


def _without_length(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name != b"content-length"]


async def _carry_request(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = HttpPeer(Peekable(BoxStream(stream)), h11.CLIENT)
    if b"transfer-encoding" in dict(scope["headers"]):
        headers = [*_without_length(headers), (b"transfer-encoding", b"chunked")]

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
            reply = await server.next_event()
            while isinstance(reply, h11.InformationalResponse):
                await anyio.lowlevel.checkpoint()
                reply = await server.next_event()
            if not isinstance(reply, h11.Response) or reply.status_code > 599:
                raise ConnectionResetError
            passed = towards_browser(list(reply.headers))
            answered = True
            if b"transfer-encoding" in dict(reply.headers):
                passed = _without_length(passed)
            await send({"type": "http.response.start", "status": reply.status_code, "headers": passed})
            while True:
                event = await server.next_event()
                if not isinstance(event, h11.Data):
                    break
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
            await send({"type": "http.response.body"})
        return
    if not answered:
        raise BadGatewayError("the box's server gave no HTTP answer", "check that it speaks plain HTTP on this port")


async def _carry_socket(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    async def send_to_server(event: events.Event) -> None:
        await stream.write(server.send(event))

    async def next_event() -> events.Event:
        while (event := next(server.events(), None)) is None:
            data = await stream.read()
            if not data:
                raise ConnectionResetError
            server.receive_data(data)
        return event

    async def copy_from_browser() -> None:
        with suppress(ConnectionError, ProtocolError):
            while (message := await receive())["type"] != "websocket.disconnect":
                if message["type"] == "websocket.receive":
                    text = message.get("text")
                    if text is None:
                        await send_to_server(events.BytesMessage(message["bytes"]))
                    else:
                        await send_to_server(events.TextMessage(text))
            await send_to_server(events.CloseConnection(message.get("code", 1000), message.get("reason")))

    accepted = None
    with suppress(OSError, ProtocolError, h11.ProtocolError, ValueError), anyio.fail_after(_HANDSHAKE_TIMEOUT):
        _, host = headers[0]  # `towards_box` puts Host first.
        target = target_of(scope).decode()
        await send_to_server(
            events.Request(host.decode(), target, extra_headers=headers[1:], subprotocols=scope["subprotocols"])
        )
        accepted = await next_event()
    if not isinstance(accepted, events.AcceptConnection):
        raise _RefusedError
    passed = towards_browser(accepted.extra_headers)
    await receive()  # ASGI's first message is "websocket.connect".
    with suppress(OSError, ProtocolError, RuntimeError):  # Either end has gone.
        await send({"type": "websocket.accept", "subprotocol": accepted.subprotocol, "headers": passed})
        async with until(copy_from_browser):
            held = bytearray()
            while True:
                event = await next_event()
                if isinstance(event, events.CloseConnection):
                    break
                if isinstance(event, events.Ping):
                    await send_to_server(event.response())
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
